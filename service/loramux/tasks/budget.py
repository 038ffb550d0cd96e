"""What one request may cost. A task states each cost before it spends it."""

from collections.abc import Sequence
from dataclasses import dataclass

from loramux.errors import TooLarge

# As JSON, about:
NUMBER_BYTES = 20
ITEM_BYTES = 128  # a token, an entity or a candidate, without any long text in it

_SEQUENCE_TOKENS = 64  # the least that a sequence counts as, for what it costs whatever its length


def labels_bytes(labels: Sequence[str], top_k: int | None = None) -> int:
    """Of the best `top_k` labels with their scores, at most."""
    return min(top_k or len(labels), len(labels)) * (2 * NUMBER_BYTES + max(map(len, labels)))


@dataclass(slots=True)
class Budget:
    max_tokens: int
    max_answer_bytes: int
    inputs: int = 1
    tokens: int = 0
    answer_bytes: int = 0

    def run(self, sequences: int, tokens_each: int) -> None:
        self.tokens += sequences * max(tokens_each, _SEQUENCE_TOKENS)
        if self.tokens > self.max_tokens:
            raise TooLarge(
                f"The request would run more than {self.max_tokens:,} tokens, counting every window, label and "
                "sequence. Send less at once."
            )

    def answer(self, size_bytes: int) -> None:
        self.answer_bytes += size_bytes
        if self.answer_bytes > self.max_answer_bytes:
            raise TooLarge(
                f"The answer could take more than {self.max_answer_bytes:,} bytes. Send fewer inputs at once, or "
                "ask for less of each."
            )

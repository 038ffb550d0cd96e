"""Which tokens must or must not come next, as transformers' generation settings have it."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Rules:
    limit: int  # new tokens
    end_ids: Collection[int] = ()
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    suppressed: tuple[int, ...] = ()
    first: int | None = None  # forced as the first token
    last: int | None = None  # forced at the limit

    @property
    def constrain(self) -> bool:
        """Whether any token is ever banned or forced."""
        forces = self.first is not None or self.last is not None
        return bool(forces or self.min_new_tokens or self.no_repeat_ngram_size or self.suppressed)

    def forced(self, written: int) -> int | None:
        if self.last is not None and written == self.limit - 1:
            return self.last
        return None if written else self.first

    def banned(self, lead: list[int], ids: list[int], written: int) -> list[int]:
        """`written` tokens were generated after `lead`. Only n-grams need `ids` to hold them all."""
        banned = [*self.suppressed, *(self.end_ids if written < self.min_new_tokens else ())]
        if size := self.no_repeat_ngram_size:
            text = lead + ids
            ending = text[len(text) - size + 1 :]
            starts = range(len(text) - size + 1)
            banned += [text[at + size - 1] for at in starts if text[at : at + size - 1] == ending]
        return banned

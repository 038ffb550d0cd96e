"""What a task asks of the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from loramux.jobs import Generation, Token
from loramux.parameters import GenerationParameters
from loramux.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Model:
    """A base with an adapter or without, as a task sees it."""

    heads: frozenset[str]
    vocabulary: Vocabulary
    window: int  # tokens of text: an adapter's virtual tokens are already taken off
    embedding_rows: int
    labels: tuple[str, ...]
    problem_type: str | None
    max_text_characters: int


@dataclass(frozen=True, slots=True)
class Choice:
    """A token that the sampler chose. Log-probabilities are the model's, before temperature and penalties."""

    id: int
    logprob: float
    alternatives: list[tuple[int, float]]

    @classmethod
    def from_row(cls, row: Sequence[float], keep: int | None = None) -> "Choice":
        """The row is the id, its log-probability, the alternatives' log-probabilities, then their ids."""
        count = len(row) // 2 - 1
        alternatives = list(zip(map(int, row[2 + count :]), row[2 : 2 + count], strict=True))
        return cls(int(row[0]), row[1], alternatives[:keep])


class Writer(Protocol):
    """The state of one generated sequence."""

    parameters: GenerationParameters
    prompt: list[int]
    ids: list[int]  # generated so far
    draw: float  # uniform in [0, 1), for the next token
    result: Generation | None  # set once it has ended

    def allowed(self) -> np.ndarray | None:
        """Which tokens may come next, or None for any."""

    def accept(self, choice: Choice, read: np.ndarray | None) -> Token:
        """`read` is what its pass read from the prompt, if anything."""


@dataclass(slots=True)
class Pass:
    """One sequence's trip through the model, and what to read from it."""

    ids: list[int]
    head: str | None  # None reads the trunk's own output
    rows: Sequence[int] | None  # ascending positions in `ids`; None is the one row that a classifier pools
    type_ids: list[int] | None = None
    # Shrinks a wide head's output on the device: ([n, outputs], index in `rows` of the first) -> [n, few].
    reduce: Callable[[Tensor, int], Tensor] | None = None
    writer: Writer | None = None  # goes on generating after `ids`


@dataclass(slots=True)
class Plan:
    """The work for one input. `finish` gets what each pass read, as float32 [rows, outputs], or None."""

    passes: list[Pass]
    finish: Callable[[list[Any]], Any]
    prompt_tokens: int | None = None  # None is the passes' tokens together

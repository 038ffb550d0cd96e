"""What a task asks of the engine."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from loramux.jobs import Generation, Token
from loramux.model_files.generation import Settings
from loramux.model_files.pooling import Pooling
from loramux.model_files.reranking import Reranking
from loramux.tasks.budget import Budget
from loramux.text.vocabulary import Vocabulary

IMPOSSIBLE = -1e9  # the score of a token that a beam may not take


@dataclass(frozen=True)
class TaskModel:
    """A base with an adapter or without, as a task sees it for one request."""

    heads: frozenset[str]
    vocabulary: Vocabulary
    window: int  # tokens of text: an adapter's virtual tokens are already taken off
    embedding_rows: int
    labels: tuple[str, ...]
    problem_type: str | None
    max_text_characters: int
    budget: Budget
    adapted: bool
    encoder_decoder: bool
    pooling: Pooling | None  # None if it gives no embeddings
    reranking: Reranking
    attention_shape: tuple[int, int] | None  # layers and heads; None if its weights cannot be read
    # The adapter's over the base's, by an encoder-decoder's own tasks. The key "" has those for any other task.
    generation_settings: Mapping[str, Settings]

    @property
    def embedding_window(self) -> int | None:
        return min(self.window, self.pooling.limit) if self.pooling else None


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a line's next token is chosen."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    biases: tuple[np.ndarray, np.ndarray] | None  # token ids, and what is added to their logits
    alternatives: int


@dataclass(slots=True)
class Choice:
    """A token that the sampler chose. Log-probabilities are the model's, before temperature and penalties."""

    id: int
    logprob: float
    alternatives: Sequence[tuple[int, float]] = ()

    @classmethod
    def from_row(cls, row: Sequence[float], keep: int | None = None) -> "Choice":
        """The row is the id, its log-probability, the alternatives' log-probabilities, then their ids."""
        if keep == 0:
            return cls(int(row[0]), row[1])
        count = len(row) // 2 - 1
        alternatives = list(zip(map(int, row[2 + count :]), row[2 : 2 + count], strict=True))
        return cls(int(row[0]), row[1], alternatives[:keep])


@dataclass(slots=True)
class Line:
    """One row of the sampler's batch: a sequence or a beam that needs its next token."""

    sampling: Sampling
    text: "array[int]"  # what the decoder was given, then what it generated
    lead: int  # how many tokens it was given: the prompt, or an encoder-decoder's start token
    banned: Sequence[int] = ()
    forced: int | None = None
    allowed: np.ndarray | None = None  # a bit for each token, lowest first, in bytes
    draw: float = 0.0  # uniform in [0, 1)
    parent: int = 0  # in beam search, the index of the previous step's line that it continues


# The sequence's index within its `GenerationState`, the token, and the whole answer if the token is the last.
NewToken = tuple[int, Token, Generation | None]


class GenerationState(Protocol):
    """The state of one generated sequence, or of one beam search."""

    width: int  # the number of beams, or 1
    candidates: int  # how many of the best tokens it wants for each line; 0 to be given one chosen token
    limit: int  # new tokens
    runs_ahead: bool  # whether the next step can launch before the last token is read back
    prepares: bool  # whether `lines` computes a grammar's mask, which is slow once for each token

    @property
    def done(self) -> bool: ...

    @property
    def ids(self) -> list[int]:
        """The generated tokens; in beam search, the best running beam's."""

    @property
    def generated(self) -> int:
        """How many tokens it has generated for the response."""

    def lines(self, ahead: int) -> list[Line]:
        """`ahead` is how many tokens were sampled and not yet accepted. The lines' `text`s lack them.

        The lines are valid only until the next call.
        """

    def lines_after(self, draft: Sequence[int]) -> list[Line]:
        """The line that follows each token of a draft, as it would be if the draft were generated up to there.

        There are fewer if the rest of the draft is not allowed, or cannot be checked.
        """

    def accept(self, rows: list[list[float]], read: np.ndarray | None) -> list[NewToken]:
        """A row for each line, from `engine.sampler`. `read` is what its pass read from the prompt."""


@dataclass(frozen=True)
class TopTokens:
    """Each row becomes its `count` best tokens' probabilities, then their places among the candidates."""

    count: int
    candidates: tuple[int, ...] = ()  # token ids; none is the whole vocabulary


@dataclass(frozen=True)
class PromptLogprobs:
    """Each row becomes the next token's log-probability, then the best tokens' own, then their ids."""

    alternatives: int


@dataclass(slots=True)
class Pass:
    """One sequence's forward pass, and which outputs to read from it."""

    ids: list[int]
    head: str | None  # None reads the backbone's own output
    rows: Sequence[int] | None  # ascending positions in `ids`; None is the one row that a classifier pools
    type_ids: list[int] | None = None
    reduce: TopTokens | PromptLogprobs | None = None  # shrinks a vocabulary head's output on the device
    state: GenerationState | None = None  # goes on generating after `ids`, or from them on an encoder-decoder
    attention: tuple[int, int | None] | None = None  # a layer and head whose weights are read instead
    condense: Callable[[np.ndarray], np.ndarray] | None = None  # shrinks its rows as soon as all are read


@dataclass(slots=True)
class Plan:
    """The work for one input. `finish` gets what each pass read, as float32 [rows, outputs], or None."""

    passes: list[Pass]
    finish: Callable[[list[Any]], Any]
    prompt_tokens: int | None = None  # None is the passes' tokens together

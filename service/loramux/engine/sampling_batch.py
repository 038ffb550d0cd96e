"""The part of a batch that says how each text's next token is chosen."""

from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from loramux.engine.sequence import Sequence
from loramux.tasks.work import Line

_MIN_TEMPERATURE = 1e-5  # Below this, sampling is greedy, and dividing by it would overflow.


# A sequence that gets a token in this step: its chunk's number, its lines, and their rows in the batch.
Turn = tuple[int, Sequence, Items[Line], range]


class Sparse(NamedTuple):
    """Values for single logits."""

    lines: np.ndarray
    ids: np.ndarray  # as `Batch.token_ids`
    values: np.ndarray


@dataclass(slots=True)
class SamplingBatch:
    """Lines whose logits are of one width, and that want the same form of answer."""

    chunks: list[int]  # in the list that the batch was built from
    widths: list[int]  # how many lines each of those has
    rows: np.ndarray  # [lines], among the batch's tokens
    candidates: int  # as `GenerationState.candidates`
    alternatives: int = 0
    repetition: Sparse | None = None  # penalties, which divide a positive logit and multiply a negative one
    biases: Sparse | None = None  # -inf bans a token
    forced: Sparse | None = None
    masked: np.ndarray | None = None  # the lines that have a row of `masks`
    masks: np.ndarray | None = None  # each is as `Line.allowed`
    drawn: np.ndarray | None = None  # the lines that are not greedy
    draws: np.ndarray | None = None  # [5, drawn]: temperature, top_p, top_k, min_p and a uniform draw
    truncates: bool = False  # whether any of those has a top_p, a top_k or a min_p


def build_sampling(turns: list[Turn], vocabulary: int) -> list[SamplingBatch]:
    groups: dict[tuple[int, int], list[Turn]] = {}
    for turn in turns:
        adapter, state = turn[1].request.adapter, turn[1].work.state
        assert state
        size = (adapter and adapter.traits.embedding_rows) or vocabulary
        groups.setdefault((size, state.candidates), []).append(turn)
    return [_build_group(group, size, candidates) for (size, candidates), group in groups.items()]


def _build_group(turns: list[Turn], size: int, candidates: int) -> SamplingBatch:
    chunks, widths = [], []
    rows: list[int] = []
    repetition, biases, forced = (_SparseBuilder(size) for _ in range(3))
    masks: dict[int, np.ndarray] = {}
    draws: dict[int, tuple[float, float, int, float, float]] = {}
    alternatives = 0
    for chunk, sequence, lines, own_rows in turns:
        chunks.append(chunk)
        widths.append(len(lines))
        for row, line in zip(own_rows, lines, strict=True):
            at, sampling = len(rows), line.sampling
            rows.append(row)
            if sampling.alternatives > alternatives:
                alternatives = sampling.alternatives
            if sampling.temperature >= _MIN_TEMPERATURE:
                top_k = min(sampling.top_k or size, size)
                draws[at] = sampling.temperature, sampling.top_p, top_k, sampling.min_p, line.draw
            if sampling.repetition_penalty != 1:
                repetition.add(at, line.text, sampling.repetition_penalty)
                if sequence.unseen:
                    repetition.add(at, sequence.ids[-1:], sampling.repetition_penalty, unseen=True)
            if sampling.biases:
                biases.add(at, *sampling.biases)
            if sampling.presence_penalty or sampling.frequency_penalty:
                ids, counts = np.unique(line.text[line.lead :], return_counts=True)
                biases.add(at, ids, -sampling.presence_penalty - counts * sampling.frequency_penalty)
            if line.banned:
                biases.add(at, line.banned, -np.inf)
            if line.forced is not None:
                if not 0 <= line.forced < size:
                    raise ValueError(f"The forced token {line.forced} is not in the vocabulary.")
                forced.add(at, [line.forced], 0)
            if line.allowed is not None:  # A tokenizer may know more or fewer tokens than the model.
                width = -(-size // 8)
                masks[at] = np.pad(line.allowed[:width], (0, max(0, width - len(line.allowed))))

    group = SamplingBatch(chunks, widths, np.array(rows), candidates, alternatives)
    group.repetition, group.biases, group.forced = repetition.build(), biases.build(), forced.build()
    if masks:
        group.masked, group.masks = np.array(list(masks)), np.stack(list(masks.values()))
    if draws:
        group.drawn, group.draws = (
            np.array(list(draws)),
            np.array(list(draws.values()), dtype=np.float32).T.copy(),
        )
        group.truncates = any(
            top_p < 1 or top_k < size or min_p for _, top_p, top_k, min_p, _ in draws.values()
        )
    return group


class _SparseBuilder:
    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: list[tuple[np.ndarray, ...]] = []

    def add(self, line: int, ids: ArrayLike, values: ArrayLike, unseen: bool = False) -> None:
        """Ids outside the vocabulary, which a checkpoint's settings may name, are dropped: on a GPU, one would end
        the CUDA context for every tenant."""
        tokens = np.array(ids, np.int64)
        kept = (tokens >= 0) & (tokens < self._size) | unseen
        amounts = np.full(len(tokens), values, dtype=np.float32)
        self._parts.append((np.full(len(tokens), line)[kept], tokens[kept], amounts[kept]))

    def build(self) -> Sparse | None:
        return Sparse(*map(np.concatenate, zip(*self._parts, strict=True))) if self._parts else None

"""The part of a batch that says how each text's next token is chosen."""

from collections import Counter
from collections.abc import Collection
from collections.abc import Sequence as Items
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from loramux.engine.sequence import Sequence
from loramux.tasks.work import Line

_MIN_TEMPERATURE = 1e-5  # Below this, sampling is greedy, and dividing by it would overflow.


# A sequence that gets a token in this step: its chunk's number, its lines, and the first one's row in the batch.
Turn = tuple[int, Sequence, Items[Line], int]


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
    candidates: int  # as `Writer.candidates`
    alternatives: int = 0
    repetition: Sparse | None = None  # penalties, which divide a positive logit and multiply a negative one
    biases: Sparse | None = None  # -inf bans a token
    forced: Sparse | None = None
    masked: np.ndarray | None = None  # the lines that have a row of `masks`
    masks: np.ndarray | None = None  # each is as `Line.allowed`
    drawn: np.ndarray | None = None  # the lines that are not greedy
    draws: np.ndarray | None = None  # [4, drawn]: temperature, top_p, top_k and a uniform draw
    truncates: bool = False  # whether any of those has a top_p or a top_k


def build_sampling(turns: list[Turn], vocabulary: int) -> list[SamplingBatch]:
    groups: dict[tuple[int, int], list[Turn]] = {}
    for turn in turns:
        adapter, writer = turn[1].request.adapter, turn[1].work.writer
        assert writer
        size = (adapter and adapter.traits.embedding_rows) or vocabulary
        groups.setdefault((size, writer.candidates), []).append(turn)
    return [_build_group(group, size, candidates) for (size, candidates), group in groups.items()]


def _build_group(turns: list[Turn], size: int, candidates: int) -> SamplingBatch:
    chunks, widths = [], []
    rows: list[int] = []
    repetition, biases, forced = (_SparseBuilder(size) for _ in range(3))
    masks: dict[int, np.ndarray] = {}
    draws: dict[int, tuple[float, float, int, float]] = {}
    alternatives = 0
    for chunk, sequence, lines, first_row in turns:
        chunks.append(chunk)
        widths.append(len(lines))
        for row, line in enumerate(lines, first_row):
            at, parameters = len(rows), line.parameters
            rows.append(row)
            if parameters.top_logprobs > alternatives:
                alternatives = parameters.top_logprobs
            if parameters.temperature >= _MIN_TEMPERATURE:
                draws[at] = (
                    parameters.temperature,
                    parameters.top_p,
                    min(parameters.top_k or size, size),
                    line.draw,
                )
            if parameters.repetition_penalty != 1:
                unseen = sequence.ids[-1:] if sequence.unseen else ()
                repetition.add(at, {*line.lead, *line.ids}, parameters.repetition_penalty, unseen)
            if parameters.logit_bias or parameters.presence_penalty or parameters.frequency_penalty:
                changes = _biases(line)
                biases.add(at, changes, list(changes.values()))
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
        group.truncates = any(top_p < 1 or top_k < size for _, top_p, top_k, _ in draws.values())
    return group


def _biases(line: Line) -> dict[int, float]:
    parameters = line.parameters
    changes = dict(parameters.logit_bias)
    if parameters.presence_penalty or parameters.frequency_penalty:
        for id, count in Counter(line.ids).items():
            changes[id] = (
                changes.get(id, 0) - parameters.presence_penalty - count * parameters.frequency_penalty
            )
    return changes


class _SparseBuilder:
    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: list[tuple[np.ndarray, ...]] = []

    def add(
        self, line: int, ids: Collection[int], values: float | list[float], unseen: Items[int] = ()
    ) -> None:
        """Ids outside the vocabulary, which a checkpoint's settings may name, are dropped: on a GPU, one would end
        the CUDA context for every tenant."""
        tokens = np.fromiter(chain(ids, unseen), np.int64, len(ids) + len(unseen))
        kept = (tokens >= 0) & (tokens < self._size)
        kept[len(ids) :] = True
        amounts = np.full(len(tokens), values, dtype=np.float32)
        self._parts.append((np.full(len(tokens), line)[kept], tokens[kept], amounts[kept]))

    def build(self) -> Sparse | None:
        return Sparse(*map(np.concatenate, zip(*self._parts, strict=True))) if self._parts else None

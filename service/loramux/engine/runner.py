"""One step: chunks through the trunk together, then each row through its own head."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loramux.adapters.adapter import Adapter
from loramux.adapters.blueprint import LANGUAGE_MODEL, VOCABULARY_HEADS
from loramux.engine.base import Base
from loramux.engine.layers.attention import KvStore, Watch
from loramux.engine.layers.edits import edited
from loramux.engine.sampling import rank, sample
from loramux.engine.sequence import Chunk
from loramux.engine.trunk import PackedTrunk, Piece, runs_of
from loramux.tasks.work import Line


@dataclass(eq=False, slots=True)
class Outcome:
    chunk: Chunk
    lines: Sequence[Line] = ()  # those that get a token in this step
    watch: Watch | None = None
    rows_read: int = 0
    read: np.ndarray | None = None  # [rows, outputs]
    choice: np.ndarray | None = None  # [lines, columns], from `sample` or `rank`


class _Readout(NamedTuple):
    outcome: Outcome
    rows: list[int]  # of the trunk's output


class _Group(NamedTuple):
    """Rows that go through a head together."""

    head: str | None
    adapter: Adapter | None  # set only if it edits a vocabulary head, or a classifier's last layer
    candidates: int | None  # as their writers have it; None if the rows are only read


class _Transfer:
    """Collects a step's results, to bring them to the host in one copy."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._targets: list[tuple[Outcome, str, int, tuple[slice, slice]]] = []

    def add(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)

    def assign(
        self, outcome: Outcome, field: str, rows: slice = slice(None), columns: slice = slice(None)
    ) -> None:
        """Gives the outcome a part of the tensor that was added last."""
        self._targets.append((outcome, field, len(self._tensors) - 1, (rows, columns)))

    def run(self) -> None:
        if self._tensors:  # Token ids are exact in float32, up to 16 million.
            flat = torch.cat([tensor.flatten().float() for tensor in self._tensors]).cpu().numpy()
            parts = np.split(flat, np.cumsum([tensor.numel() for tensor in self._tensors[:-1]], dtype=int))
            arrays = [part.reshape(tensor.shape) for part, tensor in zip(parts, self._tensors, strict=True)]
            for outcome, field, index, part in self._targets:
                setattr(outcome, field, arrays[index][part].copy())


class Runner:
    """`run` changes no sequence, so a step that failed can be run again in parts."""

    def __init__(self, base: Base) -> None:
        self._base = base

    def run(self, chunks: Sequence[Chunk]) -> list[Outcome]:
        outcomes = [Outcome(chunk) for chunk in sorted(chunks, key=lambda c: id(c.sequence.request.adapter))]
        for outcome in outcomes:
            sequence, tokens = outcome.chunk
            if sequence.work.writer and tokens == sequence.remaining:
                outcome.lines = sequence.work.writer.lines()
        hidden, counts = self._forward(outcomes)

        transfer = _Transfer()
        groups: dict[_Group, list[_Readout]] = defaultdict(list)
        means: list[Tensor] = []
        start = 0
        for outcome, count in zip(outcomes, counts, strict=True):
            sequence, tokens = outcome.chunk
            adapter, work = sequence.request.adapter, sequence.work
            stop = bisect.bisect_left(sequence.rows, sequence.computed + tokens)
            rows = [start + row - sequence.computed for row in sequence.rows[sequence.rows_read : stop]]
            outcome.rows_read = len(rows)
            if sequence.averaged:
                means.append(hidden[rows[0] : rows[-1] + 1].mean(0, keepdim=True))
                rows = [len(hidden) + len(means) - 1]
            if rows and outcome.watch:
                weights = outcome.watch.weights[-len(rows) :]
                transfer.add(F.pad(weights, (0, len(sequence.ids) - weights.shape[1])))
                transfer.assign(outcome, "read")
            elif rows:
                groups[self._group(work.head, adapter)].append(_Readout(outcome, rows))
            start += count
            if work.writer and outcome.lines:
                group = self._group(LANGUAGE_MODEL, adapter, work.writer.candidates)
                groups[group].append(_Readout(outcome, list(range(start - len(outcome.lines), start))))
        if means:
            hidden = torch.cat([hidden, *means])

        for group, readouts in groups.items():
            rows = [row for readout in readouts for row in readout.rows]
            self._read(group, readouts, hidden.index_select(0, self._base.backend.integers(rows)), transfer)
        transfer.run()
        return outcomes

    def release(self) -> None:
        """Lets go of what is kept from one step to the next."""
        self._base.trunk.release()

    def _forward(self, outcomes: list[Outcome]) -> tuple[Tensor, list[int]]:
        """The trunk's output, [rows, hidden], and how many of the rows each outcome has."""
        raise NotImplementedError

    def _group(self, head: str | None, adapter: Adapter | None, candidates: int | None = None) -> _Group:
        if head and adapter:
            shared = self._base.heads[head]
            unshareable = shared.layers if head in VOCABULARY_HEADS else [shared.projection]
            if not adapter.edits.keys().isdisjoint(unshareable):
                return _Group(head, adapter, candidates)
        return _Group(head, None, candidates)

    def _read(self, group: _Group, readouts: list[_Readout], rows: Tensor, transfer: _Transfer) -> None:
        edges = np.cumsum([0, *(len(readout.rows) for readout in readouts)]).tolist()
        parts = [(readout.outcome, slice(*edges[at : at + 2])) for at, readout in enumerate(readouts)]
        if group.head:
            head, backend = self._base.heads[group.head], self._base.backend
            runs = runs_of([(one.outcome.chunk.sequence.request.adapter, len(one.rows)) for one in readouts])
            with edited(head.layers, runs, stack_on=backend if backend.stacks else None):
                if group.head in VOCABULARY_HEADS or group.adapter:
                    rows = head.shell(rows)
                else:
                    self._classify(group.head, parts, head.features(rows), transfer)
                    return

        if group.candidates is None:
            for outcome, part in parts:
                sequence = outcome.chunk.sequence
                reduce = sequence.work.reduce
                transfer.add(reduce(rows[part], sequence.rows_read) if reduce else rows[part])
                transfer.assign(outcome, "read")
        else:
            lines = [line for outcome, _ in parts for line in outcome.lines]
            transfer.add(rank(rows, lines, group.candidates) if group.candidates else sample(rows, lines))
            for outcome, part in parts:
                transfer.assign(outcome, "choice", part)

    def _classify(
        self, head: str, parts: list[tuple[Outcome, slice]], features: Tensor, transfer: _Transfer
    ) -> None:
        """Every row times every classifier in the step: more arithmetic than needed, but in one operation."""
        projections = [self._projection(head, outcome.chunk.sequence.request.adapter) for outcome, _ in parts]
        distinct = list(dict.fromkeys(projections))
        starts = dict(zip(distinct, np.cumsum([0, *map(len, distinct)]).tolist(), strict=False))
        transfer.add(F.linear(F.pad(features, (0, 1), value=1), torch.cat(distinct)))
        for (outcome, part), projection in zip(parts, projections, strict=True):
            transfer.assign(
                outcome, "read", part, slice(starts[projection], starts[projection] + len(projection))
            )

    def _projection(self, head: str, adapter: Adapter | None) -> Tensor:
        projection = (
            adapter.projection if adapter and adapter.head == head else self._base.heads[head].own_projection
        )
        assert projection is not None
        return projection


class PackedRunner(Runner):
    def __init__(self, base: Base, trunk: PackedTrunk, store: KvStore | None) -> None:
        super().__init__(base)
        self._trunk, self._store = trunk, store

    def _forward(self, outcomes: list[Outcome]) -> tuple[Tensor, list[int]]:
        hidden = self._trunk([self._piece(outcome) for outcome in outcomes], self._store)
        return hidden, [outcome.chunk.tokens for outcome in outcomes]

    def _piece(self, outcome: Outcome) -> Piece:
        sequence, tokens = outcome.chunk
        adapter, store = sequence.request.adapter, self._store
        if store and sequence.fresh and adapter and adapter.prefix is not None:
            slots = self._base.backend.integers(store.slots(sequence.pages, sequence.preset))
            store.tensor.index_copy_(2, slots, adapter.prefix)
        if sequence.work.attention:
            outcome.watch = Watch(*sequence.work.attention)
        span = slice(sequence.computed, sequence.computed + tokens)
        type_ids = sequence.work.type_ids
        if type_ids:
            type_ids = ([0] * (len(sequence.ids) - len(type_ids)) + type_ids)[span]
        wanted = None if store else [row - sequence.computed for row in sequence.rows]
        return Piece(
            sequence.ids[span], sequence.computed, adapter, type_ids, sequence.pages, outcome.watch, wanted
        )

"""The backbone's output to what tasks read: rows go through their heads in a few groups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loramux.adapters.blueprint import VOCABULARY_HEADS
from loramux.engine.batch import Batch, Read
from loramux.engine.lora.table import FlatAdapter, runs_of
from loramux.engine.models.heads import Head
from loramux.engine.models.layers import LayerContext
from loramux.tasks.work import PromptLogprobs, TopTokens

MAX_LOGITS = 1 << 25  # that one group holds: 128 MiB in float32
# What the rows of a group share: a head's name or the adapter whose own it is, a width, and a reduction.
_Kind = tuple[str | FlatAdapter | None, int, TopTokens | PromptLogprobs | None]


class HeadCall:
    """Some rows through one head, each with its own adapter. Making one adds its arrays to the step's inputs."""

    def __init__(
        self, head: Head | None, rows: np.ndarray, adapters: list[FlatAdapter | None], context: LayerContext
    ) -> None:
        self._rows, self._head = context.backend.inputs.add(rows), head
        if head:
            self._adapted = context.plan(head.layers, runs_of(adapters, list(range(len(rows) + 1))))

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.index_select(0, self._rows)
        if not self._head:
            return rows
        with self._adapted():
            return self._head.shell(rows)


class _OwnHeadCall:
    """One adapter's rows through a classifier that is wholly its own."""

    def __init__(self, adapter: FlatAdapter, rows: np.ndarray, context: LayerContext) -> None:
        self._rows, self._layers = context.backend.inputs.add(rows), adapter.head_layers

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.index_select(0, self._rows)
        for layer in self._layers:
            rows = layer(rows)
        return rows


class _Slice(NamedTuple):
    read: int
    rows: list[int]
    next_ids: tuple[int, ...]
    adapter: FlatAdapter | None
    outputs: int | None  # of a classifier, whose rows are as wide as the widest in their group


class _Group:
    def __init__(
        self,
        slices: list[_Slice],
        head: Head | FlatAdapter | None,
        reduce: TopTokens | PromptLogprobs | None,
        context: LayerContext,
    ) -> None:
        self.slices, self._reduce = slices, reduce
        rows = np.array([row for one in slices for row in one.rows])
        self._call = (
            _OwnHeadCall(head, rows, context)
            if isinstance(head, FlatAdapter)
            else HeadCall(head, rows, [one.adapter for one in slices for _ in one.rows], context)
        )
        ids = (
            reduce.candidates
            if isinstance(reduce, TopTokens)
            else [id for one in slices for id in one.next_ids]
        )
        # On CUDA, an id out of range is fatal for every tenant.
        if isinstance(head, Head) and ids and max(ids) >= head.outputs(slices[0].adapter):
            raise ValueError(f"Token {max(ids)} is not among the head's outputs.")
        self._ids = context.backend.inputs.add(np.array(ids)) if ids else None

    def __call__(self, hidden: Tensor) -> Tensor:
        outputs, reduce = self._call(hidden), self._reduce
        if isinstance(reduce, TopTokens):
            scores = outputs.softmax(-1, dtype=torch.float32)
            scores = scores if self._ids is None else scores.index_select(1, self._ids)
            return torch.cat(scores.topk(reduce.count), dim=1)
        if reduce and self._ids is not None:
            logprobs = outputs.log_softmax(-1, dtype=torch.float32)
            return torch.cat(
                [logprobs.gather(1, self._ids[:, None]), *logprobs.topk(reduce.alternatives)], dim=1
            )
        return outputs


class Readout:
    """A batch's `reads`. Making one adds its arrays to the step's inputs."""

    def __init__(
        self,
        batch: Batch,
        adapters: list[FlatAdapter | None],
        heads: Mapping[str, Head],
        context: LayerContext,
    ) -> None:
        self._reads = batch.reads
        self._averaged: list[Read] = []
        self._watched: list[int] = []
        alike: dict[_Kind, list[_Slice]] = defaultdict(list)
        for number, read in enumerate(batch.reads):
            if read.attention:
                self._watched.append(number)
                continue
            adapter, rows = adapters[read.sequence], read.rows
            if read.averaged:  # Means go after the last token.
                rows = [len(batch.token_ids) + len(self._averaged)]
                self._averaged.append(read)
            if read.head and adapter and adapter.head_layers:
                alike[adapter, 0, None].append(_Slice(number, rows, (), adapter, None))
                continue
            head = heads[read.head] if read.head else None
            outputs = head.outputs(adapter) if head else 0
            # Adapters' own classifiers share a group whatever their widths. Other rows need one of their own width.
            own_classifier = head and read.head not in VOCABULARY_HEADS and head.own_outputs(adapter)
            whole = _Slice(number, rows, read.next_ids, adapter, outputs if own_classifier else None)
            alike[read.head, 0 if own_classifier else outputs, read.reduce].append(whole)
        self._groups = [
            _Group(some, heads[head] if isinstance(head, str) else head, reduce, context)
            for (head, width, reduce), slices in alike.items()
            for some in (_bounded(slices, max(1, MAX_LOGITS // width)) if width else [slices])
        ]
        self.tensors = len(self._groups) + len(self._watched)  # how many a call returns

    def __call__(self, hidden: Tensor, attention: Mapping[int, Tensor]) -> list[Tensor]:
        """`attention` has the weights that were asked for, [queries, keys], by sequence."""
        if self._averaged:
            means = [
                hidden[read.rows[0] : read.rows[-1] + 1].mean(0, keepdim=True) for read in self._averaged
            ]
            hidden = torch.cat([hidden, *means])
        tensors = [group(hidden) for group in self._groups]
        for read in (self._reads[number] for number in self._watched):
            assert read.attention
            weights = attention[read.sequence][-len(read.rows) :]
            tensors.append(F.pad(weights, (0, read.attention[2] - weights.shape[1])))
        return tensors

    def split(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """What a call returned, on the host, to an array for each read. They are copies, so each is freed alone."""
        parts: list[list[np.ndarray]] = [[] for _ in self._reads]
        for group, array in zip(self._groups, arrays, strict=False):
            row = 0
            for one in group.slices:
                parts[one.read].append(array[row : row + len(one.rows), : one.outputs])
                row += len(one.rows)
        for number, array in zip(self._watched, arrays[len(self._groups) :], strict=True):
            parts[number].append(array)
        return [np.concatenate(own) for own in parts]


def _bounded(slices: list[_Slice], most_rows: int) -> Iterator[list[_Slice]]:
    group: list[_Slice] = []
    room = most_rows
    for whole in slices:
        for first in range(0, len(whole.rows), most_rows):
            span = slice(first, first + most_rows)
            part = whole._replace(rows=whole.rows[span], next_ids=whole.next_ids[span])
            if len(part.rows) > room:
                yield group
                group, room = [], most_rows
            group.append(part)
            room -= len(part.rows)
    yield group

"""Steps of a padded family. Generations of similar length form a cohort, which they join and leave at any step."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.engine.batch import Batch, Context
from loramux.engine.lora.table import FlatAdapter
from loramux.engine.models import seq2seq_blocks
from loramux.engine.models.backbone import Forward, relative_error
from loramux.engine.models.families import short_rope_window
from loramux.engine.models.padded import PaddedModel, Row
from loramux.engine.models.padded_cache import PaddedCache
from loramux.engine.models.paged_seq2seq import Generation, PagedSeq2Seq

_FREE_PADDING = 512  # tokens that cost less than one more pass through the model


def worth_padding(padded_tokens: int, tokens: int) -> bool:
    return padded_tokens <= 2 * tokens + _FREE_PADDING


class _Member(NamedTuple):
    """A sequence of the batch, or all the beams of one search."""

    first: int  # in the batch
    adapter: FlatAdapter | None
    contexts: list[Context]  # for each beam; none if it generates nothing
    ids: list[int]  # the first beam's, in this step
    segment_ids: list[int]
    # Longrope chooses its angles by a pass's longest row. So rows past its short window run apart from the others,
    # and one that grows past it is computed again, as in transformers.
    long_rope: bool

    @property
    def length(self) -> int:
        return (
            max(len(self.contexts[0].ids), len(self.contexts[0].source)) if self.contexts else len(self.ids)
        )


@dataclass
class _Cohort:
    lane: FlatAdapter | None
    caches: list[PaddedCache]
    members: list[_Member]  # in the order of their rows: one for each beam


class PaddedBackbone(PaddedModel):
    """Cohorts are only a cache: a sequence that is in none is computed again from its tokens."""

    _cohorts: tuple[_Cohort, ...] = ()
    _paged: PagedSeq2Seq | None = None  # It takes what it can before any cohort is made.

    def prepare(self, texts: list[list[int]]) -> float:
        error, halves = super().prepare(texts), seq2seq_blocks.describe(self.model)
        fused = halves and self.backend.kernels.fuse_seq2seq(halves[0].stack, halves[1].stack)
        if not (halves and fused):
            return error
        self._paged = PagedSeq2Seq(halves, fused, self.layers, self.context)
        self.reserve(4096)
        for end in (-1, None):  # all but the last token, then that
            beams = [Context(key, 0, self._shifted(ids)[:end], ids) for key, ids in enumerate(texts)]
            last = self._paged.run([Generation(None, [beam]) for beam in beams])
        expected = torch.stack([self._alone(ids)[-1] for ids in texts])
        return max(error, relative_error(torch.cat(list(last.values())), expected))

    def reserve(self, kv_tokens: int) -> None:
        if self._paged:
            self._paged.reserve(kv_tokens)

    @functools.cached_property
    def _short_window(self) -> float:
        return short_rope_window(self.model.config) or math.inf

    def release(self) -> None:
        self._cohorts = ()
        if self._paged:
            self._paged.release()

    def plan(self, batch: Batch, adapters: list[FlatAdapter | None]) -> Forward:
        self._check_segments(batch)
        return functools.partial(self._forward, list(_members(batch, adapters, self._short_window)))

    def _forward(self, members: list[_Member], previous: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        earlier, self._cohorts = self._cohorts, ()
        pending = {member.contexts[0].key: member for member in members if member.contexts}
        cohorts: list[_Cohort] = []
        for cohort in earlier:
            if self._carry_over(cohort, pending) and not any(_absorb(other, cohort) for other in cohorts):
                cohorts.append(cohort)

        hidden: dict[int, Tensor] = {}
        if self._paged:
            done = self._paged.run(
                [Generation(member.adapter, member.contexts) for member in pending.values()]
            )
            hidden = {pending.pop(key).first: rows for key, rows in done.items()}
        for cohort in cohorts:
            rows = [
                Row(beam.ids[-1:], member.adapter) for member in cohort.members for beam in member.contexts
            ]
            hidden |= _split(cohort.members, self.write(rows, cohort.caches))
        for lane, some in self._batches([*pending.values(), *(m for m in members if not m.contexts)]):
            if some[0].contexts:
                beams = [(beam, member.adapter) for member in some for beam in member.contexts]
                caches, outputs = self.begin([Row(b.ids, a) for b, a in beams], [b.source for b, _ in beams])
                cohorts.append(_Cohort(lane, caches, some))
                hidden |= _split(some, outputs)
            else:
                read = self.read([Row(member.ids, member.adapter, member.segment_ids) for member in some])
                hidden |= zip((member.first for member in some), read, strict=True)
        self._cohorts = tuple(cohorts)
        return torch.cat([hidden[member.first] for member in members]), {}

    def _carry_over(self, cohort: _Cohort, pending: dict[int, _Member]) -> bool:
        """Leaves in the cohort the rows that go on by one token, and takes their members from `pending`."""
        members, parents, sources = [], [], []
        first = 0
        for before in cohort.members:
            now = pending.get(before.contexts[0].key)
            goes_on = (
                now and len(now.ids) == 1 and len(now.contexts[0].ids) == len(before.contexts[0].ids) + 1
            )
            if now and goes_on and now.long_rope == before.long_rope:
                members.append(pending.pop(before.contexts[0].key))
                parents += [first + beam.parent for beam in now.contexts]
                # Beams share their source, so its rows need not follow them.
                sources += [first + min(row, len(before.contexts) - 1) for row in range(len(now.contexts))]
            first += len(before.contexts)
        cohort.members = members
        for cache, rows in zip(cohort.caches, (parents, sources), strict=False):
            if rows and rows != list(range(first)):
                cache.select(rows, self.backend.inputs)
        return bool(members)

    def _batches(self, members: list[_Member]) -> Iterator[tuple[FlatAdapter | None, list[_Member]]]:
        alike: dict[tuple[FlatAdapter | None, bool, bool, object], list[_Member]] = defaultdict(list)
        for member in sorted(members, key=lambda member: member.length):
            adapter, contexts = member.adapter, member.contexts
            # Padding between a tuned prefix and its row would change their distance.
            prefixed = (adapter, len(contexts[0].ids)) if adapter and adapter.spec.prefix else None
            alike[self.lane(adapter), bool(contexts), member.long_rope, prefixed].append(member)
        for (lane, *_), group in alike.items():
            batch: list[_Member] = []
            tokens = 0
            for member in group:
                if not worth_padding(member.length * (len(batch) + 1), tokens + member.length):
                    yield lane, batch
                    batch, tokens = [], 0
                batch.append(member)
                tokens += member.length
            yield lane, batch


def _members(batch: Batch, adapters: list[FlatAdapter | None], short_window: float) -> Iterator[_Member]:
    edges, contexts = batch.query_starts.tolist(), batch.contexts
    for _, group in groupby(range(len(adapters)), lambda n: contexts[n].key if n in contexts else ~n):
        beams = list(group)
        first = beams[0]
        ids, segment_ids = (
            x[edges[first] : edges[first + 1]].tolist() for x in (batch.token_ids, batch.segment_ids)
        )
        own = [contexts[n] for n in beams if n in contexts]
        yield _Member(first, adapters[first], own, ids, segment_ids, batch.lengths[first] > short_window)


def _split(members: list[_Member], outputs: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each beam gets as many of its last rows as it has tokens in the step."""
    for member, rows in zip(
        members, outputs.split([len(member.contexts) for member in members]), strict=True
    ):
        yield member.first, rows[:, -len(member.ids) :].flatten(0, 1)


def _absorb(cohort: _Cohort, other: _Cohort) -> bool:
    pairs = list(zip(cohort.caches, other.caches, strict=True))
    padded = sum(max(a.mask.shape[1], b.mask.shape[1]) * (len(a.mask) + len(b.mask)) for a, b in pairs)
    tokens = sum(np.count_nonzero(cache.mask) for pair in pairs for cache in pair)
    alike = cohort.lane is other.lane and cohort.members[0].long_rope == other.members[0].long_rope
    if not alike or not worth_padding(padded, int(tokens)):
        return False
    for cache, joining in pairs:
        cache.join(joining)
    cohort.members += other.members
    return True

"""An encoder-decoder's generations on fused blocks: a packed encoder, and a decoder on a paged KV cache.

A source's keys and values for cross-attention are stored once, in pages that its beams share. Like a cohort, all this
is only a cache: a generation that is not here is computed again from its tokens.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch, Context, lay_out
from loramux.engine.kernels.stack import FusedSeq2Seq
from loramux.engine.lora.table import FlatAdapter, Run, runs_of
from loramux.engine.models.layers import LayerContext, Layers
from loramux.engine.models.seq2seq_blocks import Half

PAGE_TOKENS = 16


class Generation(NamedTuple):
    adapter: FlatAdapter | None
    beams: list[Context]


@dataclass(slots=True)
class _Stored:
    source: list[int]  # pages
    tables: list[list[int]]  # each beam's pages; they share those that were full when they parted
    length: int  # of each beam

    def pages(self) -> set[int]:
        return set(chain(self.source, *self.tables))


class _Entry(NamedTuple):
    """A sequence of a batch."""

    adapter: FlatAdapter | None
    ids: list[int]
    length: int
    pages: list[int]


class PagedSeq2Seq:
    def __init__(
        self, halves: tuple[Half, Half], fused: FusedSeq2Seq, layers: Layers, context: LayerContext
    ) -> None:
        (self._encoder, self._decoder), self._fused, self._context = halves, fused, context
        inside = {row for half in halves for block in half.stack.blocks for row in block.rows()}
        self._outside = Layers(
            {name: one for name, one in layers.items() if getattr(one, "row", None) not in inside}
        )

    def reserve(self, tokens: int) -> None:
        stack, backend, pages = self._decoder.stack, self._context.backend, tokens // PAGE_TOKENS
        shape = len(stack.blocks), stack.key_heads, stack.head_size
        self._cache = KvCache(shape, pages, PAGE_TOKENS, backend.device, backend.dtype)
        self._stored: dict[int, _Stored] = {}  # by key
        self._free = list(range(pages))[
            ::-1
        ]  # The last freed is the next used, so few pages are ever touched.

    def release(self) -> None:
        self._keep({})

    def run(self, generations: Sequence[Generation]) -> dict[int, Tensor]:
        """By key, each beam's last row, [beams, hidden], for those that it can serve and has room for."""
        served = {each.beams[0].key: each for each in generations if _is_plain(each.adapter)}
        self._keep(served)
        sources, beams, crossed, keys = [], [], [], []
        copies: list[tuple[int, int]] = []
        for key, (adapter, contexts) in served.items():
            first, goes_on = contexts[0], key in self._stored
            stored = self._advance(key, contexts, copies) if goes_on else self._begin(key, contexts)
            if stored is None:
                continue
            keys.append(key)
            if not goes_on:
                sources.append(_Entry(adapter, first.source, len(first.source), stored.source))
            for beam, table in zip(contexts, stored.tables, strict=True):
                ids = beam.ids[-1:] if goes_on else beam.ids
                beams.append(_Entry(adapter, ids, stored.length, table))
                crossed.append(_Entry(adapter, ids, len(first.source), stored.source))
        if not keys:
            return {}
        if copies:
            pages = self._cache.tensor.unflatten(2, (-1, PAGE_TOKENS))
            origins, targets = torch.tensor(copies).T
            pages.index_copy_(2, targets, pages.index_select(2, origins))
        if sources:
            self._fused.encode(*self._embed(self._encoder, sources), self._cache)
        batch, runs, x = self._embed(self._decoder, beams)
        x = self._fused.decode(batch, runs, x, _batch_of(crossed, writes=False), self._cache)
        last = x.index_select(0, torch.from_numpy(batch.query_starts[1:] - 1))
        return dict(zip(keys, last.split([len(served[key].beams) for key in keys]), strict=True))

    def _keep(self, generations: dict[int, Generation]) -> None:
        """Forgets all but those that go on by one token."""
        for key, stored in list(self._stored.items()):
            if key not in generations or len(generations[key].beams[0].ids) != stored.length + 1:
                self._free += self._stored.pop(key).pages()

    def _begin(self, key: int, beams: list[Context]) -> _Stored | None:
        length = len(beams[0].ids)
        for_source, for_beam = (-(-tokens // PAGE_TOKENS) for tokens in (len(beams[0].source), length))
        if len(self._free) < for_source + for_beam * len(beams):
            return None
        self._stored[key] = _Stored(self._take(for_source), [self._take(for_beam) for _ in beams], length)
        return self._stored[key]

    def _advance(self, key: int, beams: list[Context], copies: list[tuple[int, int]]) -> _Stored | None:
        """Gives each beam a last page of its own. Where two continue one, `copies` gets the page and its new place."""
        stored = self._stored[key]
        if len(self._free) < len(beams):
            self._free += self._stored.pop(key).pages()
            return None
        before, tables, continued = stored.tables, [], set()
        for beam in beams:
            table = before[beam.parent]
            if stored.length % PAGE_TOKENS == 0:
                table = table + self._take(1)
            elif beam.parent in continued:
                table = table[:-1] + self._take(1)
                copies.append((before[beam.parent][-1], table[-1]))
            continued.add(beam.parent)
            tables.append(table)
        if len(continued) < len(before):
            self._free += set(chain(*before)).difference(*tables)
        stored.tables, stored.length = tables, stored.length + 1
        return stored

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def _embed(self, half: Half, entries: list[_Entry]) -> tuple[Batch, list[Run], Tensor]:
        batch = _batch_of(entries, writes=True)
        runs = runs_of([entry.adapter for entry in entries], batch.query_starts.tolist())
        with self._context.plan(self._outside, runs)():
            x = half.embed(torch.from_numpy(batch.token_ids), torch.from_numpy(batch.positions))
        return batch, runs, x


def _is_plain(adapter: FlatAdapter | None) -> bool:
    """Whether all that it changes is in the adapter table."""
    spec = adapter and adapter.spec
    return not (spec and (spec.hooked or spec.prompt or spec.prefix or spec.bottlenecks))


def _batch_of(entries: list[_Entry], writes: bool) -> Batch:
    _, ids, lengths, pages = zip(*entries, strict=True)
    return lay_out(
        list(chain(*ids)), list(map(len, ids)), list(lengths), [0] * len(entries), array("i", chain(*pages)),
        list(map(len, pages)), PAGE_TOKENS if writes else 0,
    )  # fmt: skip

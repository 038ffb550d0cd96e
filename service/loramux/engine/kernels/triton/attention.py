"""Attention over keys that are read where they lie: in the KV cache's pages, or in an encoder's packed rows.

The heads that share a key head count as more rows of its queries, so a tile reads each key once for all of them.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.stack import Rotary
from loramux.engine.kernels.triton.launch import Capacity, Launcher, cdiv, padded, power_of_two, tiles_of

_MAX_SPLITS = 32
MAX_SPLITS = tl.constexpr(_MAX_SPLITS)


@triton.jit(do_not_specialize=["rotates", "stores"])
def _place(
    q, k, v, keys, values, positions, slots, frequencies, factor, stride, rotates, stores,
    GROUP: tl.constexpr, SIZE: tl.constexpr, GROUP_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    """For one token and one key head: rotates its queries and key in place, and copies the key and the value to the
    KV cache. Float i of a head pairs with float i + SIZE / 2. Tokens are `stride` apart.
    """
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    half: tl.constexpr = (SIZE + 1) // 2
    low = tl.arange(0, HALF_BLOCK)[None, :]
    has_low, has_high = low < half, low + half < SIZE
    k += row * stride + key_head * SIZE + low
    v += row * stride + key_head * SIZE + low
    k_low, k_high = tl.load(k, has_low, 0).to(tl.float32), tl.load(k + half, has_high, 0).to(tl.float32)
    if rotates != 0:
        angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + low, has_low, 0)
        cos, sin = tl.cos(angles) * factor, tl.sin(angles) * factor
        heads = tl.arange(0, GROUP_BLOCK)[:, None]
        own = q + row * stride + (key_head * GROUP + heads) * SIZE + low
        real = (heads < GROUP) & has_low
        q_low, q_high = tl.load(own, real, 0).to(tl.float32), tl.load(own + half, real, 0).to(tl.float32)
        k_low, k_high = k_low * cos - k_high * sin, k_high * cos + k_low * sin
        tl.debug_barrier()  # Every thread has read both halves before any writes one.
        tl.store(own, (q_low * cos - q_high * sin).to(q.dtype.element_ty), real)
        tl.store(own + half, (q_high * cos + q_low * sin).to(q.dtype.element_ty), real)
        tl.store(k, k_low.to(q.dtype.element_ty), has_low)
        tl.store(k + half, k_high.to(q.dtype.element_ty), has_high)
    slot = tl.load(slots + row).to(tl.int64)
    if (stores != 0) & (slot >= 0):
        at = (slot * tl.num_programs(1) + key_head) * SIZE + low
        tl.store(keys + at, k_low.to(q.dtype.element_ty), has_low)
        tl.store(keys + at + half, k_high.to(q.dtype.element_ty), has_high)
        tl.store(values + at, tl.load(v, has_low, 0), has_low)
        tl.store(values + at + half, tl.load(v + half, has_high, 0), has_high)


@triton.jit(do_not_specialize=["window", "paged"])
def _attend(
    q, k, v, out, partials, tiles, pages, q_stride, kv_stride, scale, window, paged,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE_TOKENS: tl.constexpr,
    ROW_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile of rows, one key head, and one split of the keys. Row r is query r / GROUP with head r % GROUP.

    tiles is [tiles, 5]: a first row, and its sequence's first token, queries, length and place in `pages`. Unless
    `paged`, k and v are the step's own rows, and a query sees later keys too. `scale` includes log2(e).
    With several splits, the result goes to `partials` instead: [tokens, heads, splits, SIZE + 2] of float32, which is
    the weighted sum, the largest score and the sum of the weights.
    """
    tile = tiles + 5 * tl.program_id(0)
    first_row, start, queries, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if queries == 0:
        return
    pages += tl.load(tile + 4)
    key_head, splits = tl.program_id(1), tl.num_programs(2)
    rows = first_row + tl.arange(0, ROW_BLOCK)
    tokens, heads = (start + rows // GROUP).to(tl.int64), key_head * GROUP + rows % GROUP
    dims = tl.arange(0, SIZE_BLOCK)[None, :]
    real = (rows < queries * GROUP)[:, None]
    own = tl.load(q + (tokens * q_stride + heads * SIZE)[:, None] + dims, real & (dims < SIZE), 0)

    past = length - queries
    positions = (past + rows // GROUP)[:, None]
    behind = tl.where(window == 0, length, window - 1)
    ahead = tl.where(paged == 0, behind, 0)
    begin = tl.maximum(past + first_row // GROUP - behind, 0)
    end = tl.minimum(past + (first_row + ROW_BLOCK - 1) // GROUP + 1 + ahead, length)
    span = ((end - begin + splits - 1) // splits + KEY_BLOCK - 1) // KEY_BLOCK * KEY_BLOCK
    begin += tl.program_id(2) * span
    end = tl.minimum(begin + span, end)

    best = tl.full((ROW_BLOCK,), -1e30, tl.float32)  # finite, so that a row that sees no key gives no NaN
    total = tl.full((ROW_BLOCK,), 0, tl.float32)
    mixed = tl.full((ROW_BLOCK, SIZE_BLOCK), 0, tl.float32)
    for first in range(begin, end, KEY_BLOCK):
        keys = first + tl.arange(0, KEY_BLOCK)
        page = tl.load(pages + keys // PAGE_TOKENS, (keys < end) & (paged != 0), 0)
        slots = tl.where(paged == 0, start + keys, page * PAGE_TOKENS + keys % PAGE_TOKENS)
        at = slots.to(tl.int64)[:, None] * kv_stride + key_head * SIZE + dims
        stored = (keys < end)[:, None] & (dims < SIZE)  # A page's later slots may hold a stranger's NaN.
        scores = tl.dot(own, tl.trans(tl.load(k + at, stored, 0)), input_precision="ieee") * scale
        distance = positions - keys[None, :]
        visible = (keys < end)[None, :] & (distance <= behind) & (distance >= -ahead)
        scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        values = tl.load(v + at, stored, 0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        best, total = new_best, total * fade + tl.sum(weights, 1)

    places = (tokens * (tl.num_programs(1) * GROUP) + heads)[:, None]
    if splits == 1:
        result = mixed / tl.maximum(total, 1e-30)[:, None]
        tl.store(out + places * SIZE + dims, result.to(out.dtype.element_ty), real & (dims < SIZE))
    else:
        part = partials + (places * splits + tl.program_id(2)) * (SIZE + 2)
        tl.store(part + dims, mixed, real & (dims < SIZE))
        tl.store(part + SIZE, best[:, None], real)
        tl.store(part + SIZE + 1, total[:, None], real)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(partials, out, splits, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr):
    """One head of one token."""
    place = tl.program_id(0).to(tl.int64)
    parts, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, SIZE_BLOCK)
    own = partials + (place * splits + parts) * (SIZE + 2)
    bests = tl.load(own + SIZE, parts < splits, -1e30)
    fades = tl.exp2(bests - tl.max(bests, 0))
    total = tl.sum(tl.load(own + SIZE + 1, parts < splits, 0) * fades, 0)
    mixed = tl.load(own[:, None] + dims[None, :], (parts < splits)[:, None] & (dims < SIZE)[None, :], 0)
    result = tl.sum(mixed * fades[:, None], 0) / total
    tl.store(out + place * SIZE + dims, result.to(out.dtype.element_ty), dims < SIZE)


class TritonAttention:
    def __init__(
        self, batch: Batch, kv_cache: KvCache | None, launcher: Launcher, capacity: Capacity | None = None
    ) -> None:
        self._batch, self._kv_cache, self._launcher, self._capacity = batch, kv_cache, launcher, capacity
        self._decode = (
            capacity.decode if capacity else bool(kv_cache and len(batch.token_ids) == len(batch.lengths))
        )
        self._tiles: Tensor | None = None

    def plan(self, group: int, size: int, dtype: torch.dtype) -> Tensor:
        """Adds its arrays to the step's inputs, with the block table last: only that one's size varies in a graph."""
        batch, capacity, inputs = self._batch, self._capacity, self._launcher.inputs
        self._size_block = max(power_of_two(size), 64)
        # As many rows and keys at a time as fit in 64 KiB of shared memory.
        self._key_block = max(16, min(64, 16_384 // (self._size_block * dtype.itemsize)))
        self._row_block = 16 if self._decode or dtype is torch.float32 else self._key_block

        queries = batch.queries
        owners, firsts = tiles_of(queries * group, self._row_block)
        lengths = batch.lengths if self._kv_cache else queries
        columns = [
            firsts,
            *(array[owners] for array in (batch.query_starts, queries, lengths, batch.page_starts)),
        ]
        tiles, tokens = np.stack(columns, axis=1).astype(np.int32), len(batch.token_ids)
        if capacity:
            whole_tiles = 0 if capacity.decode else capacity.tokens * group // self._row_block
            each = cdiv(group, self._row_block) if capacity.decode else 1
            tiles, tokens = padded(tiles, whole_tiles + capacity.sequences * each), capacity.tokens
        self._positions = inputs.add(padded(batch.positions, tokens))
        self._slots = inputs.add(padded(batch.kv_slots, tokens, -1))
        self._tiles = inputs.add(tiles)
        self._pages = inputs.add(padded(batch.pages, max(1, len(batch.pages))))
        return self._tiles

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int,
        rotary: Rotary | None = None,
    ) -> Tensor:
        (tokens, heads, size), key_heads = q.shape, k.shape[1]
        group, tiles = heads // key_heads, self._tiles
        if tiles is None:  # A model's own layers say how large its heads are only by calling.
            tiles = self.plan(group, size, q.dtype)
            self._launcher.inputs.send()
        if any(x.stride() != (q.stride(0), size, 1) for x in (q, k, v)):
            q, k, v = torch.cat([q, k, v], dim=1).split([heads, key_heads, key_heads], dim=1)

        keys, values = self._kv_cache.layers[layer] if self._kv_cache else (k, v)
        paged, page_tokens = (1, self._kv_cache.page_tokens) if self._kv_cache else (0, 16)
        out = q.new_empty((tokens, heads, size))
        splits = self._launcher.splits(len(tiles) * key_heads, 2, _MAX_SPLITS) if self._decode else 1
        partials = q.new_empty((tokens, heads, splits, size + 2) if splits > 1 else 1, dtype=torch.float32)
        if rotary or self._kv_cache:
            frequencies, factor = rotary or (partials, 1)
            _place[tokens, key_heads](
                q, k, v, keys, values, self._positions, self._slots, frequencies, float(factor), q.stride(0),
                int(bool(rotary)), paged, group, size, power_of_two(group), self._size_block // 2,
                num_warps=1,
            )  # fmt: skip
        _attend[len(tiles), key_heads, splits](
            q, keys, values, out, partials, tiles, self._pages, q.stride(0), keys.stride(0),
            scale * math.log2(math.e), window, paged, group, size, page_tokens,
            self._row_block, self._key_block, self._size_block,
            num_stages=2 if self._size_block * q.element_size() <= 1024 else 1,
        )  # fmt: skip
        if splits > 1:
            _join_splits[(tokens * heads,)](partials, out, splits, size, self._size_block)
        return out

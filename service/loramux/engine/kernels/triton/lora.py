"""LoRA's shrink and expand, and the rest of lora/table.py's equation, with each adapter read where it lies.

Rows are cut into tiles of one adapter each. When decoding, a tile is mostly one token. Every load is masked at the
adapter's own rank, so nothing reads a neighbour's memory.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.engine.kernels.stack import NormWeights
from loramux.engine.kernels.triton.launch import Capacity, Launcher, cdiv, padded, tiles_of
from loramux.engine.kernels.triton.pointwise import normalize
from loramux.engine.kernels.triton.table import (
    COLUMNS,
    DOWN,
    IN_SCALE,
    OUT_SCALE,
    OUTPUTS,
    RANK,
    SHIFT,
    UP,
    WEIGHT,
    term,
)
from loramux.engine.kernels.twins.terms import AdapterTerms
from loramux.engine.lora.table import Run, addresses_of

_TILE = 16  # rows, and ranks: the least that a tensor core takes
_MAX_SPLITS = 8
TILE, MAX_SPLITS = tl.constexpr(_TILE), tl.constexpr(_MAX_SPLITS)


@triton.jit(do_not_specialize=["first_layer", "scales_inputs"])
def _shrink(x, hidden, tiles, first_layer, inputs, span, max_rank, scales_inputs, BLOCK: tl.constexpr):
    """hidden = x downᵀ, for one tile, one layer, and `span` of the inputs.

    x is [rows, inputs]. hidden is [rows, layers, splits, max_rank] of float32. tiles is [tiles, 3]: an adapter's
    address, a first row and a count of rows. With `scales_inputs`, x is then multiplied by in_scale, in place.
    """
    address = tl.load(tiles + 3 * tl.program_id(0))
    if address == 0:
        return
    entry = address.to(tl.pointer_type(tl.int32)) + (first_layer + tl.program_id(1)) * COLUMNS
    rank, in_scale = tl.load(entry + RANK), tl.load(entry + IN_SCALE) * scales_inputs
    if rank + in_scale == 0:
        return
    rows = tl.load(tiles + 3 * tl.program_id(0) + 1) + tl.arange(0, TILE)
    real = (tl.arange(0, TILE) < tl.load(tiles + 3 * tl.program_id(0) + 2))[:, None]
    x += rows[:, None] * inputs
    part = (rows * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    start = tl.program_id(2) * span
    stop = tl.minimum(start + span, inputs)
    down = term(address, tl.load(entry + DOWN), x.dtype.element_ty)
    for first_rank in range(0, rank, TILE):
        ranks = (first_rank + tl.arange(0, TILE))[None, :]
        total = tl.full((TILE, TILE), 0, tl.float32)
        for first in range(start, stop, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            given = tl.load(x + columns[None, :], real & (columns[None, :] < inputs), 0)
            weights = tl.load(
                down + ranks * inputs + columns[:, None], (ranks < rank) & (columns[:, None] < inputs), 0
            )
            total = tl.dot(given, weights, total, input_precision="ieee")
        tl.store(hidden + part[:, None] * max_rank + ranks, total, real)
    if in_scale != 0:
        tl.debug_barrier()
        scales = term(address, in_scale, tl.float32)
        for first in range(start, stop, BLOCK):
            at = (first + tl.arange(0, BLOCK))[None, :]
            scaled = tl.load(x + at, real & (at < inputs)) * tl.load(scales + at, at < inputs)
            tl.store(x + at, scaled.to(x.dtype.element_ty), real & (at < inputs))


@triton.jit(do_not_specialize=["first_layer", "splits"])
def _expand(
    x, hidden, y, tiles, first_layer, inputs, second_start, third_start, width, max_rank, splits,
    BLOCK: tl.constexpr, INPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """y = out_scale * (y + hidden up) + shift, or y = x weightᵀ + shift, for one tile, one layer, and a share of its
    outputs. y is [rows, width], with up to three layers' outputs side by side. The rest is as for `_shrink`.
    """
    address = tl.load(tiles + 3 * tl.program_id(0))
    if address == 0:
        return
    layer = tl.program_id(1)
    entry = address.to(tl.pointer_type(tl.int32)) + (first_layer + layer) * COLUMNS
    rank, weight = tl.load(entry + RANK), tl.load(entry + WEIGHT)
    out_scale, shift = tl.load(entry + OUT_SCALE), tl.load(entry + SHIFT)
    if (rank | weight | out_scale | shift) == 0:
        return
    rows = tl.load(tiles + 3 * tl.program_id(0) + 1) + tl.arange(0, TILE)
    real = (tl.arange(0, TILE) < tl.load(tiles + 3 * tl.program_id(0) + 2))[:, None]
    begin = tl.where(layer == 0, 0, tl.where(layer == 1, second_start, third_start))
    outputs = tl.where(layer == 0, second_start, tl.where(layer == 1, third_start, width)) - begin
    own_outputs = tl.load(entry + OUTPUTS)
    y += rows[:, None] * width + begin
    parts = (rows * tl.num_programs(1) + layer)[None, :, None] * splits + tl.arange(0, MAX_SPLITS)[
        :, None, None
    ]
    written = real[None, :, :] & (tl.arange(0, MAX_SPLITS) < splits)[:, None, None]
    up, whole = (
        term(address, tl.load(entry + UP), y.dtype.element_ty),
        term(address, weight, y.dtype.element_ty),
    )
    scales, shifts = term(address, out_scale, tl.float32), term(address, shift, tl.float32)

    for first in range(tl.program_id(2) * BLOCK, outputs, tl.num_programs(2) * BLOCK):
        columns = (first + tl.arange(0, BLOCK))[None, :]
        inside = columns < outputs
        total = tl.load(y + columns, real & inside & (weight == 0), 0).to(tl.float32)
        for first_rank in range(0, rank, TILE):
            ranks = first_rank + tl.arange(0, TILE)
            shrunk = tl.sum(tl.load(hidden + parts * max_rank + ranks[None, None, :], written, 0), 0)
            ups = tl.load(up + ranks[:, None] * outputs + columns, (ranks[:, None] < rank) & inside, 0)
            total = tl.dot(shrunk.to(ups.dtype), ups, total, input_precision="ieee")
        own = (weight == 0) | (columns < own_outputs)
        for first_input in range(0, tl.where(weight == 0, 0, inputs), INPUT_BLOCK):
            at = first_input + tl.arange(0, INPUT_BLOCK)
            given = tl.load(x + rows[:, None] * inputs + at[None, :], real & (at[None, :] < inputs), 0)
            weights = tl.load(
                whole + columns.to(tl.int64) * inputs + at[:, None], own & (at[:, None] < inputs), 0
            )
            total = tl.dot(given, weights, total, input_precision="ieee")
        total *= tl.load(scales + columns, inside & (out_scale != 0), 1)
        total += tl.load(shifts + columns, inside & own & (shift != 0), 0)
        tl.store(y + columns, total.to(y.dtype.element_ty), real & inside)


class TritonTerms(AdapterTerms):
    def __init__(self, runs: list[Run], launcher: Launcher, capacity: Capacity | None = None) -> None:
        super().__init__(runs)
        self._launcher, self._capacity = launcher, capacity
        self.addresses = launcher.inputs.add(
            padded(addresses_of(runs), capacity.tokens if capacity else self.units)
        )
        self._tiles = {1: launcher.inputs.add(self._cut(1))}  # by the rows in a unit
        if capacity:  # The graph must serve whatever adapters come later.
            self.units, self.changed = capacity.tokens, -1

    def add(self, layer: int, x: Tensor, y: Tensor) -> None:
        x, y = x.view(-1, x.shape[-1]), y.view(-1, y.shape[-1])
        self.expand(layer, [y.shape[1]], x, self.shrink(layer, 1, x, scales_inputs=False), y)

    def normalize(self, norm: NormWeights, x: Tensor) -> Tensor:
        rows = x.view(self.units, self.rows_per_unit(x), x.shape[-1])
        return normalize(norm, self.addresses, rows, None, torch.empty_like(rows)).view(x.shape)

    def shrink(self, first_layer: int, layers: int, x: Tensor, scales_inputs: bool) -> Tensor:
        """For neighbouring layers that all take x, [rows, inputs]. With few tiles, the inputs are split too."""
        tiles, (rows, inputs) = self._tiles_for(x), x.shape
        block, max_rank = 512 // x.element_size(), cdiv(self._launcher.max_rank, _TILE) * _TILE
        splits = self._launcher.splits(len(tiles) * layers, 4, min(_MAX_SPLITS, cdiv(inputs, block)))
        hidden = x.new_empty((rows, layers, splits, max_rank), dtype=torch.float32)
        span = cdiv(inputs, splits * block) * block
        _shrink[len(tiles), layers, splits](
            x, hidden, tiles, first_layer, inputs, span, max_rank, int(scales_inputs), block, num_stages=2
        )
        return hidden

    def expand(self, first_layer: int, widths: Sequence[int], x: Tensor, hidden: Tensor, y: Tensor) -> None:
        """y is [rows, the sum of `widths`]."""
        tiles, block = self._tiles_for(x), 256 // x.element_size()
        second_start, third_start, width = [*accumulate(widths), y.shape[1], y.shape[1]][:3]
        shares = self._launcher.splits(len(tiles) * len(widths), 8, cdiv(max(widths), block))
        _expand[len(tiles), len(widths), shares](
            x, hidden, y, tiles, first_layer, x.shape[1], second_start, third_start, width, hidden.shape[3],
            hidden.shape[2], block, 32, num_stages=1,
        )  # fmt: skip

    def _tiles_for(self, x: Tensor) -> Tensor:
        if (repeat := self.rows_per_unit(x)) not in self._tiles:
            self._tiles[repeat] = self._launcher.inputs.integers(self._cut(repeat))
        return self._tiles[repeat]

    def _cut(self, repeat: int) -> np.ndarray:
        runs = np.array(
            [(a.address, start, stop - start) for start, stop, a in self.runs if a], dtype=np.int64
        )
        runs = runs.reshape(-1, 3) * (1, repeat, repeat)
        owners, firsts = tiles_of(runs[:, 2], _TILE)
        tiles = runs[owners]
        tiles[:, 1] += firsts
        tiles[:, 2] -= firsts
        if capacity := self._capacity:  # Each sequence may end in a short tile.
            return padded(tiles, min(capacity.tokens, capacity.tokens // _TILE + capacity.sequences))
        return padded(tiles, max(1, len(tiles)))

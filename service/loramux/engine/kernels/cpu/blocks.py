"""All of a model's blocks in one call, on decoder.h and encoder.h."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.cpu.library import KernelLibrary, Struct, address_of, check
from loramux.engine.kernels.cpu.matrices import CpuFloat, CpuInt8
from loramux.engine.kernels.cpu.operations import norm_struct, require_floats, sequences_struct
from loramux.engine.kernels.stack import Block, FusedBlocks, Projection, Stack
from loramux.engine.lora.table import Run, addresses_of

# Every group reads all the weights. With fewer rows than this, that takes longer than its arithmetic.
_MIN_GROUP_ROWS = 40


def fuse(stack: Stack, library: KernelLibrary) -> FusedBlocks | None:
    """A decoder's norms must come first, and an encoder's last."""
    projections = [one for block in stack.blocks for one in (*block.qkv, block.out, *block.up, block.down)]
    if stack.causal != bool(stack.final_norm) or not all(
        isinstance(one.matrix, CpuInt8 | CpuFloat) for one in projections
    ):
        return None
    return CpuBlocks(stack, library)


class CpuBlocks:
    unscalable = 0

    def __init__(self, stack: Stack, library: KernelLibrary) -> None:
        self._library, self._hidden = library, stack.blocks[0].down.outputs
        self._kv_cache: KvCache | None = None
        blocks = Struct(*(field for block in stack.blocks for field in _block_fields(block)))
        frequencies, factor = stack.blocks[0].rotary or (None, 1)
        self._stack = Struct(
            blocks, len(stack.blocks), stack.heads, stack.key_heads, stack.head_size, stack.activation,
            norm_struct(stack.final_norm) if stack.final_norm else None, frequencies, float(factor),
        )  # fmt: skip

    def attach(self, kv_cache: KvCache | None, max_tokens: int, max_sequences: int) -> None:
        self._kv_cache = kv_cache

    def plan(self, batch: Batch, runs: list[Run], wanted: np.ndarray | None) -> Callable[[Tensor], Tensor]:
        adapters = addresses_of(runs) if any(run.adapter for run in runs) else None
        if wanted is None:
            return functools.partial(self._decode, batch, adapters)
        return functools.partial(self._encode, batch, adapters, np.flatnonzero(wanted))

    def _decode(self, batch: Batch, adapters: np.ndarray | None, x: Tensor) -> Tensor:
        require_floats(x, self._hidden)
        assert self._kv_cache and batch.positions.dtype == batch.kv_slots.dtype == np.int32
        sequences, cache = sequences_struct(batch, self._kv_cache), self._kv_cache.tensor
        step = Struct(sequences, batch.positions, batch.kv_slots, adapters, cache, cache.shape[2])
        check(self._library.run_decoder(self._stack.address, step.address, address_of(x)))
        return x

    def _encode(self, batch: Batch, adapters: np.ndarray | None, wanted: np.ndarray, x: Tensor) -> Tensor:
        require_floats(x, self._hidden)
        edges = batch.query_starts.astype(np.int64)
        groups = split_into_groups(edges, torch.get_num_threads())
        out = x.new_empty((len(wanted), self._hidden))
        step = Struct(len(groups) - 1, groups, edges, wanted, wanted.searchsorted(edges), adapters, x, out)
        check(self._library.run_encoder(self._stack.address, step.address))
        return x.fill_(torch.nan).index_copy_(0, torch.from_numpy(wanted), out)


def _block_fields(block: Block) -> list[Struct | int | float | None]:
    norms = (block.attention_norm, *(block.head_norms or (None, None)), block.mlp_norm)
    gate_and_up = (None, *block.up)[-2:]
    projections = (*(*block.qkv, None, None)[:3], block.out, *gate_and_up, block.down)
    return [
        *(norm_struct(norm) if norm else None for norm in norms),
        *(_projection_struct(one) if one else None for one in projections),
        block.window,
        float(block.scale),
    ]


def _projection_struct(projection: Projection) -> Struct:
    matrix, sizes = projection.matrix, (projection.row, projection.inputs, projection.outputs)
    if isinstance(matrix, CpuInt8):
        return Struct(*sizes, matrix.struct, None, None)
    assert isinstance(matrix, CpuFloat)
    return Struct(*sizes, None, matrix.weight, matrix.bias)


def split_into_groups(edges: np.ndarray, threads: int) -> np.ndarray:
    """`edges` are where sequences start and end, in rows. Returns where groups do, in sequences.

    It gives one group, unless every thread can have one and none is much more than a thread's share.
    """
    rows = edges[-1]
    count = min(2 * threads, rows // _MIN_GROUP_ROWS)
    if count >= threads > 1:
        groups = np.unique(np.abs(edges - np.linspace(0, rows, count + 1)[:, None]).argmin(1))
        if np.diff(edges[groups]).max() * threads <= rows * 1.1:
            return groups
    return np.array([0, len(edges) - 1])

"""All of a model's blocks in one call, on decoder.h and encoder.h."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.cpu.library import Callback, KernelLibrary, Struct, address_of, check
from loramux.engine.kernels.cpu.matrices import CpuFloat, CpuInt8
from loramux.engine.kernels.cpu.operations import norm_struct, require_floats, sequences_struct
from loramux.engine.kernels.stack import Block, FusedBlocks, Projection, Stack
from loramux.engine.lora.table import Run, addresses_of

# Every group reads all the weights. With fewer rows than this, that takes longer than its arithmetic.
_MIN_GROUP_ROWS = 40


def fuse(stack: Stack, library: KernelLibrary) -> FusedBlocks | None:
    return CpuBlocks(stack, library) if has_own_matrices(stack) else None


def has_own_matrices(stack: Stack) -> bool:
    parts = (
        one
        for block in stack.blocks
        for one in (*block.qkv, block.out, *(block.cross or ()), *block.up, block.down)
    )
    return all(isinstance(one.matrix, CpuInt8 | CpuFloat) for one in parts if isinstance(one, Projection))


class CpuBlocks:
    unscalable = 0

    def __init__(self, stack: Stack, library: KernelLibrary) -> None:
        self._library, self._hidden = library, stack.blocks[0].down.outputs
        self._kv_cache: KvCache | None = None
        self._stack, self._like_bert = _stack_struct(stack), not (stack.causal or stack.final_norm)

    def attach(self, kv_cache: KvCache | None, max_tokens: int, max_sequences: int) -> None:
        self._kv_cache = kv_cache

    def plan(self, batch: Batch, runs: list[Run], wanted: np.ndarray | None) -> Callable[[Tensor], Tensor]:
        adapters = _addresses(runs)
        if wanted is None or not self._like_bert:
            return functools.partial(self._run, batch, adapters)
        return functools.partial(self._encode, batch, adapters, np.flatnonzero(wanted))

    def _run(self, batch: Batch, adapters: np.ndarray | None, x: Tensor) -> Tensor:
        require_floats(x, self._hidden)
        step = _step_struct(batch, adapters, self._kv_cache, encodes=not self._kv_cache)
        check(self._library.run_blocks(self._stack.address, step.address, address_of(x)))
        return x

    def _encode(self, batch: Batch, adapters: np.ndarray | None, wanted: np.ndarray, x: Tensor) -> Tensor:
        require_floats(x, self._hidden)
        edges = batch.query_starts.astype(np.int64)
        groups = split_into_groups(edges, torch.get_num_threads())
        out = x.new_empty((len(wanted), self._hidden))
        step = Struct(len(groups) - 1, groups, edges, wanted, wanted.searchsorted(edges), adapters, x, out)
        check(self._library.run_encoder(self._stack.address, step.address))
        return x.fill_(torch.nan).index_copy_(0, torch.from_numpy(wanted), out)


class CpuSeq2Seq:
    def __init__(self, encoder: Stack, decoder: Stack, library: KernelLibrary) -> None:
        self._library, self._hidden = library, decoder.blocks[0].down.outputs
        self._encoder, self._decoder = _stack_struct(encoder), _stack_struct(decoder)

    def encode(self, batch: Batch, runs: list[Run], x: Tensor, kv_cache: KvCache) -> None:
        require_floats(x, self._hidden)
        step = _step_struct(batch, _addresses(runs), kv_cache, encodes=True)
        check(self._library.run_blocks(self._encoder.address, step.address, address_of(x)))
        check(self._library.store_sources(self._decoder.address, step.address, address_of(x)))

    def decode(self, batch: Batch, runs: list[Run], x: Tensor, sources: Batch, kv_cache: KvCache) -> Tensor:
        require_floats(x, self._hidden)
        step = _step_struct(batch, _addresses(runs), kv_cache, sequences_struct(sources, kv_cache))
        check(self._library.run_blocks(self._decoder.address, step.address, address_of(x)))
        return x


def _addresses(runs: list[Run]) -> np.ndarray | None:
    return addresses_of(runs) if any(run.adapter for run in runs) else None


def _step_struct(
    batch: Batch,
    adapters: np.ndarray | None,
    kv_cache: KvCache | None,
    sources: Struct | None = None,
    encodes: bool = False,
) -> Struct:
    assert batch.positions.dtype == batch.kv_slots.dtype == np.int32
    cache, slots = (kv_cache.tensor, kv_cache.tensor.shape[2]) if kv_cache else (None, 0)
    edges = batch.query_starts.astype(np.int64) if encodes else None
    return Struct(
        sequences_struct(batch, kv_cache),
        batch.positions,
        batch.kv_slots,
        adapters,
        cache,
        slots,
        sources,
        edges,
    )


def _stack_struct(stack: Stack) -> Struct:
    blocks = Struct(*(field for block in stack.blocks for field in _block_fields(block)))
    bias = stack.position_bias
    return Struct(
        blocks, len(stack.blocks), stack.heads, stack.key_heads, stack.head_size, stack.activation,
        norm_struct(stack.final_norm) if stack.final_norm else None,
        bias, 0 if bias is None else bias.shape[1] // 2,
        Callback(stack.all_reduce) if stack.all_reduce else None,
    )  # fmt: skip


def _block_fields(block: Block) -> list[Struct | Tensor | int | float | None]:
    norms = (block.attention_norm, *(block.head_norms or (None, None)), block.mlp_norm)
    frequencies, factor = block.rotary or (None, 1)
    gate_and_up = (None, *block.up)[-2:]
    projections = (*(*block.qkv, None, None)[:3], block.out, *gate_and_up, block.down)
    return [
        *(norm_struct(norm) if norm else None for norm in norms),
        *(_projection_struct(one) if one else None for one in projections),
        block.window,
        float(block.scale),
        block.cross and Struct(norm_struct(block.cross[0]), *map(_projection_struct, block.cross[1:])),
        frequencies,
        float(factor),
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

"""A model's blocks in few launches, as CUDA graphs where the step has a size that was captured.

A Llama's block takes 18: two norms with their residuals; a shrink, a product and an expand for each of qkv, out,
gate-and-up and down; rotary positions with the write to the KV cache; attention and the join of its splits; the gate.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch, BatchFormat, batch_of_texts
from loramux.engine.kernels.stack import Block, NormWeights, Projection, Stack
from loramux.engine.kernels.triton import graphs
from loramux.engine.kernels.triton.attention import TritonAttention
from loramux.engine.kernels.triton.grouped import TritonGrouped
from loramux.engine.kernels.triton.int8 import WeightOnlyInt8
from loramux.engine.kernels.triton.launch import Capacity, Launcher
from loramux.engine.kernels.triton.lora import TritonTerms
from loramux.engine.kernels.triton.pointwise import activate, normalize
from loramux.engine.lora.table import Run
from loramux.engine.quant.matrix import FloatMatrix


class _Step(NamedTuple):
    terms: TritonTerms
    attention: TritonAttention


class TritonBlocks:
    def __init__(
        self, stack: Stack, launcher: Launcher, new_capture: Callable[[], graphs.Capture] | None
    ) -> None:
        self._stack, self._launcher, self._new_capture = stack, launcher, new_capture
        self._dtype = stack.blocks[0].mlp_norm.weight.dtype
        self._kv_cache: KvCache | None = None
        self._graphs: dict[Capacity, graphs.Work] = {}
        # By the first layer's row, since ALBERT's blocks share their layers.
        groups = {group[0].row: group for b in stack.blocks for group in (b.qkv, (b.out,), b.up, (b.down,))}
        self._products = {row: _side_by_side(group) for row, group in groups.items()}
        # in_scale is applied in place, and these layers' inputs are other layers' too.
        self.unscalable = sum({1 << one.row for block in stack.blocks for one in (*block.qkv, *block.up)})

    def attach(self, kv_cache: KvCache | None, max_tokens: int, max_sequences: int) -> None:
        self._kv_cache, self._graphs = kv_cache, {}
        sizes = graphs.capacities(self._stack.causal, max_tokens, max_sequences)
        if not (sizes and self._new_capture):
            return
        inputs, capture = self._launcher.inputs, self._new_capture()
        shape = max(size.tokens for size in sizes), self._stack.blocks[0].down.outputs
        self._x = torch.zeros(shape, dtype=self._dtype, device=inputs.device)
        nothing, captured = batch_of_texts([], BatchFormat()), {}
        for capacity in sorted(sizes, reverse=True):  # Smaller graphs then fit in the largest one's memory.
            inputs.begin()
            step = self._plan_step(nothing, [], capacity)
            inputs.send()
            captured[capacity] = capture(functools.partial(self._run, step, self._x[: capacity.tokens]))
        self._graphs = {capacity: captured[capacity] for capacity in sizes}

    def plan(self, batch: Batch, runs: list[Run], wanted: np.ndarray | None) -> Callable[[Tensor], Tensor]:
        capacity = next((size for size in self._graphs if graphs.fits(batch, size)), None)
        step = self._plan_step(batch, runs, capacity)  # For a graph, this fills the arrays that it reads.
        return functools.partial(self._replay, capacity) if capacity else functools.partial(self._run, step)

    def _plan_step(self, batch: Batch, runs: list[Run], capacity: Capacity | None) -> _Step:
        stack, terms = self._stack, TritonTerms(runs, self._launcher, capacity)
        attention = TritonAttention(batch, self._kv_cache, self._launcher, capacity)
        attention.plan(stack.heads // stack.key_heads, stack.head_size, self._dtype)
        return _Step(terms, attention)

    def _replay(self, capacity: Capacity, x: Tensor) -> Tensor:
        """Rows past the step's own hold whatever they last did, and no other row reads them."""
        self._x[: len(x)] = x
        return self._graphs[capacity]()[: len(x)]

    def _run(self, step: _Step, x: Tensor) -> Tensor:
        stack, terms = self._stack, step.terms
        if stack.final_norm is None:
            for layer, block in enumerate(stack.blocks):
                x = _add_and_normalize(block.attention_norm, terms, x, self._attend(step, layer, block, x))
                x = _add_and_normalize(block.mlp_norm, terms, x, self._feed_forward(terms, block, x))
            return x
        y = None  # x is the residual, and each norm first adds the last sublayer's output to it.
        for layer, block in enumerate(stack.blocks):
            y = self._attend(step, layer, block, _add_and_normalize(block.attention_norm, terms, x, y))
            y = self._feed_forward(terms, block, _add_and_normalize(block.mlp_norm, terms, x, y))
        return _add_and_normalize(stack.final_norm, terms, x, y)

    def _attend(self, step: _Step, layer: int, block: Block, x: Tensor) -> Tensor:
        stack = self._stack
        heads = self._project(step.terms, block.qkv, x).view(len(x), -1, stack.head_size)
        q, k, v = heads.split([stack.heads, stack.key_heads, stack.key_heads], dim=1)
        for norm, own in zip(block.head_norms, (q, k), strict=False):
            normalize(norm, step.terms.addresses, own, None, own)
        mixed = step.attention(layer, q, k, v, block.scale, block.window, block.rotary)
        return self._summed(self._project(step.terms, (block.out,), mixed.view(len(x), -1)))

    def _feed_forward(self, terms: TritonTerms, block: Block, x: Tensor) -> Tensor:
        wide = activate(self._project(terms, block.up, x), self._stack.activation, self._stack.gated)
        return self._summed(self._project(terms, (block.down,), wide))

    def _summed(self, y: Tensor) -> Tensor:
        if self._stack.all_reduce:
            self._stack.all_reduce(y)
        return y

    def _project(self, terms: TritonTerms, group: Sequence[Projection], x: Tensor) -> Tensor:
        first, product = group[0].row, self._products[group[0].row]
        if not terms.changed >> first & ((1 << len(group)) - 1):
            return product(x)
        hidden = terms.shrink(first, len(group), x, scales_inputs=not self.unscalable >> first & 1)
        y = product(x)
        terms.expand(first, [one.outputs for one in group], x, hidden, y)
        return y


def _add_and_normalize(norm: NormWeights | None, terms: TritonTerms, x: Tensor, y: Tensor | None) -> Tensor:
    """x += y, in place. Returns norm(x). Only a first block may lack its norm."""
    if norm is None:
        return x
    rows = x[:, None]
    return normalize(norm, terms.addresses, rows, y, torch.empty_like(rows))[:, 0]


def _side_by_side(group: Sequence[Projection]) -> Callable[[Tensor], Tensor]:
    """One product for layers that take the same input. Where matrices cannot be joined, their outputs are."""
    assert [one.row for one in group] == list(range(group[0].row, group[0].row + len(group)))
    matrices: list[Any] = [one.matrix for one in group]
    if len(matrices) == 1:
        return matrices[0]
    for kind in (WeightOnlyInt8, FloatMatrix, TritonGrouped):
        if all(type(matrix) is kind for matrix in matrices) and (joined := kind.stack(matrices)):
            return joined
    return lambda x: torch.cat([matrix(x) for matrix in matrices], dim=1)

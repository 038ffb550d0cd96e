"""A family's transformer blocks as plain descriptions, which a back end can run without the model's own code."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.lora.table import Run
from loramux.engine.quant.matrix import Matrix


class Activation(enum.IntEnum):
    """kernels/cpu/activation.h has them in this order."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3  # only in encoder-decoders


@dataclass(frozen=True, eq=False)
class NormWeights:
    row: int  # in the adapter table
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool  # layer normalization, or else RMS


@dataclass(frozen=True, eq=False)
class Projection:
    row: int  # in the adapter table
    inputs: int
    outputs: int
    matrix: Matrix


class Rotary(NamedTuple):
    frequencies: Tensor  # [head size / 2] of float32
    factor: float  # on the sines and cosines


class CrossAttention(NamedTuple):
    """A decoder's attention to its encoder's output, with the block's own scale."""

    norm: NormWeights
    q: Projection
    k: Projection
    v: Projection
    out: Projection


@dataclass(frozen=True, kw_only=True)
class Block:
    attention_norm: NormWeights | None
    qkv: tuple[Projection, ...]  # their outputs side by side are the queries, the keys and the values
    head_norms: tuple[NormWeights, ...] = ()  # on each head of the queries, and of the keys
    rotary: Rotary | None = None
    scale: float
    window: int = 0  # a query sees keys fewer than this many positions away, or all if it is 0
    out: Projection
    cross: CrossAttention | None = None
    mlp_norm: NormWeights
    up: tuple[Projection, ...]  # if `gated`, their outputs side by side are the gate and what it multiplies
    down: Projection

    def rows(self) -> list[int]:
        parts = (
            self.attention_norm,
            *self.qkv,
            *self.head_norms,
            self.out,
            *(self.cross or ()),
            self.mlp_norm,
            *self.up,
            self.down,
        )
        return [part.row for part in parts if part]


@dataclass(frozen=True, kw_only=True)
class Stack:
    blocks: Sequence[Block]
    heads: int
    key_heads: int
    head_size: int
    activation: Activation
    gated: bool = False
    causal: bool
    # With this, each norm comes before its sublayer. Without, it comes after the sum with the residual.
    final_norm: NormWeights | None = None
    # T5's, added to the scores: [heads, 2 * reach + 1], by a key's position less its query's, from -reach to reach.
    position_bias: Tensor | None = None
    # For a worker's shard of a decoder: sums the outputs of `out`, or of `down`, over all workers, in place.
    all_reduce: Callable[[Tensor], None] | None = None


class FusedBlocks(Protocol):
    """Runs a `Stack` in few calls. The model's own layers are its twin."""

    unscalable: int  # a bit for each row of the adapter table at which it cannot apply an `in_scale`

    def attach(self, kv_cache: KvCache | None, max_tokens: int, max_sequences: int) -> None:
        """Gets ready for steps of up to this size."""

    def plan(self, batch: Batch, runs: list[Run], wanted: np.ndarray | None) -> Callable[[Tensor], Tensor]:
        """Must be the first to add to the step's inputs. The function takes the embeddings, [tokens, hidden], and
        may overwrite them. Of its output, rows at which `wanted` is false may be NaN."""


class FusedSeq2Seq(Protocol):
    """Runs an encoder-decoder's two `Stack`s. `x` is the embeddings, [tokens, hidden], and may be overwritten."""

    def encode(self, batch: Batch, runs: list[Run], x: Tensor, kv_cache: KvCache) -> None:
        """Stores each decoder layer's keys and values of the encoder's output, at the batch's `kv_slots`."""

    def decode(self, batch: Batch, runs: list[Run], x: Tensor, sources: Batch, kv_cache: KvCache) -> Tensor:
        """`sources` has the same queries as `batch`, with the lengths and the pages of their sources."""

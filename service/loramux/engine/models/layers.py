"""The layers that are swapped into a transformers model. Each has a row in the adapter table."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loramux.engine.backend import Backend
from loramux.engine.kernels.stack import NormWeights, Projection
from loramux.engine.kernels.twins.terms import AdapterTerms
from loramux.engine.lora.hooks import overridden
from loramux.engine.lora.table import Run
from loramux.engine.parallel.shards import GatheringMatrix, Split
from loramux.engine.quant import formats
from loramux.engine.quant.grouped import GroupedWeight
from loramux.engine.quant.matrix import Matrix, NarrowMatrix


class LayerContext:
    """Shared by a base's layers: their rows in the adapter table, and the adapters of the rows that are running."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.table_rows: dict[str, int] = {}  # by layer. Heads' layers of one name share a row.
        self.terms: AdapterTerms | None = None

    def add_row(self, name: str) -> int:
        return self.table_rows.setdefault(name, len(self.table_rows))

    def plan(self, layers: "Layers", runs: list[Run]) -> Callable[[], AbstractContextManager[None]]:
        """Adds arrays to the step's inputs. Within the result, each run's rows get its adapter in those layers."""
        changed = any(run.adapter and run.adapter.spec.changed & layers.rows for run in runs)
        terms = self.backend.kernels.terms(runs) if changed else None
        return functools.partial(self._adapted, layers, runs, terms)

    @contextmanager
    def _adapted(self, layers: "Layers", runs: list[Run], terms: AdapterTerms | None) -> Iterator[None]:
        self.terms = terms
        try:
            with overridden(layers, runs):
                yield
        finally:
            self.terms = None

    def changing(self, row: int) -> AdapterTerms | None:
        return self.terms if self.terms and self.terms.changed >> row & 1 else None


class Layers(dict[str, nn.Module]):
    """Layers that hold parameters, by the names that adapters know them by."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__(layers)
        # A bit for each of their rows in the adapter table.
        self.rows = sum({1 << layer.row for layer in layers.values() if isinstance(layer, Linear | Norm)})


class Linear(nn.Module):
    """It is quantized by its first call, whose input shows which columns are large. So one pass over a sample
    text converts a model layer by layer, and the float weights are never all on the device at once.
    """

    weight = None  # T5 looks at it. A model that computes with it fails at start, as it should.

    def __init__(self, source: Any, quantization: str, row: int, context: LayerContext) -> None:
        super().__init__()
        bias, backend = source.bias, context.backend
        self.transposed = issubclass(getattr(source, "source_cls", type(source)), Conv1D)
        self.out_features, self.in_features = (
            (source.nf, source.nx)
            if isinstance(source, Conv1D)
            else (source.out_features, source.in_features)
        )
        self._pending = [source]  # in a list, so that it does not become a child
        self.bias = (
            bias.data.to(backend.device, backend.dtype, copy=True) if isinstance(bias, Tensor) else None
        )
        self._quantization, self.row, self._context = quantization, row, context
        self.matrix: Matrix | None = None
        self.whole_shape = self.out_features, self.in_features
        self.split: Split | None = None

    def shard(self, split: Split) -> None:
        """From now on it is this worker's part of the layer."""
        self.split, group = split, self._context.backend.group
        if split.by_inputs:
            self.in_features //= group.size
        else:
            self.out_features //= group.size
        self.bias = None if self.bias is None else split.bias(self.bias, group).clone()

    def forward(self, x: Tensor) -> Tensor:
        y = self._adapted(x)
        if self.split and self.split.by_inputs:
            self._context.backend.group.all_reduce(y := y.contiguous())
        return y

    def _adapted(self, x: Tensor) -> Tensor:
        matrix, terms = self.matrix or self.convert(x), self._context.changing(self.row)
        if terms is None:
            return matrix(x)
        y = matrix(terms.scale_inputs(self.row, x, self.out_features))
        if more := terms.outputs(self.row, self.out_features) - self.out_features:
            y = F.pad(y, (0, more))
        y = y.contiguous()
        terms.add(self.row, x.contiguous(), y)
        return y

    def convert(self, sample: Tensor) -> Matrix:
        backend, source = self._context.backend, self._pending[0]
        own = functools.partial(self.split.weight, group=backend.group) if self.split else None
        if self._quantization == "nf4" and is_4_bit(source):
            return self.adopt(_nf4().stored(source.weight, self.bias, backend.device, own))
        if stored := getattr(source, "stored", None):  # from prequantized.py
            return self.adopt(self._grouped(stored["weight"].read()))
        weight = own(_float_weight(source)) if own else _float_weight(source)
        return self.adopt(make_matrix(weight, self.bias, self._quantization, sample, backend))

    def _grouped(self, whole: GroupedWeight) -> Matrix:
        backend, split = self._context.backend, self.split
        weight, group = whole, backend.group
        if split and split.by_inputs:
            weight = whole.columns(group.rank * self.in_features, self.in_features)
        elif split:
            weight = whole.rows(split.take(torch.arange(len(whole.codes)), 0, group))
        matrix = backend.kernels.grouped_matrix(weight.to(backend.device), self.bias)
        if split and split.by_inputs and whole.order is not None:
            return GatheringMatrix(matrix, whole.order.to(backend.device), group)
        return matrix

    def adopt(self, matrix: Matrix) -> Matrix:
        self.matrix = matrix
        del self._pending
        return matrix

    def describe(self) -> Projection:
        assert self.matrix
        return Projection(self.row, self.in_features, self.out_features, self.matrix)


class Norm(nn.Module):
    """Layer or RMS normalization."""

    def __init__(self, source: Any, row: int, context: LayerContext) -> None:
        super().__init__()
        self._centered = isinstance(source, nn.LayerNorm)
        self._epsilon = source.eps if self._centered else source.variance_epsilon
        self.weight, self.bias = source.weight, getattr(source, "bias", None)
        self.row, self._context = row, context

    def forward(self, x: Tensor) -> Tensor:
        normalizer = self._context.changing(self.row) or self._context.backend.kernels
        return normalizer.normalize(self.describe(), x.contiguous())

    def describe(self) -> NormWeights:
        return NormWeights(self.row, self.weight, self.bias, self._epsilon, self._centered)


class NarrowEmbedding(nn.Embedding):
    """A table kept in 16 bits that answers in float32."""

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight).float()


def make_matrix(
    weight: Tensor, bias: Tensor | None, quantization: str, sample: Tensor, backend: Backend
) -> Matrix:
    """`weight` is [outputs, inputs] in floating point, and `sample` is what the layer gets from ordinary text."""
    weight = weight.to(backend.device, kept_dtype(weight, quantization, backend))
    if quantization == "int8":
        return backend.kernels.int8_matrix(weight, bias, sample.reshape(-1, weight.shape[1]))
    if quantization == "nf4":
        return _nf4().quantize(weight, bias)
    # A copy, because the checkpoint is a mapped file that someone may overwrite.
    return float_matrix(weight.clone(memory_format=torch.contiguous_format), bias, backend)


def float_matrix(weight: Tensor, bias: Tensor | None, backend: Backend) -> Matrix:
    return (backend.kernels.float_matrix if weight.dtype == backend.dtype else NarrowMatrix)(weight, bias)


def kept_dtype(weight: Tensor, quantization: str, backend: Backend) -> torch.dtype:
    """What a pre-quantized checkpoint left in 16 bits is not widened: its tables can be half of its size."""
    narrow = quantization in formats.METHODS and weight.itemsize < backend.dtype.itemsize
    return weight.dtype if narrow else backend.dtype


def is_plain_norm(module: nn.Module) -> bool:
    """Other families' classes with similar names differ: Gemma's adds 1 to the weight."""
    if type(module) is nn.LayerNorm:
        return module.elementwise_affine and len(module.normalized_shape) == 1
    rms = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "T5LayerNorm", "MT5LayerNorm")
    return type(module).__name__ in rms


def is_plain_linear(module: nn.Module) -> bool:
    """Another subclass may compute something else."""
    plain = type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
    return plain or is_bitsandbytes(module)


def is_bitsandbytes(module: nn.Module) -> bool:
    return type(module).__name__ in ("Linear4bit", "Linear8bitLt")


def is_4_bit(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear4bit"


def _float_weight(source: Any) -> Tensor:
    """[outputs, inputs], from a float layer or from either of bitsandbytes'."""
    weight = source.weight
    if is_4_bit(source):
        return _nf4().stored(weight, None, weight.device).dense()
    if weight.dtype == torch.int8:
        return weight.data * (weight.SCB[:, None] / 127)
    return weight.data.T if isinstance(source, Conv1D) else weight.data


def _nf4() -> Any:
    from loramux.engine.quant.nf4 import Nf4Matrix  # bitsandbytes is slow to import

    return Nf4Matrix

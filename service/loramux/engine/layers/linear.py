"""The linear layer that every adapter shares."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loramux.engine.layers.backend import Backend
from loramux.engine.layers.int8 import quantize_int8
from loramux.engine.layers.low_rank import LowRankBatch


class Matrix(Protocol):
    """A layer's weight and bias, in whatever form they are kept."""

    @property
    def nbytes(self) -> int: ...

    def dense(self) -> Tensor:
        """The weight as float32 [outputs, inputs], rounded as it is served."""

    def __call__(self, x: Tensor) -> Tensor: ...


class FloatMatrix:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self._bias = weight, bias

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def dense(self) -> Tensor:
        return self.weight.float()

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self._bias)


class Linear(nn.Module):
    """y = W x + bias, plus each row's own low-rank term while `low_rank.current` is set.

    It is quantized by its first call, whose input shows which columns are large. So one pass over a sample
    text converts a model layer by layer, and the float weights are never all on the device at once.
    """

    weight = None  # T5 looks at it. A model that computes with it fails at start, as it should.

    def __init__(self, source: Any, quantization: str, backend: Backend) -> None:
        super().__init__()
        bias = source.bias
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
        self._quantization, self._backend = quantization, backend
        self.matrix: Matrix | None = None
        self.index = -1  # among the trunk's linear layers
        self.low_rank = LowRankSlot()

    def forward(self, x: Tensor) -> Tensor:
        y = (self.matrix or self.convert(x))(x)
        batch = self.low_rank.current
        if batch is not None and batch.ranks[self.index]:
            batch.add(self.index, x, y)
        return y

    def convert(self, sample: Tensor) -> Matrix:
        backend = self._backend
        source = self._pending[0]
        if self._quantization == "nf4" and is_4_bit(source):
            return self.adopt(_nf4().stored(source.weight, self.bias, backend.device))
        weight = _float_weight(source).to(backend.device, backend.dtype)
        if self._quantization == "int8":
            return self.adopt(quantize_int8(weight, self.bias, sample.reshape(-1, self.in_features), backend))
        if self._quantization == "nf4":
            return self.adopt(_nf4().quantize(weight, self.bias))
        # A copy, because the checkpoint is a mapped file that someone may overwrite.
        return self.adopt(FloatMatrix(weight.clone(memory_format=torch.contiguous_format), self.bias))

    def adopt(self, matrix: Matrix) -> Matrix:
        self.matrix = matrix
        del self._pending
        return matrix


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
    from loramux.engine.layers.nf4 import Nf4Matrix  # bitsandbytes is slow to import

    return Nf4Matrix


class LowRankSlot:
    """Shared by a trunk's layers: the adapters of the step that is running."""

    current: LowRankBatch | None = None


class NarrowEmbedding(nn.Embedding):
    """A table kept in 16 bits that answers in float32."""

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight).float()

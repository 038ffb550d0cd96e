"""A linear layer's weight and bias, in whatever form they are kept."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Matrix(Protocol):
    @property
    def nbytes(self) -> int: ...

    def dense(self) -> Tensor:
        """The weight as float32 [outputs, inputs] on the CPU, rounded as it is served."""

    def __call__(self, x: Tensor) -> Tensor: ...


class FloatMatrix:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    @classmethod
    def stack(cls, parts: Sequence["FloatMatrix"]) -> "FloatMatrix":
        """One matrix with the parts' outputs side by side. The parts become views of it."""
        weight = torch.cat([part.weight for part in parts])
        biases = [weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        for part, own in zip(parts, weight.split([len(part.weight) for part in parts]), strict=True):
            part.weight = own
        return cls(weight, torch.cat(biases) if any(part.bias is not None for part in parts) else None)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def dense(self) -> Tensor:
        return self.weight.cpu().float()

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class NarrowMatrix(FloatMatrix):
    """A weight kept in 16 bits, for inputs in float32."""

    def __call__(self, x: Tensor) -> Tensor:
        return multiply_in_blocks(x, len(self.weight), self.weight.__getitem__, self.bias)


def multiply_in_blocks(
    x: Tensor, outputs: int, weights_of: Callable[[slice], Tensor], bias: Tensor | None
) -> Tensor:
    """Widens the weights of a few outputs at a time: on a CPU, as many as stay in its cache."""
    step = max(64, (1 << 18 if x.is_cpu else 1 << 25) // x.shape[-1])
    parts = [F.linear(x, weights_of(slice(at, at + step)).to(x.dtype)) for at in range(0, outputs, step)]
    y = torch.cat(parts, dim=-1)
    return y if bias is None else y.add_(bias)

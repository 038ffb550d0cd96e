"""A linear layer's weight and bias, in whatever form they are kept."""

from collections.abc import Sequence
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

"""The plain layers that an adapter may add to a model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2CLS, get_activation

# By transformers' names. The two left out have parameters of their own.
ACTIVATIONS = frozenset(ACT2CLS) - {"prelu", "xielu"}


@functools.cache
def activation_function(name: str) -> Callable[[Tensor], Tensor]:
    return get_activation(name)


@dataclass(frozen=True, eq=False)
class Dense:
    activation: str | None  # of its output
    weights: dict[str, Tensor]  # weight [outputs, inputs], and perhaps bias [outputs]

    def __call__(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weights["weight"], self.weights.get("bias"))
        return activation_function(self.activation)(y) if self.activation else y

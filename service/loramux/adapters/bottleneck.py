"""An adapter layer: a small MLP with a skip connection, at the end of a block's attention or of its own MLP.

Each half of a block computes `norm(branch + residual)`, where a decoder has no norm. With a bottleneck it computes
`norm(bottleneck(branch, residual) + residual)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from loramux.adapters.dense import activation_function


class Site(NamedTuple):
    """Half a block, by the names of three of its layers."""

    first: str  # its input is the residual
    last: str  # its output is the branch
    norm: str | None  # of their sum


@dataclass(frozen=True)
class Wiring:
    activation: str
    reads: Literal["branch", "residual", "normalized_sum"] = "branch"  # Houlsby's, parallel, Pfeiffer's
    skip: Literal["branch", "sum", "input"] = "branch"  # what is added to the MLP's output
    skip_before_norm: bool = False  # before the bottleneck's own `norm_after`
    replaces_output: bool = False  # the block does not add the residual to it, or normalize it


@dataclass(frozen=True, eq=False)
class Bottleneck:
    site: Site
    wiring: Wiring
    # down [width, hidden] and up [hidden, width], with any scaling in it; perhaps norm_before and norm_after,
    # [hidden]. Each has a bias, as in `down_bias`.
    weights: dict[str, Tensor]

    def __call__(self, branch: Tensor, residual: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
        """All are [..., hidden]. `norm` is the site's."""
        wiring, weights = self.wiring, self.weights
        x = residual if wiring.reads == "residual" else branch
        if wiring.reads == "normalized_sum":
            x = norm(branch + residual)
        skip = branch + residual if wiring.skip == "sum" else x if wiring.skip == "input" else branch
        inner = F.linear(self._own_norm("norm_before", x), weights["down"], weights["down_bias"])
        y = F.linear(activation_function(wiring.activation)(inner), weights["up"], weights["up_bias"])
        if wiring.skip_before_norm:
            return self._own_norm("norm_after", y + skip)
        return self._own_norm("norm_after", y) + skip

    def _own_norm(self, name: str, x: Tensor) -> Tensor:
        if name not in self.weights:
            return x
        return F.layer_norm(x, x.shape[-1:], self.weights[name], self.weights[f"{name}_bias"])

"""The best low-rank stand-in for the change D in one matrix.

Without data, that is D's truncated SVD. With data, it minimises the error in the layer's outputs, the sum of
|(D - up @ down) x|² / |y|² over its inputs x and outputs y. Both come from the eigenvectors of a Gram matrix
on D's shorter side, so that a token table is never in memory whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK_ROWS = 4096
_DAMPING = 0.05  # the weight of inputs in every direction, against those that the data has
_UNSEEN_TOKENS = 0.25  # the same for a token table, since a small file lacks most of the vocabulary
_ROUNDING = 1e-6  # Eigenvalues below this share of the largest are float32's noise.
_TINY = 1e-12


@dataclass(frozen=True, slots=True)
class Difference:
    tuned: Tensor  # [outputs, inputs], or a table's [tokens, width]
    start: Tensor
    is_table: bool

    @property
    def widens(self) -> bool:
        """Whether its inputs are the shorter side."""
        return not self.is_table and self.tuned.shape[1] <= self.tuned.shape[0]

    @property
    def short_side(self) -> int:
        return self.tuned.shape[1] if self.is_table else min(self.tuned.shape)

    def blocks(self) -> Iterator[Tensor]:
        """D with its longer side first, a block of rows at a time."""
        upright = self.is_table or self.widens
        tuned, start = (self.tuned, self.start) if upright else (self.tuned.T, self.start.T)
        for own, other in zip(tuned.split(BLOCK_ROWS), start.split(BLOCK_ROWS), strict=True):
            yield own.float() - other.float()

    def times(self, matrix: Tensor) -> Tensor:
        return torch.cat([block @ matrix for block in self.blocks()])


@dataclass(frozen=True, slots=True)
class Factors:
    """D is about `up @ down`, with the components that matter most first."""

    down: Tensor  # [rank, inputs], in float16
    up: Tensor  # [outputs, rank]
    gains: Tensor  # [rank]: the error that each component removes
    error: float  # with no component

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def parameters_per_rank(self) -> int:
        return self.down.shape[1] + len(self.up)

    def cut(self, rank: int) -> "Factors":
        return Factors(self.down[:rank], self.up[:, :rank], self.gains[:rank], self.error)

    def apply(self, layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """A hook that adds the term to a layer's output, as PEFT does."""
        if isinstance(layer, nn.Embedding):
            return y + F.linear(self.down.T[x].float(), self.up.float()) * getattr(layer, "embed_scale", 1)
        return y + F.linear(F.linear(x, self.down.float()), self.up.float())


class Activations:
    """What a layer was given. Each token is divided by the length of its output, so that outliers do not rule."""

    def __init__(self, difference: Difference) -> None:
        self._difference, side = difference, difference.short_side
        self.tokens = 0
        # A table's count of each token. Otherwise the sum of x xᵀ, or of Dx (Dx)ᵀ if that is smaller.
        self.sums = torch.zeros(len(difference.tuned) if difference.is_table else (side, side))
        self.energy = 0.0  # the sum of |x|², or of 1 for a table, after that division

    def record(self, layer: nn.Module, x: Tensor, y: Tensor) -> None:
        difference = self._difference
        y = y.reshape(-1, y.shape[-1]) / getattr(layer, "embed_scale", 1)
        scales = 1 / y.norm(dim=1).clamp(min=1e-3 * float(y.norm(dim=1).mean()) + _TINY)
        self.tokens += len(y)
        if difference.is_table:
            self.sums.index_add_(0, x.flatten(), scales**2)
            self.energy += float(scales.square().sum())
            return
        x = x.reshape(len(y), -1) * scales[:, None]
        self.energy += float(x.square().sum())
        if not difference.widens:
            parts = zip(x.split(BLOCK_ROWS, dim=1), difference.blocks(), strict=True)
            x = torch.stack([part @ block for part, block in parts]).sum(0)
        self.sums.addmm_(x.T, x)


def factor(difference: Difference, max_rank: int, seen: Activations | None = None) -> Factors:
    gram, root = _gram(difference, seen if seen and seen.energy else None)
    values, vectors = torch.linalg.eigh(gram)
    rank = min(max_rank, int((values > _ROUNDING * values[-1]).sum()))
    gains, basis = values.flip(0)[:rank], vectors.flip(1)[:, :rank]
    if root is None:
        long, short = difference.times(basis), basis
    else:
        long, short = difference.times(root @ basis), torch.linalg.solve_triangular(root.T, basis, upper=True)
    # Both sides get the same length, which keeps them within float16's range.
    balance = (long.norm(dim=0) / short.norm(dim=0)).sqrt().clamp(min=_TINY)
    long, short = (long / balance).half(), (short * balance).half()
    up, down = (long, short.T) if difference.widens else (short, long.T)
    return Factors(down, up, gains, float(gram.trace()))


def _gram(difference: Difference, seen: Activations | None) -> tuple[Tensor, Tensor | None]:
    """The matrix whose eigenvalues are the gains, and the root of the inputs' covariance if it was applied."""
    side = difference.short_side
    gram = torch.zeros(side, side)
    if seen and difference.is_table:
        weights = (seen.sums + _UNSEEN_TOKENS * seen.energy / len(seen.sums)) / seen.tokens
        for block, own in zip(difference.blocks(), weights.split(BLOCK_ROWS), strict=True):
            gram.addmm_(block.T, block * own[:, None])
        return gram, None
    for block in difference.blocks():
        gram.addmm_(block.T, block)
    if seen is None:
        return gram, None
    damping = _DAMPING * seen.energy / difference.tuned.shape[1]
    if not difference.widens:
        return (seen.sums + damping * gram) / seen.tokens, None
    root = torch.linalg.cholesky((seen.sums + damping * torch.eye(side)) / seen.tokens)
    return root.T @ gram @ root, root

"""Shares a budget of parameters among the layers, and finds the smallest budget that is enough."""

import bisect
import math
from collections.abc import Callable, Mapping

import torch

from loramux.training.extraction.factors import Factors

_GROWTH = 1.2  # from one budget to the next
_SMALLEST_SHARE = 1 / 256  # of all components' parameters


def parameters(factors: Mapping[str, Factors]) -> int:
    return sum(own.rank * own.parameters_per_rank for own in factors.values())


def budgets(factors: Mapping[str, Factors]) -> list[int]:
    """In rising order. The last holds every component."""
    total = parameters(factors)
    steps = math.ceil(math.log(1 / _SMALLEST_SHARE, _GROWTH))
    return sorted({math.ceil(total / _GROWTH**step) for step in range(steps + 1)})


def within(factors: Mapping[str, Factors], budget: int) -> dict[str, Factors]:
    """The components that remove the most error for each parameter. A layer may get none."""
    if not factors:
        return {}
    gains = torch.cat([own.gains for own in factors.values()])
    ranks = torch.tensor([own.rank for own in factors.values()])
    layers = torch.arange(len(factors)).repeat_interleave(ranks)
    costs = torch.tensor([own.parameters_per_rank for own in factors.values()])[layers]
    order = (gains / costs).argsort(descending=True, stable=True)
    chosen = layers[order[costs[order].cumsum(0) <= budget]].bincount(minlength=len(factors)).tolist()
    return {name: own.cut(rank) for (name, own), rank in zip(factors.items(), chosen, strict=True) if rank}


def smallest(
    factors: Mapping[str, Factors], is_enough: Callable[[dict[str, Factors]], bool]
) -> dict[str, Factors]:
    """By bisection. If no smaller budget is enough, every component is kept."""
    sizes = budgets(factors)
    found = bisect.bisect_left(
        sizes, True, hi=len(sizes) - 1, key=lambda budget: is_enough(within(factors, budget))
    )
    return within(factors, sizes[found])

"""Puts adapters' bottlenecks into a packed model's own layers, as hooks that exist only during the pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from loramux.adapters.bottleneck import Bottleneck, Site
from loramux.engine.kernels.twins import Kernels
from loramux.engine.lora.table import Run


@contextmanager
def with_bottlenecks(
    layers: Mapping[str, nn.Module], runs: Sequence[Run], kernels: Kernels
) -> Iterator[None]:
    """While open, each run's tokens go through its adapter's bottlenecks."""
    by_site: dict[Site, list[tuple[slice, Bottleneck]]] = defaultdict(list)
    for start, stop, adapter in runs:
        for bottleneck in adapter.bottlenecks if adapter else ():
            by_site[bottleneck.site].append((slice(start, stop), bottleneck))
    with ExitStack() as stack:
        for site, bottlenecks in by_site.items():
            norm = layers[site.norm] if site.norm else None
            hooks = _SiteHooks(bottlenecks, norm, kernels)
            stack.enter_context(layers[site.first].register_forward_pre_hook(hooks.before_first))
            stack.enter_context(layers[site.last].register_forward_hook(hooks.after_last))
            if norm:
                stack.enter_context(norm.register_forward_hook(hooks.after_norm))
        yield


class _SiteHooks:
    """Every tensor that they see is [1, tokens, hidden]."""

    def __init__(self, bottlenecks: list[tuple[slice, Bottleneck]], norm: Any, kernels: Kernels) -> None:
        self._bottlenecks, self._norm, self._kernels = bottlenecks, norm, kernels
        self._residual = torch.empty(0)
        self._outputs: list[tuple[slice, Tensor]] = []  # that replace the norm's

    def before_first(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._residual = args[0]

    def after_last(self, module: nn.Module, args: tuple[Tensor, ...], branch: Tensor) -> None:
        for tokens, bottleneck in self._bottlenecks:
            residual = self._residual[0, tokens]
            y = bottleneck(branch[0, tokens], residual, self._normalize)
            if not bottleneck.wiring.replaces_output:
                branch[0, tokens] = y
            elif self._norm:
                self._outputs.append((tokens, y))
            else:
                branch[0, tokens] = y - residual  # The block adds it back.
        self._residual = torch.empty(0)  # Or the pass would hold every block's.

    def after_norm(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        while self._outputs:
            tokens, y = self._outputs.pop()
            output[0, tokens] = y

    def _normalize(self, x: Tensor) -> Tensor:
        """Not by the layer, which expects all of the pass's tokens. An adapter with bottlenecks changes no norm."""
        return self._kernels.normalize(self._norm.describe(), x) if self._norm else x

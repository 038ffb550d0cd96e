"""What adapters change in layers that have no row in the adapter table: embeddings, and a family's own norms.

These are hooks that exist only during a step that needs them, and that run adapter by adapter.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loramux.adapters.adapter import LayerOverride
from loramux.engine.lora.table import Run


@contextmanager
def overridden(modules: Mapping[str, nn.Module], runs: Sequence[Run]) -> Iterator[None]:
    """While open, each run's rows get its adapter's overrides to those of `modules` that it names."""
    by_module: dict[str, list[tuple[Run, LayerOverride]]] = defaultdict(list)
    for run in runs:
        if run.adapter:
            for name in run.adapter.spec.hooked:
                if name in modules:
                    by_module[name].append((run, run.adapter.hooked_override(name)))
    with ExitStack() as hooks:
        for name, overrides in by_module.items():
            layer_hooks = _Hooks(overrides, runs[-1].stop)
            hooks.enter_context(modules[name].register_forward_pre_hook(layer_hooks.before))
            hooks.enter_context(modules[name].register_forward_hook(layer_hooks.after))
        yield


class _Hooks:
    def __init__(self, overrides: list[tuple[Run, LayerOverride]], units: int) -> None:
        self._overrides, self._units = overrides, units
        self._input = torch.empty(0)

    def before(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = self._input = args[0]
        for run, override in self._overrides:
            if isinstance(module, nn.Embedding) and override.parameters:
                if x is self._input:
                    x = x.clone(memory_format=torch.contiguous_format)
                self._rows(x, run, module).zero_()  # An added token's id lies outside the base's table.
        return (x, *args[1:])

    def after(self, module: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        y = y.contiguous()
        for run, override in self._overrides:
            x = self._rows(self._input, run, module)
            rows = y.view(self._units, -1, y.shape[-1])[run.start : run.stop]
            if override.parameters:
                rows.copy_(_with_parameters(module, override.parameters).forward(x))
            if override.down is not None and override.up is not None:  # Here, only an embedding has these.
                rows += F.embedding(x, override.down.T) @ override.up * getattr(module, "embed_scale", 1)
            if override.out_scale is not None:
                rows *= override.out_scale
            if override.shift is not None:
                rows += override.shift
        return y

    def _rows(self, x: Tensor, run: Run, module: nn.Module) -> Tensor:
        columns = () if isinstance(module, nn.Embedding) else x.shape[-1:]
        return x.reshape(self._units, -1, *columns)[run.start : run.stop]


def _with_parameters(module: nn.Module, parameters: dict[str, Tensor]) -> nn.Module:
    """A shallow copy, so that the module itself is never written to."""
    twin = object.__new__(type(module))
    twin.__dict__ = module.__dict__ | {"_parameters": module._parameters | parameters}
    return twin

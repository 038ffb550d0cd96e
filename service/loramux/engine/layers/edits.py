"""What adapters change besides the trunk's low-rank terms.

Edits are hooks that exist only during a step that needs them, so other steps pay nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loramux.adapters.adapter import Edit
from loramux.engine.layers.backend import Backend
from loramux.engine.layers.linear import Linear
from loramux.engine.layers.low_rank import Run


@contextmanager
def edited(
    modules: Mapping[str, nn.Module], runs: Sequence[Run], stack_on: Backend | None = None
) -> Iterator[None]:
    """While open, each run's rows get its adapter's edits to those of `modules` that it names.

    With `stack_on`, the adapters' own copies of a linear layer run as one product. It pads every run to the
    longest, so it suits a head's few rows.
    """
    by_module: dict[str, list[tuple[Run, Edit]]] = defaultdict(list)
    for run in runs:
        for name, edit in run.adapter.edits.items() if run.adapter else ():
            if name in modules:
                by_module[name].append((run, edit))
    with ExitStack() as hooks:
        for name, edits in by_module.items():
            editor = _Editor(edits, runs[-1].stop, stack_on)
            hooks.enter_context(modules[name].register_forward_pre_hook(editor.before))
            hooks.enter_context(modules[name].register_forward_hook(editor.after))
        yield


class _Editor:
    def __init__(self, edits: list[tuple[Run, Edit]], units: int, stack_on: Backend | None) -> None:
        self._edits, self._units, self._stack_on = edits, units, stack_on
        self._input = torch.empty(0)

    def before(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = self._input = args[0]
        for run, edit in self._edits:
            own_table = isinstance(module, nn.Embedding) and bool(edit.parameters)
            if own_table or edit.in_scale is not None:
                if x is self._input:
                    x = x.clone(memory_format=torch.contiguous_format)
                # An added token's id lies outside the base's table.
                self._rows(x, run, module).mul_(0 if edit.in_scale is None else edit.in_scale)
        return (x, *args[1:])

    def after(self, module: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        y = y.contiguous()
        apart = self._edits
        if self._stack_on and isinstance(module, Linear):
            whole = {run: edit.parameters for run, edit in apart if "bias" in edit.parameters}
            if len(whole) > 1:
                x, rows = (t.reshape(self._units, -1, t.shape[-1]) for t in (self._input, y))
                _replace_together(whole, x, rows, self._stack_on)
                apart = [(run, edit) for run, edit in apart if run not in whole]
        for run, edit in apart:
            x = self._rows(self._input, run, module)
            rows = y.view(self._units, -1, y.shape[-1])[run.start : run.stop]
            if edit.parameters:
                replaced = _replace(module, edit.parameters, x)
                if run.stop - run.start == self._units:  # It may be of another width: a larger vocabulary.
                    return replaced.view(*y.shape[:-1], -1)
                rows.copy_(replaced)
                continue
            if edit.down is not None and edit.up is not None:
                hidden = F.embedding(x, edit.down.T) if isinstance(module, nn.Embedding) else x @ edit.down.T
                rows += hidden @ edit.up * getattr(module, "embed_scale", 1)
            if edit.out_scale is not None:
                rows *= edit.out_scale
            if edit.shift is not None:
                rows += edit.shift
        return y

    def _rows(self, x: Tensor, run: Run, module: nn.Module) -> Tensor:
        columns = () if isinstance(module, nn.Embedding) else x.shape[-1:]
        return x.reshape(self._units, -1, *columns)[run.start : run.stop]


def _replace(module: nn.Module, parameters: dict[str, Tensor], x: Tensor) -> Tensor:
    """The module's output with other parameters. The module itself is never written to."""
    if isinstance(module, Linear):
        return F.linear(x, parameters["weight"], parameters.get("bias"))
    twin = object.__new__(type(module))
    twin.__dict__ = module.__dict__ | {"_parameters": module._parameters | parameters}
    return twin.forward(x)


def _replace_together(layers: dict[Run, dict[str, Tensor]], x: Tensor, y: Tensor, backend: Backend) -> None:
    """x is [units, rows, inputs], and y is [units, rows, outputs], changed in place."""
    starts, stops = np.array([(run.start, run.stop) for run in layers]).T[:, :, None]
    padded = starts + np.arange((stops - starts).max())  # [runs, units of the longest]
    used = padded < stops
    weights, biases = (torch.stack([layer[role] for layer in layers.values()]) for role in ("weight", "bias"))
    inputs = x[backend.integers(np.minimum(padded, stops - 1))].flatten(1, 2)
    outputs = torch.baddbmm(biases[:, None], inputs, weights.mT).view(-1, *y.shape[1:])
    y[backend.integers(padded[used])] = outputs[backend.integers(np.flatnonzero(used))]

"""What a step's adapters do to each layer, by the equation in lora/table.py: here, adapter by adapter."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from loramux.engine.kernels.stack import NormWeights
from loramux.engine.lora.table import Column, FlatAdapter, Run


def normalize(norm: NormWeights, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if norm.centered:
        return F.layer_norm(x, weight.shape, weight, bias, norm.epsilon)
    return F.rms_norm(x, weight.shape, weight, norm.epsilon)


class AdapterTerms:
    """A layer is named by its row in the adapter table."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs, self.units = runs, runs[-1].stop if runs else 0
        self.changed = self._scaled_inputs = self._replaced = 0  # as in `AdapterSpec`
        for _, _, adapter in runs:
            if adapter:
                self.changed |= adapter.spec.changed
                self._scaled_inputs |= adapter.spec.scaled_inputs
                self._replaced |= adapter.spec.replaced

    def outputs(self, layer: int, usual: int) -> int:
        """How wide the layer's output must be for every row."""
        if not self._replaced >> layer & 1:
            return usual
        own = {
            int(adapter.spec.table[layer, Column.OUTPUTS]) if adapter else 0 for _, _, adapter in self.runs
        }
        if 0 in own and own != {0, usual}:  # Kernels take a low-rank term's width from the output's.
            raise ValueError("Rows of the base's width cannot share a layer with rows of another.")
        return max(own)

    def scale_inputs(self, layer: int, x: Tensor, outputs: int) -> Tensor:
        if self._scaled_inputs >> layer & 1:
            x = x.clone(memory_format=torch.contiguous_format)
            for adapter, (rows,) in self._each(layer, x):
                if (scale := adapter.table_override(layer, x.shape[-1], outputs).in_scale) is not None:
                    rows.mul_(scale)
        return x

    def add(self, layer: int, x: Tensor, y: Tensor) -> None:
        """x is [..., inputs], unscaled. y is the base's output, [..., outputs], and is changed in place.

        Both are contiguous.
        """
        for adapter, (given, rows) in self._each(layer, x, y):
            override = adapter.table_override(layer, x.shape[-1], y.shape[-1])
            if (weight := override.parameters.get("weight")) is not None:
                rows = rows[:, : len(weight)].copy_(F.linear(given, weight))
            if override.down is not None and override.up is not None:
                rows.addmm_(F.linear(given, override.down), override.up)
            if override.out_scale is not None:
                rows.mul_(override.out_scale)
            if override.shift is not None:
                rows.add_(override.shift)

    def normalize(self, norm: NormWeights, x: Tensor) -> Tensor:
        """x is contiguous."""
        y = normalize(norm, x, norm.weight, norm.bias)
        for adapter, (given, rows) in self._each(norm.row, x, y):
            override = adapter.table_override(norm.row, 0, x.shape[-1])
            if (weight := override.parameters.get("weight")) is not None:
                rows.copy_(normalize(norm, given, weight, None))
            if override.shift is not None:
                rows.add_(override.shift)
        return y

    def rows_per_unit(self, x: Tensor) -> int:
        repeat, left_over = divmod(x.numel() // x.shape[-1], self.units)
        if left_over:
            raise ValueError(f"Rows of shape {list(x.shape)} do not split among {self.units} units.")
        return repeat

    def _each(self, layer: int, *tensors: Tensor) -> Iterator[tuple[FlatAdapter, list[Tensor]]]:
        """Each adapter that changes the layer, with its rows of the tensors."""
        repeat = self.rows_per_unit(tensors[0])
        matrices = [tensor.view(-1, tensor.shape[-1]) for tensor in tensors]
        for start, stop, adapter in self.runs:
            if adapter and adapter.spec.changed >> layer & 1:
                yield adapter, [matrix[start * repeat : stop * repeat] for matrix in matrices]

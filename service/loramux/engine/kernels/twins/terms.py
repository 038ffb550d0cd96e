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
        return max((a and int(a.spec.table[layer, Column.OUTPUTS])) or usual for _, _, a in self.runs)

    def scale_inputs(self, layer: int, x: Tensor) -> Tensor:
        if self._scaled_inputs >> layer & 1:
            x = x.clone(memory_format=torch.contiguous_format)
            for adapter, (rows,) in self._each(layer, x):
                if (scale := adapter.term(layer, Column.IN_SCALE, x.shape[-1])) is not None:
                    rows.mul_(scale)
        return x

    def add(self, layer: int, x: Tensor, y: Tensor) -> None:
        """x is [..., inputs], unscaled. y is the base's output, [..., outputs], and is changed in place.

        Both are contiguous.
        """
        inputs = x.shape[-1]
        for adapter, (given, rows) in self._each(layer, x, y):
            rank, own_outputs = (int(adapter.spec.table[layer, at]) for at in (Column.RANK, Column.OUTPUTS))
            outputs = own_outputs or y.shape[-1]
            rows = rows[:, :outputs]
            if (weight := adapter.term(layer, Column.WEIGHT, outputs, inputs)) is not None:
                rows.copy_(F.linear(given, weight))
            down, up = (
                adapter.term(layer, Column.DOWN, rank, inputs),
                adapter.term(layer, Column.UP, rank, outputs),
            )
            if down is not None and up is not None:
                rows.addmm_(F.linear(given, down), up)
            if (scale := adapter.term(layer, Column.OUT_SCALE, outputs)) is not None:
                rows.mul_(scale)
            if (shift := adapter.term(layer, Column.SHIFT, outputs)) is not None:
                rows.add_(shift)

    def normalize(self, norm: NormWeights, x: Tensor) -> Tensor:
        """x is contiguous."""
        y = normalize(norm, x, norm.weight, norm.bias)
        for adapter, (given, rows) in self._each(norm.row, x, y):
            if (weight := adapter.term(norm.row, Column.WEIGHT, x.shape[-1])) is not None:
                rows.copy_(normalize(norm, given, weight, None))
            if (shift := adapter.term(norm.row, Column.SHIFT, x.shape[-1])) is not None:
                rows.add_(shift)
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

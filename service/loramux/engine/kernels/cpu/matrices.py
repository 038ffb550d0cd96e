"""A linear layer's product, in 8 bits or in float32."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from loramux.engine.kernels.cpu.library import KernelLibrary, Struct, address_of, check
from loramux.engine.kernels.cpu.operations import require_floats
from loramux.engine.quant.int8 import FLOAT_COLUMNS, Int8Matrix
from loramux.engine.quant.matrix import FloatMatrix

_BELL_SPAN = 6.0  # the range of some hundreds of normal draws, in standard deviations


class CpuFloat(FloatMatrix):
    """On float_linear.h."""

    def __init__(self, weight: Tensor, bias: Tensor | None, library: KernelLibrary) -> None:
        super().__init__(weight, bias)
        self._linear = library.float_linear

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
        require_floats(x, inputs)
        x, y = x.contiguous(), x.new_empty((*x.shape[:-1], outputs))
        addresses = map(address_of, (self.weight, self.bias, x, y))
        self._linear(*addresses, x.numel() // inputs, inputs, outputs, outputs)
        return y


class CpuInt8(Int8Matrix):
    """On linear.h, which describes the layout."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        columns: Tensor,
        library: KernelLibrary,
        sample: Tensor | None = None,
    ) -> None:
        assert len(columns) <= FLOAT_COLUMNS
        self._library = library
        self._input_span = (
            _BELL_SPAN if sample is None else _span_of(sample.float().index_fill(1, columns, 0))
        )
        self.largest_byte = 255
        super().__init__(weight, bias, columns)
        self._linear = library.linear
        width = library.panel_columns
        spare = -self.outputs % width
        panels = (self.outputs + spare) // width
        codes = F.pad(self.codes, (0, -self.inputs % library.run_inputs, 0, spare))
        self.codes = codes.view(panels, width, -1, 4).transpose(1, 2).contiguous()
        float_weights = F.pad(self.float_weights, (0, 0, 0, spare)).view(panels, width, len(columns))
        self.float_weights = float_weights.transpose(1, 2).contiguous()
        self.struct = Struct(
            self.inputs,
            self.outputs,
            len(columns),
            self.largest_byte,
            self.codes,
            F.pad(self.scales, (0, spare)),
            codes.sum(1, dtype=torch.int32),
            torch.zeros(len(codes)) if bias is None else F.pad(bias, (0, spare)),
            self.keep,
            columns,
            self.float_weights,
        )

    def __call__(self, x: Tensor) -> Tensor:
        require_floats(x, self.inputs)
        x, y = x.contiguous(), x.new_empty((*x.shape[:-1], self.outputs))
        check(self._linear(self.struct.address, x.data_ptr(), y.data_ptr(), x.numel() // self.inputs))
        return y

    def _choose_scales(self, weight: Tensor) -> Tensor:
        """Where the kernel adds a run of products in 16 bits, inputs and codes have to share that range."""
        finest = super()._choose_scales(weight)
        run, limit = self._library.run_inputs, self._library.run_limit
        if run * 255 * self.largest_code <= limit:
            return finest
        # [outputs, runs, steps, lanes, pair]. A lane's reach is the sum of its positive or its negative weights.
        lanes = F.pad(weight, (0, -self.inputs % run)).view(self.outputs, -1, run // 4, 2, 2)
        reach = (lanes.abs().sum((2, 4)) + lanes.sum((2, 4)).abs()).amax((1, 2)) / 2
        # Each side's relative error is its span over its steps. The total is least where the two are equal.
        weight_span = _typical_ratio(reach, weight)
        self.largest_byte = min(max(round(math.sqrt(limit * self._input_span / weight_span)), 128), 255)
        rounding = run // 4  # up to a half, for each of a lane's weights
        return torch.maximum(finest, reach / (limit // self.largest_byte - rounding))

    def _plain_codes(self) -> Tensor:
        return self.codes.transpose(1, 2).flatten(2).flatten(0, 1)[: self.outputs, : self.inputs]

    def _plain_float_weights(self) -> Tensor:
        return self.float_weights.transpose(1, 2).flatten(0, 1)[: self.outputs]


def _span_of(x: Tensor) -> float:
    """The range of a typical row of inputs, which always includes zero, over its root mean square."""
    return _typical_ratio(x.amax(1).clamp(min=0) - x.amin(1).clamp(max=0), x)


def _typical_ratio(sizes: Tensor, rows: Tensor) -> float:
    """The median of each row's size over its root mean square. Rows of zeros say nothing."""
    ratios = sizes * rows.shape[1] ** 0.5 / torch.linalg.vector_norm(rows, dim=1)
    ratios = ratios[ratios.isfinite() & (ratios > 0)]
    return ratios.median().item() if len(ratios) else _BELL_SPAN

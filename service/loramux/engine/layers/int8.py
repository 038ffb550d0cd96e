"""8-bit weights, scaled per output, times 8-bit inputs, scaled per row so that no row depends on another.

A few input columns of a transformer are far larger than the rest, and would take a row's whole range. They
stay in floating point. They are chosen once, at load, for the same reason that scales are per row.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from loramux.engine.kernels import Kernels, Struct
from loramux.engine.layers.backend import Backend

FLOAT_COLUMNS = 16  # as many as kernels/linear.h has room for
_BELL_SPAN = 6.0  # the range of some hundreds of normal draws, in standard deviations


def quantize_int8(weight: Tensor, bias: Tensor | None, sample: Tensor, backend: Backend) -> "Int8Matrix":
    """`weight` is [outputs, inputs]; `sample` is [rows, inputs] of what the layer gets from ordinary text."""
    count = min(FLOAT_COLUMNS, weight.shape[1] // 8)
    columns = sample.float().abs().amax(0).topk(count).indices.sort().values
    if backend.kernels:
        return KernelInt8(weight, bias, columns, backend.kernels, sample)
    if backend.device.type == "cpu" and _onednn_works():
        return OneDnnInt8(weight, bias, columns)
    return IntMatmulInt8(weight, bias, columns)


class Int8Matrix:
    """What the three implementations share: everything but the layout of the codes and their product."""

    largest_code = 127

    def __init__(self, weight: Tensor, bias: Tensor | None, columns: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        self.bias = bias
        self.columns = columns
        self.keep = weight.new_ones(self.inputs).index_fill_(0, columns, 0)
        self.float_weights = weight[:, columns].contiguous()  # [outputs, columns]
        rest = weight.float().contiguous() * self.keep
        self.scales = self._choose_scales(rest).clamp_(min=1e-30)
        self.codes = rest.div_(self.scales[:, None]).round_().to(torch.int8)  # [outputs, inputs]

    @property
    def nbytes(self) -> int:
        return self.outputs * self.inputs + self.scales.nbytes + self.float_weights.nbytes + self.keep.nbytes

    def dense(self) -> Tensor:
        weight = self._plain_codes() * self.scales[:, None]
        return weight.index_copy_(1, self.columns, self._plain_float_weights().float())

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.inputs)
        rest = (rows * self.keep).float()
        row_scales = (rest.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)
        product = self._multiply(rest.div_(row_scales).round_()).mul_(row_scales)
        y = F.linear(rows.index_select(1, self.columns), self.float_weights, self.bias).add_(product)
        return y.view(*x.shape[:-1], self.outputs)

    def _choose_scales(self, weight: Tensor) -> Tensor:
        return weight.abs().amax(1) / self.largest_code

    def _multiply(self, steps: Tensor) -> Tensor:
        """Whole numbers in [-127, 127] of [rows, inputs], times the scaled codes, as float32."""
        raise NotImplementedError

    def _plain_codes(self) -> Tensor:
        return self.codes[: self.outputs, : self.inputs]

    def _plain_float_weights(self) -> Tensor:
        return self.float_weights


class IntMatmulInt8(Int8Matrix):
    """On `torch._int_mm`, which on CUDA wants sizes in multiples of 8 and more than 16 rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, columns: Tensor) -> None:
        super().__init__(weight, bias, columns)
        self.codes = F.pad(self.codes, (0, -self.inputs % 8, 0, -self.outputs % 8))

    def _multiply(self, steps: Tensor) -> Tensor:
        rows = len(steps)
        padded = F.pad(steps.to(torch.int8), (0, -self.inputs % 8, 0, -rows % 32))
        return torch._int_mm(padded, self.codes.T)[:rows, : self.outputs] * self.scales


class OneDnnInt8(Int8Matrix):
    """On oneDNN, with 7-bit weights, because 8 bits can saturate on processors without VNNI."""

    largest_code = 63

    def __init__(self, weight: Tensor, bias: Tensor | None, columns: Tensor) -> None:
        super().__init__(weight, bias, columns)
        self.codes = torch.ops.onednn.qlinear_prepack(self.codes, None)
        self._zero_points = torch.zeros(self.outputs, dtype=torch.long)

    def _multiply(self, steps: Tensor) -> Tensor:
        unsigned = steps.add_(128).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self.codes, self.scales, self._zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )  # fmt: skip

    def _plain_codes(self) -> Tensor:
        return self.codes.to_dense().T


class KernelInt8(Int8Matrix):
    """On kernels/linear.h, which describes the layout."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        columns: Tensor,
        kernels: Kernels,
        sample: Tensor | None = None,
    ) -> None:
        assert len(columns) <= FLOAT_COLUMNS
        self._kernels = kernels
        self._input_span = (
            _BELL_SPAN if sample is None else _span_of(sample.float().index_fill(1, columns, 0))
        )
        self.largest_byte = 255
        super().__init__(weight, bias, columns)
        self._linear = kernels.linear
        width = kernels.panel_columns
        spare = -self.outputs % width
        panels = (self.outputs + spare) // width
        codes = F.pad(self.codes, (0, -self.inputs % kernels.run_inputs, 0, spare))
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
        *leading, inputs = x.shape
        if inputs != self.inputs or x.dtype is not torch.float32:
            raise ValueError(f"Expected {self.inputs} float32 columns, not {inputs} of {x.dtype}.")
        x = x.contiguous()
        y = x.new_empty((*leading, self.outputs))
        if self._linear(self.struct.address, x.data_ptr(), y.data_ptr(), x.numel() // inputs):
            raise MemoryError
        return y

    def _choose_scales(self, weight: Tensor) -> Tensor:
        """Where the kernel adds a run of products in 16 bits, inputs and codes have to share that range."""
        finest = super()._choose_scales(weight)
        run, limit = self._kernels.run_inputs, self._kernels.run_limit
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


@functools.cache
def _onednn_works() -> bool:
    """Not every build of torch has these operators."""
    weight = torch.eye(16)
    try:
        return torch.allclose(OneDnnInt8(weight, None, torch.arange(2))(weight), weight, atol=0.01)
    except (AttributeError, RuntimeError):
        return False

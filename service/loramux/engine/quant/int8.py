"""8-bit weights, scaled per output, times 8-bit inputs, scaled per row so that no row depends on another.

A few input columns of a transformer are far larger than the rest, and would take a row's whole range. They
stay in floating point. They are chosen once, at load, so that they do not depend on the batch.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

FLOAT_COLUMNS = 16  # as many as kernels/cpu/linear.h has room for


def float_columns(sample: Tensor) -> Tensor:
    """`sample` is [rows, inputs] of what the layer gets from ordinary text."""
    count = min(FLOAT_COLUMNS, sample.shape[1] // 8)
    return sample.float().abs().amax(0).topk(count).indices.sort().values


def torch_int8(weight: Tensor, bias: Tensor | None, columns: Tensor) -> "Int8Matrix":
    """`weight` is [outputs, inputs]."""
    return (OneDnnInt8 if weight.is_cpu and _onednn_works() else IntMatmulInt8)(weight, bias, columns)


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
        return weight.index_copy_(1, self.columns, self._plain_float_weights().float()).cpu()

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
    """For a CPU that does not run the C kernels. Weights have 7 bits, because 8 can saturate without VNNI.

    `torch._int_mm` cannot replace it. Through oneDNN that saturates without VNNI, and its plain loop is about
    100 times slower.
    """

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


@functools.cache
def _onednn_works() -> bool:
    """Not every build of torch has these operators."""
    weight = torch.eye(16)
    try:
        return torch.allclose(OneDnnInt8(weight, None, torch.arange(2))(weight), weight, atol=0.01)
    except (AttributeError, RuntimeError):
        return False

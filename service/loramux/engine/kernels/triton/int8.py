"""Weight-only int8: 8-bit weights, scaled per output, times inputs as they are.

With few rows a product is bound by reading the weights, so half the bytes take about half the time. With many rows it
is bound by arithmetic, so the weights are widened once and cuBLAS multiplies.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from loramux.engine.kernels.triton.launch import cdiv

FEW_ROWS = 256


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, codes, scales, bias, y, rows, inputs, outputs,
    ROW_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr, INPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """y = (x codesᵀ) * scales + bias. x is [rows, inputs], and codes is [outputs, inputs]."""
    own = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None]
    columns = (tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK))[None, :]
    at = tl.arange(0, INPUT_BLOCK)
    x += own * inputs + at[None, :]
    codes += columns.to(tl.int64) * inputs + at[:, None]
    total = tl.full((ROW_BLOCK, OUTPUT_BLOCK), 0, tl.float32)
    for first in range(0, inputs, INPUT_BLOCK):
        given = tl.load(x + first, (own < rows) & (at[None, :] < inputs - first), 0)
        weights = tl.load(codes + first, (columns < outputs) & (at[:, None] < inputs - first), 0)
        total = tl.dot(given, weights.to(given.dtype), total, input_precision="ieee")
    total = total * tl.load(scales + columns, columns < outputs, 0) + tl.load(
        bias + columns, columns < outputs, 0
    )
    tl.store(y + own * outputs + columns, total.to(y.dtype.element_ty), (own < rows) & (columns < outputs))


@triton.jit
def _widen(codes, scales, weight, inputs, BLOCK: tl.constexpr):
    output = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(codes + output * inputs + at, at < inputs, 0).to(tl.float32) * tl.load(scales + output)
    tl.store(weight + output * inputs + at, values.to(weight.dtype.element_ty), at < inputs)


class WeightOnlyInt8:
    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor) -> None:
        """codes is [outputs, inputs]. scales is [outputs] of float32, and bias [outputs] of the compute type."""
        self._codes, self._scales, self._bias = codes, scales, bias

    @classmethod
    def quantize(cls, weight: Tensor, bias: Tensor | None) -> "WeightOnlyInt8":
        codes = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
        scales = (weight.abs().amax(1).float() / 127).clamp_(min=1e-30)
        for first in range(0, len(weight), 4096):  # A vocabulary in float32 would take gigabytes.
            rows = slice(first, first + 4096)
            codes[rows] = (weight[rows] / scales[rows, None]).round_()
        return cls(codes, scales, weight.new_zeros(len(weight)) if bias is None else bias)

    @classmethod
    def stack(cls, parts: Sequence["WeightOnlyInt8"]) -> "WeightOnlyInt8":
        """One matrix with the parts' outputs side by side. The parts become views of it."""
        stacked = cls(*map(torch.cat, zip(*((p._codes, p._scales, p._bias) for p in parts), strict=True)))
        for part, codes in zip(parts, stacked._codes.split([len(p._codes) for p in parts]), strict=True):
            part._codes = codes
        return stacked

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scales.nbytes

    def dense(self) -> Tensor:
        return self._codes.cpu() * self._scales.cpu()[:, None]

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self._codes.shape
        rows = x.numel() // inputs
        if x.shape[-1] != inputs:
            raise ValueError(f"Expected {inputs} columns, not {x.shape[-1]}.")
        if rows > FEW_ROWS:
            weight = x.new_empty((outputs, inputs))
            _widen[outputs, cdiv(inputs, 2048)](self._codes, self._scales, weight, inputs, 2048)
            return F.linear(x, weight, self._bias)
        # Narrow blocks of outputs give every multiprocessor a share of the weights, and long runs of inputs keep
        # enough bytes in flight.
        blocks, stages = ((16, 32, 256), 4) if rows <= 16 else ((64, 64, 128), 3)
        if x.dtype is torch.float32:
            blocks, stages = (16, 32, 64), 2
        y = x.new_empty((*x.shape[:-1], outputs))
        _multiply[cdiv(rows, blocks[0]), cdiv(outputs, blocks[1])](
            x.contiguous(),
            self._codes,
            self._scales,
            self._bias,
            y,
            rows,
            inputs,
            outputs,
            *blocks,
            num_stages=stages,
        )
        return y

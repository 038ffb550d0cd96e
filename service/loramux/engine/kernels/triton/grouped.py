"""The product with a pre-quantized checkpoint's weights, whose layout quant/grouped.py describes.

With few rows, each block of codes is widened in registers. With many, the weights are widened once for cuBLAS.
"""

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from loramux.engine.kernels.triton.int8 import FEW_ROWS
from loramux.engine.kernels.triton.launch import cdiv
from loramux.engine.quant.grouped import GroupedMatrix, GroupedWeight


@triton.jit
def load_codes(rows, wanted, first, row_bytes, CODE: tl.constexpr, BLOCK: tl.constexpr):
    """`rows` is [n, 1] of where outputs' codes start. Returns BLOCK inputs from `first`, as [n, BLOCK] of float32."""
    if CODE == 0:
        at = first // 2 + tl.arange(0, BLOCK // 2)[None, :]
        pairs = tl.load(rows + at, wanted & (at < row_bytes), 0)
        values = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32)
    else:
        at = first + tl.arange(0, BLOCK)[None, :]
        codes = tl.load(rows + at, wanted & (at < row_bytes), 0)
        if CODE == 1:
            values = codes.to(tl.float32)
        else:  # Triton has no e4m3 before sm_89. In a float16's places, its bits give 1/256 of its value.
            bits = codes.to(tl.uint16)
            bits = (bits & 127) << 7 | (bits & 128) << 8
            values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit
def dequantize(values, zeros, scales, at, wanted):
    scale = tl.load(scales + at, wanted, 0)
    return ((values - tl.load(zeros + at, wanted, 0).to(tl.float32)) * scale.to(tl.float32)).to(scale.dtype)


@triton.jit(do_not_specialize=["rows", "groups", "group_size"])
def _multiply_groups(
    x, codes, zeros, scales, bias, y, rows, inputs, outputs, row_bytes, groups, group_size,
    CODE: tl.constexpr, ROW_BLOCK: tl.constexpr, OUTPUT_BLOCK: tl.constexpr, INPUT_BLOCK: tl.constexpr,
):  # fmt: skip
    """y = x weightᵀ + bias. A block of inputs must lie within one group."""
    own = (tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None]
    columns = tl.program_id(1) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    wanted, at = columns[:, None] < outputs, tl.arange(0, INPUT_BLOCK)[None, :]
    codes += columns[:, None].to(tl.int64) * row_bytes
    total = tl.full((ROW_BLOCK, OUTPUT_BLOCK), 0, tl.float32)
    for block in range(tl.cdiv(inputs, INPUT_BLOCK)):
        first = block * INPUT_BLOCK
        given = tl.load(x + own * inputs + first + at, (own < rows) & (first + at < inputs), 0)
        values = load_codes(codes, wanted, first, row_bytes, CODE, INPUT_BLOCK)
        weights = dequantize(values, zeros, scales, columns[:, None] * groups + first // group_size, wanted)
        total = tl.dot(given, tl.trans(weights.to(tl.float32).to(given.dtype)), total, input_precision="ieee")
    total += tl.load(bias + columns, columns < outputs, 0)[None, :]
    kept = (own < rows) & (columns[None, :] < outputs)
    tl.store(y + own * outputs + columns[None, :], total.to(y.dtype.element_ty), kept)


@triton.jit(do_not_specialize=["groups", "group_size"])
def _widen_groups(
    codes, zeros, scales, weight, inputs, row_bytes, groups, group_size, CODE: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    output = tl.full((1, 1), 0, tl.int64) + tl.program_id(0)
    first = tl.program_id(1) * BLOCK
    at = first + tl.arange(0, BLOCK)[None, :]
    values = load_codes(codes + output * row_bytes, output >= 0, first, row_bytes, CODE, BLOCK)
    values = dequantize(values, zeros, scales, output * groups + at // group_size, at < inputs)
    tl.store(weight + output * inputs + at, values.to(tl.float32).to(weight.dtype.element_ty), at < inputs)


class TritonGrouped(GroupedMatrix):
    bias: Tensor

    def __init__(self, weight: GroupedWeight, bias: Tensor | None) -> None:
        # In float32, since the compute type is not known until a call.
        zeros = torch.zeros(len(weight.codes), device=weight.codes.device)
        super().__init__(weight, zeros if bias is None else zeros + bias)

    @classmethod
    def stack(cls, parts: Sequence["TritonGrouped"]) -> "TritonGrouped | None":
        """One matrix with the parts' outputs side by side, if they are alike. The parts become views of it."""
        weights = [part.grouped for part in parts]
        forms = {
            (one.code, one.group_size, one.scales.dtype, one.order is not None and tuple(one.order.tolist()))
            for one in weights
        }
        if len(forms) > 1:
            return None
        joined = {
            name: torch.cat([getattr(one, name) for one in weights]) for name in ("codes", "zeros", "scales")
        }
        start = 0
        for part in parts:
            own = slice(start, start := start + len(part.bias))
            part.grouped = _with(part.grouped, {name: tensor[own] for name, tensor in joined.items()})
        return cls(_with(weights[0], joined), torch.cat([part.bias for part in parts]))

    def __call__(self, x: Tensor) -> Tensor:
        weight, x = self.grouped, self._ordered(x).contiguous()
        (outputs, row_bytes), inputs, groups = weight.codes.shape, weight.inputs, weight.scales.shape[1]
        rows, tensors = x.numel() // inputs, (weight.codes, weight.zeros, weight.scales)
        layout = (row_bytes, groups, weight.group_size, int(weight.code))
        sizes = (32,) if x.dtype is torch.float32 else (128, 32)
        input_block = next((size for size in sizes if groups == 1 or weight.group_size % size == 0), None)
        if rows > FEW_ROWS or not input_block:
            wide = x.new_empty((outputs, inputs))
            _widen_groups[outputs, cdiv(inputs, 1024)](*tensors, wide, inputs, *layout, 1024)
            return F.linear(x, wide, self.bias.to(x.dtype))
        blocks = (16, 32) if rows <= 16 or x.dtype is torch.float32 else (64, 64)
        y = x.new_empty((*x.shape[:-1], outputs))
        _multiply_groups[cdiv(rows, blocks[0]), cdiv(outputs, blocks[1])](
            x, *tensors, self.bias, y, rows, inputs, outputs, *layout, *blocks, input_block
        )
        return y


def _with(weight: GroupedWeight, tensors: dict[str, Tensor]) -> GroupedWeight:
    return dataclasses.replace(weight, **tensors)  # type: ignore[arg-type]

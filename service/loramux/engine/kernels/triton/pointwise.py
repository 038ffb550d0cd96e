"""Operations on single rows: norms with their residuals, and gated activations."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from loramux.engine.kernels.stack import Activation, NormWeights
from loramux.engine.kernels.triton.launch import cdiv, power_of_two
from loramux.engine.kernels.triton.table import COLUMNS, SHIFT, WEIGHT, term

SILU, GELU = tl.constexpr(int(Activation.SILU)), tl.constexpr(int(Activation.GELU))


@triton.jit(do_not_specialize=["layer", "adds", "biased", "centered"])
def _normalize(
    x, added, out, weight, bias, addresses, layer, x_stride, out_stride, size, epsilon, adds, biased, centered,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One row of one unit. With `adds`, x += added first. The strides are between units."""
    unit = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside, at = columns < size, tl.program_id(1) * size + columns
    address = tl.load(addresses + unit)
    entry = address.to(tl.pointer_type(tl.int32)) + layer * COLUMNS
    own_weight, shift = tl.load(entry + WEIGHT, address != 0, 0), tl.load(entry + SHIFT, address != 0, 0)

    total = tl.load(x + unit * x_stride + at, inside, 0).to(tl.float32)
    total += tl.load(added + unit * x_stride + at, inside & (adds != 0), 0).to(tl.float32)
    rounded = total.to(x.dtype.element_ty)
    row = rounded.to(tl.float32)
    if centered != 0:
        row = tl.where(inside, row - tl.sum(row, 0) / size, 0)
    row *= 1 / tl.sqrt(tl.sum(row * row, 0) / size + epsilon)
    scales = tl.load(weight + columns, inside & (own_weight == 0), 0)
    scales += tl.load(term(address, own_weight, x.dtype.element_ty) + columns, inside & (own_weight != 0), 0)
    row *= scales.to(tl.float32)
    row += tl.load(bias + columns, inside & (biased != 0) & (own_weight == 0), 0).to(tl.float32)
    row += tl.load(term(address, shift, tl.float32) + columns, inside & (shift != 0), 0)
    tl.debug_barrier()  # Every thread has read x before any writes it.
    tl.store(x + unit * x_stride + at, rounded, inside & (adds != 0))
    tl.store(out + unit * out_stride + at, row.to(out.dtype.element_ty), inside)


def normalize(norm: NormWeights, addresses: Tensor, x: Tensor, added: Tensor | None, out: Tensor) -> Tensor:
    """x += added, then out = norm(x). All are [units, rows, size], and `addresses` has each unit's adapter.

    `added` has x's strides. `out` may be x if nothing is added.
    """
    units, rows, size = x.shape
    block = max(power_of_two(size), 128)
    _normalize[units, rows](
        x, x if added is None else added, out, norm.weight, norm.weight if norm.bias is None else norm.bias,
        addresses, norm.row, x.stride(0), out.stride(0), size, norm.epsilon, int(added is not None),
        int(norm.bias is not None), int(norm.centered), block, num_warps=4 if block <= 2048 else 8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["kind"])
def _gate(x, out, width, kind, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * width + columns, columns < width, 0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * width + columns, columns < width, 0).to(tl.float32)
    if kind == GELU:
        share = 0.5 + 0.5 * tl.erf(gate * 0.70710678)
    else:  # GELU's tanh form is a sigmoid too.
        share = 1 / (
            1 + tl.exp(-tl.where(kind == SILU, gate, gate * (1.5957691 + 0.071354816 * gate * gate)))
        )
    tl.store(out + row * width + columns, (gate * share * up).to(out.dtype.element_ty), columns < width)


def activate(x: Tensor, kind: Activation, gated: bool) -> Tensor:
    """x is [rows, width]. If `gated`, its first half is activated, and multiplies its second."""
    if not gated:
        approximate = "tanh" if kind is Activation.GELU_TANH else "none"
        return F.silu(x) if kind is Activation.SILU else F.gelu(x, approximate=approximate)
    out = x.new_empty((len(x), x.shape[1] // 2))
    _gate[len(x), cdiv(out.shape[1], 1024)](x, out, out.shape[1], int(kind), 1024)
    return out

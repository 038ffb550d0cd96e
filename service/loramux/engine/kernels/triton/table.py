"""lora/table.py's layout, for kernels."""

import triton
import triton.language as tl

from loramux.engine.lora import table

RANK, DOWN, UP, IN_SCALE, OUT_SCALE, SHIFT, OUTPUTS, WEIGHT = (tl.constexpr(int(one)) for one in table.Column)
COLUMNS, ALIGNMENT = tl.constexpr(len(table.Column)), tl.constexpr(table.ALIGNMENT)


@triton.jit
def term(address, offset, dtype: tl.constexpr):
    """A pointer into an adapter's buffer. Knowing that it is aligned lets the compiler load 16 bytes at a time."""
    return tl.multiple_of((address + offset.to(tl.int64) * ALIGNMENT).to(tl.pointer_type(dtype)), 16)

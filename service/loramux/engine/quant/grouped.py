"""The weights of a pre-quantized checkpoint, in one layout for every format, and their product in torch.

weight = (code - zero) * scale, rounded to the scale's type as the formats' libraries do. A run of `group_size` inputs
shares a zero and a scale. Inputs are not rounded.
"""

import dataclasses
import enum
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from loramux.engine.quant.matrix import multiply_in_blocks
from loramux.errors import StartupError


class Code(enum.IntEnum):
    """kernels/triton/grouped.py has these numbers."""

    INT4 = 0  # unsigned, two to a byte, with the even column in the low half
    INT8 = 1  # unsigned
    FP8 = 2  # the bits of a float8_e4m3fn


INTEGER_CODES = {4: Code.INT4, 8: Code.INT8}  # by bits


@dataclass(frozen=True, eq=False)
class GroupedWeight:
    code: Code
    inputs: int
    group_size: int  # The last group may be shorter.
    codes: Tensor  # [outputs, bytes] of uint8
    zeros: Tensor  # [outputs, groups] of uint8
    scales: Tensor  # [outputs, groups], in the checkpoint's type
    order: Tensor | None  # With act-order, the input that each column multiplies.

    @classmethod
    def pack(
        cls, code: Code, codes: Tensor, zeros: Tensor, scales: Tensor, group_size: int, groups: Tensor | None
    ) -> "GroupedWeight":
        """`codes` is [outputs, inputs] of uint8. `groups` has each input's group, where they may be out of order."""
        outputs, inputs = codes.shape
        group_size = min(group_size, inputs)
        if not zeros.shape == scales.shape == (outputs, -(-inputs // group_size)):
            raise StartupError(f"its scales and zero points do not fit groups of {group_size}")
        if scales.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise StartupError(f"its scales are {scales.dtype}")
        order, in_order = None, torch.arange(inputs) // group_size
        if groups is not None and not torch.equal(groups.long(), in_order):
            ordered, order = groups.long().sort(stable=True)
            if not torch.equal(ordered, in_order):
                raise StartupError(f"its g_idx does not make groups of {group_size}")
            codes, order = codes[:, order], order.int()
        if code is Code.INT4:
            codes = F.pad(codes, (0, inputs % 2))
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return cls(code, inputs, group_size, codes, zeros, scales, order)

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in (self.codes, self.zeros, self.scales, self.order) if one is not None)

    def to(self, device: torch.device) -> "GroupedWeight":
        """A copy, because the checkpoint is a mapped file that someone may overwrite."""
        moved = {
            name: value.to(device, copy=True).contiguous()
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]

    def rows(self, outputs: Tensor) -> "GroupedWeight":
        return dataclasses.replace(
            self, codes=self.codes[outputs], zeros=self.zeros[outputs], scales=self.scales[outputs]
        )

    def columns(self, start: int, count: int) -> "GroupedWeight":
        """Those columns as they are kept, with no `order`. Groups are made smaller where that would cut one."""
        size = math.gcd(self.group_size, count)
        groups = torch.arange(start, start + count, size) // self.group_size
        codes = self.codes
        if self.code is Code.INT4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        own = codes[:, start : start + count]
        return self.pack(self.code, own, self.zeros[:, groups], self.scales[:, groups], size, None)

    def widen(self, outputs: slice) -> Tensor:
        """Those outputs' weights, with their columns as they are kept."""
        codes, scales = self.codes[outputs], self.scales[outputs, :, None]
        if self.code is Code.INT4:
            pairs = codes.short()
            codes = (pairs | pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
        if spare := scales.shape[1] * self.group_size - codes.shape[1]:
            codes = F.pad(codes, (0, spare))
        values = (codes.view(torch.float8_e4m3fn) if self.code is Code.FP8 else codes).to(scales.dtype)
        values = values.view(len(codes), -1, self.group_size)
        values.sub_(self.zeros[outputs, :, None].to(scales.dtype)).mul_(scales)
        return values.flatten(1)[:, : self.inputs]

    def dense(self) -> Tensor:
        """[outputs, inputs], in the scales' type."""
        weight = self.widen(slice(None))
        return weight if self.order is None else weight[:, self.order.argsort()]


class GroupedMatrix:
    def __init__(self, weight: GroupedWeight, bias: Tensor | None) -> None:
        self.grouped, self.bias = weight, bias

    @property
    def nbytes(self) -> int:
        return self.grouped.nbytes

    def dense(self) -> Tensor:
        return self.grouped.dense().cpu().float()

    def __call__(self, x: Tensor) -> Tensor:
        return multiply_in_blocks(self._ordered(x), len(self.grouped.codes), self.grouped.widen, self.bias)

    def _ordered(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.grouped.inputs:
            raise ValueError(f"Expected {self.grouped.inputs} columns, not {x.shape[-1]}.")
        return x if self.grouped.order is None else x.index_select(-1, self.grouped.order)

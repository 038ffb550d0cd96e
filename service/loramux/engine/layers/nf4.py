"""bitsandbytes NF4 with double quantization."""

from typing import Any

import bitsandbytes as bnb
from torch import Tensor


class Nf4Matrix:
    def __init__(self, codes: Tensor, state: Any, bias: Tensor | None) -> None:
        self._codes, self._state, self._bias = codes, state, bias

    @classmethod
    def quantize(cls, weight: Tensor, bias: Tensor | None) -> "Nf4Matrix":
        codes, state = bnb.functional.quantize_4bit(
            weight.contiguous(), blocksize=64, quant_type="nf4", compress_statistics=True
        )
        return cls(codes, state, bias)

    @property
    def nbytes(self) -> int:
        nested = self._state.state2.absmax.nbytes if self._state.nested else 0
        return self._codes.nbytes + self._state.absmax.nbytes + nested

    def dense(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self._codes, self._state).float()

    def __call__(self, x: Tensor) -> Tensor:
        return bnb.matmul_4bit(x, self._codes, self._state, bias=self._bias)

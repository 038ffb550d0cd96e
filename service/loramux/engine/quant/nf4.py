"""bitsandbytes NF4 with double quantization."""

import importlib
import logging
import sys
from typing import Any

import torch
from torch import Tensor


def _import_bitsandbytes() -> Any:
    """On some processors, importing it asks the Hub for a kernel to run. That kernel is not used here."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    fetcher = modules.get("kernels")
    modules["kernels"] = None  # Importing it now fails, which bitsandbytes allows for.
    try:
        return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if fetcher:
            modules["kernels"] = fetcher


bnb = _import_bitsandbytes()


class Nf4Matrix:
    def __init__(self, codes: Tensor, state: Any, bias: Tensor | None) -> None:
        self._codes, self._state, self._bias = codes, state, bias

    @classmethod
    def quantize(cls, weight: Tensor, bias: Tensor | None) -> "Nf4Matrix":
        codes, state = bnb.functional.quantize_4bit(
            weight.contiguous(), blocksize=64, quant_type="nf4", compress_statistics=True
        )
        return cls(codes, state, bias)

    @classmethod
    def stored(cls, weight: Any, bias: Tensor | None, device: torch.device) -> "Nf4Matrix":
        """From a checkpoint that bitsandbytes quantized, with its codes as they are."""
        weight.quant_state.to(device)
        return cls(weight.data.to(device, copy=True), weight.quant_state, bias)

    @property
    def nbytes(self) -> int:
        nested = self._state.state2.absmax.nbytes if self._state.nested else 0
        return self._codes.nbytes + self._state.absmax.nbytes + nested

    def dense(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self._codes, self._state).cpu().float()

    def __call__(self, x: Tensor) -> Tensor:
        return bnb.matmul_4bit(x, self._codes, self._state, bias=self._bias)

"""bitsandbytes NF4 with double quantization."""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loramux.errors import StartupError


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

Shard = Callable[[Tensor], Tensor]  # takes a worker's part of [outputs, inputs]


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
    def stored(
        cls, weight: Any, bias: Tensor | None, device: torch.device, shard: Shard | None = None
    ) -> "Nf4Matrix":
        """From a checkpoint that bitsandbytes quantized, with its codes as they are."""
        codes, state = _sharded(weight, shard) if shard else (weight.data, weight.quant_state)
        state.to(device)
        return cls(codes.to(device, copy=True), state, bias)

    @property
    def nbytes(self) -> int:
        nested = self._state.state2.absmax.nbytes if self._state.nested else 0
        return self._codes.nbytes + self._state.absmax.nbytes + nested

    def dense(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self._codes, self._state).cpu().float()

    def __call__(self, x: Tensor) -> Tensor:
        return bnb.matmul_4bit(x, self._codes, self._state, bias=self._bias)


def _sharded(weight: Any, shard: Shard) -> tuple[Tensor, Any]:
    """Its scales stay in float32, since quantizing them again would change them."""
    state, scales = weight.quant_state, weight.quant_state.absmax
    shape = shard(torch.empty(state.shape, device="meta")).shape
    if shape[1] % state.blocksize:
        raise StartupError(
            f"The checkpoint is quantized in blocks of {state.blocksize}, and a worker would get {shape[1]} of a "
            "layer's inputs. Choose another `tensor_parallel`, or serve the unquantized checkpoint as nf4."
        )
    if state.nested:
        scales = bnb.functional.dequantize_blockwise(scales, state.state2) + state.offset
    codes, scales = (shard(one.view(state.shape[0], -1)) for one in (weight.data.view(torch.uint8), scales))
    scales = scales.float().flatten().contiguous()  # bitsandbytes ignores strides.
    own = bnb.functional.QuantState(scales, shape, state.code, state.blocksize, state.quant_type, state.dtype)
    return codes.reshape(-1, 1), own

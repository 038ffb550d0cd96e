"""AWQ's GEMM layout, as AutoAWQ and GPTQModel write it.

`qweight` is [inputs, outputs / 8] and `qzeros` is [groups, outputs / 8], both of int32. `scales` is [groups, outputs].
"""

from typing import Any

from torch import Tensor

from loramux.engine.quant.formats import require
from loramux.engine.quant.formats.gptq import unpack
from loramux.engine.quant.grouped import Code, GroupedWeight


class Reader:
    marker = "scales"
    names = ("qweight", "qzeros", "scales")

    def __init__(self, settings: dict[str, Any]) -> None:
        for own in (settings, *filter(None, (settings.get("dynamic") or {}).values())):
            require("bits", own.get("bits"), 4)
            require("pack_dtype", own.get("pack_dtype"), "int32")
            for name in ("version", "format", "checkpoint_format"):
                require(name, own.get(name), "gemm")
            for name in ("rotation", "adapter"):
                require(name, own.get(name))
        if settings.get("backend") == "llm-awq":  # Any other names a kernel, and not a layout.
            require("backend", "llm-awq")

    def shape(self, tensors: dict[str, Tensor]) -> tuple[int, int]:
        inputs, words = tensors["qweight"].shape
        return words * 8, inputs

    def read(self, layer: str, tensors: dict[str, Tensor]) -> GroupedWeight:
        codes, zeros, scales = (
            _by_output(tensors["qweight"]),
            _by_output(tensors["qzeros"]),
            tensors["scales"],
        )
        return GroupedWeight.pack(Code.INT4, codes, zeros, scales.T, codes.shape[1] // len(scales), None)


def _by_output(words: Tensor) -> Tensor:
    """A word holds its four even outputs, and then its four odd ones. Returns [outputs, rows]."""
    return unpack(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(words))

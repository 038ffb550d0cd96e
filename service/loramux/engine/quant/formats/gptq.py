"""GPTQ, as GPTQModel, AutoGPTQ and Optimum write it. GPTQModel needs a newer torch, so it is only the tests' reference.

`qweight` is [inputs * bits / 32, outputs] and `qzeros` is [groups, outputs * bits / 32], both of int32 with the first
code in the lowest bits. `scales` is [groups, outputs], and `g_idx` has each input's group.
"""

from typing import Any

import torch
from torch import Tensor

from loramux.engine.quant.formats import require
from loramux.engine.quant.grouped import INTEGER_CODES, GroupedWeight
from loramux.errors import StartupError


class Reader:
    marker = "scales"
    names = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: dict[str, Any]) -> None:
        # `dynamic` gives some layers settings of their own. Their bits and groups show in their tensors.
        for own in (settings, *filter(None, (settings.get("dynamic") or {}).values())):
            require("bits", own.get("bits"), *INTEGER_CODES)
            require("pack_dtype", own.get("pack_dtype"), "int32")
            for name in ("rotation", "adapter", "is_marlin_format"):
                require(name, own.get(name))
        key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        require(key, settings.get(key), "gptq", "gptq_v2")
        self._zeros_less_one = (settings.get(key) or "gptq").lower() == "gptq"
        self._by_gptqmodel = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
        self._group_size, self._act_order = settings.get("group_size", 128), settings.get("desc_act")

    def shape(self, tensors: dict[str, Tensor]) -> tuple[int, int]:
        words, outputs = tensors["qweight"].shape
        return outputs, len(tensors["g_idx"]) if "g_idx" in tensors else words * 32 // _bits(tensors)

    def read(self, layer: str, tensors: dict[str, Tensor]) -> GroupedWeight:
        (outputs, inputs), bits, words = self.shape(tensors), _bits(tensors), tensors["qzeros"]
        if self._zeros_less_one:
            # A zero point of 0 does not fit this convention. GPTQModel borrows from the next code in the word, which
            # the sum below undoes. Older tools overwrote the rest of the word.
            if not self._by_gptqmodel and (unpack(words, bits) == (1 << bits) - 1).any():
                raise StartupError("its zero points overflowed when it was saved. Save it as gptq_v2")
            words = words + {4: 0x11111111, 8: 0x01010101}[bits]
        groups = tensors["g_idx"] if self._act_order else tensors.get("g_idx")
        if groups is None:
            group_size = self._group_size if self._group_size > 0 else inputs
        else:
            group_size = int(groups.unique(return_counts=True)[1].max())
        codes, zeros = unpack(tensors["qweight"].T, bits)[:, :inputs], unpack(words, bits).T[:outputs]
        return GroupedWeight.pack(INTEGER_CODES[bits], codes, zeros, tensors["scales"].T, group_size, groups)


def unpack(words: Tensor, bits: int) -> Tensor:
    """[rows, words] of int32 to [rows, codes] of uint8."""
    if words.dtype is not torch.int32:
        raise StartupError(f"its codes are packed in {words.dtype}")
    codes = words.flatten().view(torch.uint8)
    return (torch.stack([codes & 15, codes >> 4], dim=1) if bits == 4 else codes).view(len(words), -1)


def _bits(tensors: dict[str, Tensor]) -> int:
    bits = 32 * tensors["qzeros"].shape[1] // tensors["scales"].shape[1]
    if bits not in INTEGER_CODES:
        raise StartupError(f"its codes have {bits} bits")
    return bits

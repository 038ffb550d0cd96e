"""compressed-tensors, through its own library. Its integer codes and zero points are signed."""

from typing import Any

import torch
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import match_targets
from torch import Tensor, nn

from loramux.engine.quant.formats import require
from loramux.engine.quant.grouped import INTEGER_CODES, Code, GroupedWeight
from loramux.errors import StartupError

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ANY_LINEAR = nn.Linear(1, 1, device="meta")


class Reader:
    marker = "weight_scale"
    names = (
        *("weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point"),
        *("input_scale", "input_zero_point"),  # not used, since inputs are not rounded
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        require("format", settings.get("format", "dense"), *_FORMATS, "mixed-precision")
        require("sparsity_config.format", (settings.get("sparsity_config") or {}).get("format"), "dense")
        for name in ("transform_config", "kv_cache_scheme"):
            require(name, settings.get(name))
        try:
            config = QuantizationConfig.model_validate({"config_groups": settings.get("config_groups")})
        except (ValueError, KeyError, NotImplementedError) as error:
            reason = " ".join(str(error).split())[:300]
            raise StartupError(f"compressed-tensors cannot read its `config_groups`: {reason}") from None
        self._weights: dict[str, Any] = {}  # by target
        for scheme in config.config_groups.values():
            own = scheme.model_dump(mode="json")
            require("format", own["format"], *_FORMATS)
            require("output_activations", own["output_activations"])
            if weights := own["weights"]:
                require("type", weights["type"], "int", "float")
                require(
                    "num_bits", weights["num_bits"], *(INTEGER_CODES if weights["type"] == "int" else [8])
                )
                require("strategy", weights["strategy"], "tensor", "channel", "group", "block")
                for name in ("dynamic", "sub_block_structure"):
                    require(name, weights.get(name))
                self._weights |= dict.fromkeys(scheme.targets, weights)

    def shape(self, tensors: dict[str, Tensor]) -> tuple[int, int]:
        packed = "weight_packed" in tensors
        outputs, inputs = tensors["weight_shape"].tolist() if packed else tensors["weight"].shape
        return outputs, inputs

    def read(self, layer: str, tensors: dict[str, Tensor]) -> GroupedWeight:
        weights, (outputs, inputs) = self._scheme_of(layer), self.shape(tensors)
        bits, scales = weights["num_bits"], tensors["weight_scale"]
        scales = scales.reshape(len(scales) if scales.ndim else 1, -1)

        codes = tensors.get("weight")
        if codes is None:
            if tensors["weight_packed"].shape != (outputs, -(-inputs * bits // 32)):
                raise StartupError(f"its codes do not have {bits} bits")
            codes = unpack_from_int32(tensors["weight_packed"], bits, torch.Size((outputs, inputs)))
        zeros = tensors.get("weight_zero_point") if weights["symmetric"] else tensors["weight_zero_point"]
        if zeros is None:
            zeros = torch.zeros(scales.shape, dtype=torch.int8)
        elif zeros.dtype is torch.int32:
            zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)

        if weights["type"] == "int" and codes.dtype is zeros.dtype is torch.int8:
            code, codes, zeros = INTEGER_CODES[bits], _unsigned(codes, bits), _unsigned(zeros, bits)
        elif weights["type"] == "float" and codes.dtype is torch.float8_e4m3fn and not zeros.float().any():
            code, codes, zeros = Code.FP8, codes.view(torch.uint8), zeros.float().byte()
        else:
            raise StartupError(f"it has codes of {codes.dtype} with zero points of {zeros.dtype}")

        # The outputs and the inputs that share a scale.
        tiles: dict[str, Any] = {
            "tensor": (outputs, inputs),
            "channel": (1, inputs),
            "group": (1, weights.get("group_size")),
            "block": weights.get("block_structure"),
        }
        rows, columns = tiles[weights["strategy"]]
        if len(scales) != -(-outputs // rows):
            raise StartupError(f"its scales do not fit the {weights['strategy']} strategy")
        zeros, scales = (
            one.reshape(scales.shape).repeat_interleave(rows, 0)[:outputs] for one in (zeros, scales)
        )
        return GroupedWeight.pack(code, codes, zeros, scales, columns, None)

    def _scheme_of(self, layer: str) -> dict[str, Any]:
        """Targets may name layers as the model did in memory, so a sole scheme is every quantized layer's."""
        schemes = list(self._weights.values())
        if schemes and all(one == schemes[0] for one in schemes):
            return schemes[0]
        if targets := match_targets(layer, _ANY_LINEAR, self._weights):
            return self._weights[targets[0]]
        raise StartupError("none of the `config_groups` names it")


def _unsigned(codes: Tensor, bits: int) -> Tensor:
    unsigned = codes.view(torch.uint8) + (1 << bits - 1)
    if int(unsigned.max()) >> bits:
        raise StartupError(f"its codes do not fit {bits} bits")
    return unsigned

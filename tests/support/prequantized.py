"""Pre-quantized checkpoints, each with a float one of the weights that its library dequantizes."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import tokenizers

RECORDED = Path(__file__).parents[1] / "fixtures/gptqmodel"
WEIGHTS = "model.safetensors"


def edit_config(folder, change):
    """`change` alters the settings in place."""
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def save_tensors(folder, tensors):
    save_file(
        {key: one.clone().contiguous() for key, one in tensors.items()}, folder / WEIGHTS, {"format": "pt"}
    )


def in_16_bits(base, dtype="bfloat16"):
    """As published checkpoints are."""
    save_tensors(base, {key: one.to(getattr(torch, dtype)) for key, one in load_file(base / WEIGHTS).items()})
    edit_config(base, lambda config: config.update(dtype=dtype))
    return base


def from_gptqmodel(recorded, folder, tokenizer=None):
    """`recorded` is a folder that record.py wrote. Returns the checkpoint and its float twin."""
    quantized = Path(shutil.copytree(recorded, folder / "quantized"))
    (tokenizer or tokenizers.sentence_piece()).save_pretrained(quantized)
    dense = Path(shutil.copytree(quantized, folder / "dense"))
    codes = ("qweight", "qzeros", "scales", "g_idx")
    kept = {key: one for key, one in load_file(quantized / WEIGHTS).items() if not key.endswith(codes)}
    weights = load_file(recorded / "dequantized.safetensors")
    # GPT-2's layers keep their weights transposed.
    save_tensors(dense, kept | {key: one.T if ".c_" in key else one for key, one in weights.items()})
    edit_config(dense, lambda config: config.pop("quantization_config"))
    return quantized, dense


def compress(base, folder, groups, ignore=("lm_head", "re:.*embed", "re:.*gate$")):
    """With compressed-tensors, on a linear layer for each matrix in the file. Returns it and its float twin."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors, model = load_file(base / WEIGHTS), nn.Module()
    for key in [key for key, one in tensors.items() if one.ndim == 2 and key.endswith(".weight")]:
        *path, name, _ = key.split(".")
        parent, layer = model, nn.Linear(*reversed(tensors[key].shape), bias=False)
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        layer.weight = nn.Parameter(tensors.pop(key), requires_grad=False)
        parent.add_module(name, layer)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            _calibrate(layer)

    quantized, dense = (Path(shutil.copytree(base, folder / name)) for name in ("quantized", "dense"))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_tensors(quantized, tensors | model.state_dict())
    compressor.update_config(quantized)
    compressor.decompress_model(model)
    save_tensors(dense, tensors | {k: one for k, one in model.state_dict().items() if k.endswith(".weight")})
    return quantized, dense


def _calibrate(layer):
    """By each group's least and greatest weight. The library leaves this to llm-compressor."""
    from compressed_tensors.quantization.utils import calculate_qparams

    weight, (rows, groups) = layer.weight, (*layer.weight_scale.shape, 1)[:2]
    tiles = weight.view(rows, len(weight) // rows, groups, -1)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), layer.quantization_scheme.weights)
    layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
    layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_scale))
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.05)

"""Swaps our layers into a finished transformers model, and moves it to its device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loramux.adapters.blueprint import Layer
from loramux.engine.models.experts import Experts, is_plain_experts
from loramux.engine.models.layers import (
    LayerContext,
    Layers,
    Linear,
    NarrowEmbedding,
    Norm,
    is_4_bit,
    is_plain_linear,
    is_plain_norm,
    kept_dtype,
)
from loramux.engine.parallel.group import Group
from loramux.engine.parallel.shards import split_of


def convert_layers(
    model: nn.Module, prefix: str, quantization_of: Callable[[str], str], context: LayerContext
) -> Layers:
    """Adapters know the model's layers by their names after `prefix`. Linear ones are quantized when first called."""
    backend = context.backend
    layers: dict[str, nn.Module] = {}
    moved: dict[Tensor, nn.Parameter] = {}  # so that tied tables stay tied
    stored_in_4_bits = any(map(is_4_bit, model.modules()))
    for name, module in list(model.named_modules()):
        if is_plain_linear(module):
            left_in_float = stored_in_4_bits and quantization_of(name) == "nf4" and not is_4_bit(module)
            quantization = "none" if left_in_float else quantization_of(name)
            module = Linear(module, quantization, context.add_row(prefix + name), context)
        elif is_plain_norm(module):
            module = Norm(module, context.add_row(prefix + name), context)
        elif is_plain_experts(module) and (
            hasattr(module, "stored") or (quantization_of(name) in ("int8", "nf4") and not stored_in_4_bits)
        ):
            model.set_submodule(name, Experts(module, quantization_of(name), backend))
        dtype = backend.dtype
        if type(module) is nn.Embedding:
            dtype = kept_dtype(module.weight, quantization_of(name), backend)
            if quantization_of(name) == "int8" and dtype == torch.float32:
                dtype = torch.bfloat16 if module.weight.dtype == torch.bfloat16 else torch.float16
            if dtype != backend.dtype:
                module.__class__ = NarrowEmbedding
        for role, old in list(module.named_parameters(recurse=False)):
            if old not in moved:
                moved[old] = nn.Parameter(old.data.to(backend.device, dtype, copy=True), requires_grad=False)
            setattr(module, role, moved[old])
        for role, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, role, buffer.to(backend.device))
        if isinstance(module, Linear) or (
            any(True for _ in module.parameters()) and not any(module.children())
        ):
            model.set_submodule(name, module)
            layers[prefix + name] = module
    return Layers(layers)


def split_layers(model: Any, group: Group) -> None:
    """Leaves each layer that is split with this worker's shard. None of them has been quantized yet."""
    for name, module in model.named_modules():
        if isinstance(module, Linear) and (split := split_of(name)):
            module.shard(split)
        elif hasattr(module, "split_size"):  # GPT-2's attention, which cuts c_attn's output in three by it
            module.split_size //= group.size


def describe_layer(module: nn.Module) -> Layer:
    def read(role: str) -> Tensor:
        if isinstance(module, Linear) and role == "weight":
            assert module.matrix
            return module.matrix.dense()
        return getattr(module, role).data.cpu().float()

    if isinstance(module, Linear):
        shapes: dict[str, tuple[int, ...]] = {"weight": (module.out_features, module.in_features)}
        if module.bias is not None:
            shapes["bias"] = (module.out_features,)
        return Layer("linear", shapes, read, module.transposed)
    shapes = {role: tuple(parameter.shape) for role, parameter in module.named_parameters()}
    return Layer("embedding" if isinstance(module, nn.Embedding) else "other", shapes, read)


def weight_bytes(layers: list[nn.Module]) -> int:
    """Tied tables count once."""
    tensors = {id(parameter): parameter.nbytes for layer in layers for parameter in layer.parameters()}
    for layer in layers:
        if isinstance(layer, Linear) and layer.matrix:
            tensors[id(getattr(layer.matrix, "weight", layer.matrix))] = layer.matrix.nbytes
            tensors[id(layer.bias)] = 0 if layer.bias is None else layer.bias.nbytes
        elif isinstance(layer, Experts):
            tensors[id(layer)] = layer.nbytes
    return sum(tensors.values())

"""Loads a compressed-tensors, GPTQ or AWQ checkpoint without widening its weights.

transformers is given a stand-in for each quantized weight: one NaN, viewed in the weight's shape. It renames and places
those as it would the weights. A module that then holds a stand-in gets `stored`, from which our layers read its codes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine.models.experts import is_plain_experts
from loramux.engine.models.layers import is_plain_linear
from loramux.engine.quant import formats
from loramux.engine.quant.grouped import GroupedWeight
from loramux.errors import StartupError
from loramux.model_files.reading import read_json

_EXPERT = re.compile(r"(.+\.experts)\.\d+\.\w+")
# A checkpoint's names for an expert's layers, by the parameter in which transformers joins them.
_EXPERT_LAYERS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
)


@dataclass(frozen=True)
class StoredLayer:
    name: str
    tensors: dict[str, Tensor]  # mapped from the file
    reader: formats.Reader

    @property
    def shape(self) -> tuple[int, int]:
        with self._named():
            if unknown := sorted(self.tensors.keys() - self.reader.names):
                raise StartupError(f"it has a tensor `{unknown[0]}`")
            return self.reader.shape(self.tensors)

    def read(self) -> GroupedWeight:
        with self._named():
            return self.reader.read(self.name, self.tensors)

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except KeyError as name:
            raise _refusal(self.name, f"it has no tensor `{name.args[0]}`") from None
        except StartupError as reason:
            raise _refusal(self.name, str(reason)) from None


def check_settings(saved: dict[str, Any], model: str) -> None:
    """`saved` is the checkpoint's config.json."""
    inner = saved.get("text_config") or {}
    settings = saved.get("quantization_config") or inner.get("quantization_config") or {}
    if saved.get("compression_config") and not settings:  # transformers would take its codes for weights.
        raise StartupError(f"{model} has an old `compression_config`. Save it again with compressed-tensors.")
    method = settings.get("quant_method", "bitsandbytes")
    if method in formats.METHODS:
        try:
            formats.reader_for(settings)
        except StartupError as reason:
            raise StartupError(f"{model} is quantized with {method}, and {reason}.") from None
    elif method != "bitsandbytes":
        served = ", ".join(formats.METHODS)
        raise StartupError(f"{model} is quantized with {method}. Served are bitsandbytes, {served}.")


def load_model(model_class: Any, checkpoint: Checkpoint, config: Any, **options: Any) -> tuple[Any, Any]:
    """As `pretrained.load_model`, but it changes `config`. The model cannot run until it is converted or widened."""
    reader = formats.reader_for(config.quantization_config)
    del config.quantization_config
    with torch.device("meta"):
        empty = getattr(model_class, "from_config", model_class)(config)
    prefix = f"{empty.base_model_prefix}."
    transposed = {name.removeprefix(prefix) for name, one in empty.named_modules() if type(one) is Conv1D}

    state = _read_tensors(checkpoint)
    layers = _take_layers(state, reader)
    dtype = config.dtype or transformers.modeling_utils.get_state_dict_dtype(state)
    biased = {name for name in layers if f"{name}.bias" in state and state[f"{name}.bias"].any()}
    stood_for: dict[int, tuple[Tensor, Any]] = {}  # by the stand-in's address, which it keeps from reuse
    for key, shape, stored in _parameters(layers, transposed, prefix, biased):
        state[key] = torch.full((), torch.nan, dtype=dtype).expand(shape)
        stood_for[state[key].data_ptr()] = state[key], stored

    lenient = options.pop("ignore_mismatched_sizes", False)
    model, report = type(empty).from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True,
        **options,
    )  # fmt: skip
    if report["mismatched_keys"] and not lenient:
        key, found_shape, wanted = min(report["mismatched_keys"])
        raise StartupError(
            f"The checkpoint's {key} is {list(found_shape)}, and the model's is {list(wanted)}."
        )
    for name, module in model.named_modules():
        found = {}
        for role, parameter in module.named_parameters(recurse=False):
            if parameter.data_ptr() in stood_for:
                found[role] = stood_for[parameter.data_ptr()][1]
            elif parameter.ndim > 1 and parameter[(0,) * parameter.ndim].isnan():
                raise _refusal(name, "transformers rearranges or casts its weight")
        if found:
            _attach(name, module, found, biased)
    return model, report


def widen(model: nn.Module) -> None:
    """Puts the weights in place of their stand-ins, so that transformers can run the model."""
    for module in model.modules():
        for role in getattr(module, "stored", ()):
            _widen(module, role, module.stored[role])  # type: ignore[index]


def _read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """From the files that transformers would read, since a folder may also hold those of an earlier save."""
    files, whole = checkpoint.weight_files, checkpoint.path / "model.safetensors"
    if whole in files:
        files = [whole]
    elif shards := read_json(checkpoint.path / "model.safetensors.index.json").get("weight_map"):
        files = [checkpoint.path / name for name in sorted(set(shards.values()))]
    read = transformers.modeling_utils.load_state_dict
    return {key: tensor for file in files for key, tensor in read(str(file)).items()}


def _take_layers(state: dict[str, Tensor], reader: formats.Reader) -> dict[str, StoredLayer]:
    """Removes the quantized layers' tensors from `state`, but for their biases."""
    by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        layer, _, name = key.rpartition(".")
        if name != "bias":
            by_layer[layer][name] = tensor
    layers = {}
    for layer, tensors in by_layer.items():
        # Without their scales, transformers would take 8-bit codes for weights.
        if reader.marker in tensors or ("weight" in tensors and tensors["weight"].itemsize == 1):
            layers[layer] = StoredLayer(layer, tensors, reader)
            for name in tensors:
                del state[f"{layer}.{name}"]
    return layers


def _parameters(
    layers: dict[str, StoredLayer], transposed: set[str], prefix: str, biased: set[str]
) -> Iterator[tuple[str, tuple[int, ...], Any]]:
    """Each parameter's key, its shape, and its layer or, for experts, each one's layers."""
    experts: dict[str, int] = defaultdict(int)
    for name, layer in layers.items():
        if match := _EXPERT.fullmatch(name):
            experts[match[1]] += 1
            if name in biased:
                raise _refusal(name, "it is an expert with a bias")
        else:
            yield (
                f"{name}.weight",
                layer.shape[:: -1 if name.removeprefix(prefix) in transposed else 1],
                layer,
            )
    for name, count in experts.items():
        roles = _EXPERT_LAYERS[f"{name}.0.w1" in layers]
        for role, parts in roles.items():
            try:
                stored = [[layers[f"{name}.{n}.{part}"] for part in parts] for n in range(-(-count // 3))]
            except KeyError as missing:
                raise _refusal(name, f"{missing.args[0]} is not quantized as the others are") from None
            shapes = {layer.shape for expert in stored for layer in expert}
            if len(shapes) > 1:
                raise _refusal(name, "its experts differ in size")
            outputs, inputs = shapes.pop()
            yield f"{name}.{role}", (len(stored), outputs * len(parts), inputs), stored


def _attach(name: str, module: Any, found: dict[str, Any], biased: set[str]) -> None:
    layer = found.get("weight")
    if layer is None and not is_plain_experts(module):
        raise _refusal(name, f"quantized {type(module).__name__} are not served")
    if layer and layer.name in biased and getattr(module, "bias", None) is None:
        raise _refusal(name, "it has a bias that the model lacks")
    if layer and not is_plain_linear(module):  # such as a router or an embedding
        _widen(module, "weight", layer)
    else:
        module.stored = found


def _widen(module: nn.Module, role: str, stored: Any) -> None:
    if isinstance(stored, StoredLayer):
        weight = stored.read().dense().T if type(module) is Conv1D else stored.read().dense()
    else:
        weight = torch.stack([torch.cat([layer.read().dense() for layer in expert]) for expert in stored])
    parameter = getattr(module, role)
    parameter.data = weight.to(parameter.dtype).contiguous()


def _refusal(layer: str, reason: str) -> StartupError:
    return StartupError(f"The quantized layer {layer} cannot be served: {reason}.")

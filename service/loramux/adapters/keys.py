"""Tensor names, in all the spellings that PEFT and its users have saved."""

from collections.abc import Mapping

from torch import Tensor

from loramux.adapters.blueprint import Layer
from loramux.errors import InvalidAdapter

# Left by torch.compile, by FSDP, by saving a raw state dict, and by PEFT's own wrappers.
_WRAPPERS = frozenset(
    {
        "_orig_mod",
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
        "default",
        "base_layer",
        "modules_to_save",
    }
)
PEFT_PREFIX = "base_model.model."


def plain_names(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors by the names that they have in the model, and the names of those that PEFT never runs."""
    plain: dict[str, Tensor] = {}
    shadowed = []
    for key, tensor in tensors.items():
        parts = [part for part in key.split(".") if part not in _WRAPPERS]
        if "original_module" in parts:  # The frozen twin of a layer that was saved whole.
            shadowed.append(key)
            continue
        name = ".".join(parts).removeprefix("module.")
        while name.startswith(PEFT_PREFIX):
            name = name.removeprefix(PEFT_PREFIX)
        name = name.removeprefix("base_model.")  # Prompt and prefix tuning wrap the model once less.
        name = name.removesuffix(".weight") if name.endswith(".lora_magnitude_vector.weight") else name
        if name in plain and not (
            plain[name].shape == tensor.shape and plain[name].float().equal(tensor.float())
        ):
            raise InvalidAdapter(f"The file holds two different tensors for {name}.")
        plain[name] = tensor
    return plain, shadowed


def split(name: str, layers: Mapping[str, Layer], prefix: str) -> tuple[str, str] | None:
    """The layer that a tensor belongs to, and its role there, such as "lora_A.weight".

    An adapter trained on the bare backbone lacks the backbone's prefix.
    """
    for full in (name, prefix + name):
        parts = full.split(".")
        for cut in range(len(parts) - 1, max(0, len(parts) - 3), -1):
            if (layer := ".".join(parts[:cut])) in layers:
                return layer, ".".join(parts[cut:])
    return None

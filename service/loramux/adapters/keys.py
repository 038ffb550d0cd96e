"""Tensor names, in all the spellings that PEFT and its users have saved."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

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
ORIGINAL_TABLE = "original_module.weight"


def plain_names(
    tensors: dict[str, Tensor], tables: Sequence[str] = ()
) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors by the names that they have in the model, and the names of those that PEFT never runs.

    `tables` are the names of the base's token table.
    """
    plain: dict[str, Tensor] = {}
    shadowed = []
    for key, tensor in tensors.items():
        parts = key.replace(".token_adapter.base_layer.", ".").split(".")
        parts = [part for part in parts if part not in _WRAPPERS]
        name = ".".join(parts).removeprefix("module.")
        while name.startswith(PEFT_PREFIX):
            name = name.removeprefix(PEFT_PREFIX)
        name = name.removeprefix("base_model.")  # Prompt and prefix tuning wrap the model once less.
        name = name.removesuffix(".weight") if name.endswith(".lora_magnitude_vector.weight") else name
        if "original_module" in parts and not _is_shared_original(name, tables):
            shadowed.append(key)
            continue
        if name in plain and not (
            plain[name].shape == tensor.shape and plain[name].float().equal(tensor.float())
        ):
            raise InvalidAdapter(f"The file holds two different tensors for {name}.")
        plain[name] = tensor
    return plain, shadowed


def _is_shared_original(name: str, tables: Sequence[str]) -> bool:
    """A layer that was saved whole has a frozen original. Only an encoder-decoder's token table still runs."""
    return len(tables) > 1 and any(f".{table}.{ORIGINAL_TABLE}".endswith(f".{name}") for table in tables)


def in_text_model(name: str) -> str | None:
    """A multimodal model's tensor by its name in the text model alone, or None if it is the vision tower's."""
    if re.match(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.", name):
        return None
    return re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name)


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


def wrappers(places: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each adapted layer, the path to its own parameters inside PEFT's wrappers. `places` are from `split`."""
    paths: dict[str, set[str]] = defaultdict(set)
    for layer, role in places:
        if role not in ("weight", "bias", ORIGINAL_TABLE):
            paths[layer].add("token_adapter.base_layer" if role.startswith("token_adapter") else "base_layer")
    return {layer: ".".join(sorted(parts)) for layer, parts in paths.items()}

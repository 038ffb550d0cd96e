"""The form in which an adapter is stored and downloaded, whatever form it came in."""

from pathlib import Path
from typing import Any

from torch import Tensor

from loramux.adapter_names import MODEL_CONFIG, SETTINGS_FILES
from loramux.adapters import files, keys
from loramux.adapters.blueprint import CLASSIFIERS, SPAN_FINDER
from loramux.adapters.load import Loaded

_OWN_PARAMETERS = ("weight", "bias")


def save_adapter(loaded: Loaded, source: Path, destination: Path) -> None:
    """Writes the adapter with its task and labels, so that the library that saved it loads it."""
    model_config = dict(loaded.model_config)
    if labels := loaded.adapter.traits.labels:
        model_config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        model_config["label2id"] = {label: index for index, label in enumerate(labels)}
    if loaded.hub_folder is None:
        files.write_folder(destination, _config(loaded), _tensors(loaded), model_config, source)
        return
    loaded.hub_folder.with_labels(labels).write(destination)
    files.write_json(destination / MODEL_CONFIG, model_config)
    files.copy_present(source, destination, SETTINGS_FILES)


def _config(loaded: Loaded) -> dict[str, Any]:
    draft = loaded.draft
    config = {
        name: value
        for name, value in draft.config.settings.items()
        if not (value is None and name in ("rank_pattern", "alpha_pattern"))
    }
    # PEFT writes sets in any order.
    for name in ("target_modules", "exclude_modules", "feedforward_modules"):
        if isinstance(config.get(name), list):
            config[name] = sorted(set(draft.config.names(name)))
    # PEFT fails on a module that is listed but was not saved.
    whole = [name for name, (_, role) in draft.places.items() if role == "weight"]
    listed = {
        module for module in draft.config.names("modules_to_save") if any(f"{module}." in w for w in whole)
    }
    config |= {"peft_type": loaded.method, "modules_to_save": sorted(listed) or None}
    # Naming the task of a question-answering adapter would change what PEFT feeds it.
    if loaded.adapter.traits.head and loaded.adapter.traits.head != SPAN_FINDER:
        config["task_type"] = CLASSIFIERS[loaded.adapter.traits.head][0]
    return config


def _tensors(loaded: Loaded) -> dict[str, Tensor]:
    draft = loaded.draft
    wrappers = keys.wrappers(draft.places.values())
    prefix = "base_model." if loaded.adapter.traits.virtual_tokens else keys.PEFT_PREFIX
    tensors = {}
    for name, (layer, role) in draft.places.items():
        key = name
        if role in _OWN_PARAMETERS and layer in wrappers and name == f"{draft.saved_names[layer]}.{role}":
            key = f"{draft.saved_names[layer]}.{wrappers[layer]}.{role}"
        tensors[prefix + key if layer else key] = loaded.tensors[name]
    return tensors

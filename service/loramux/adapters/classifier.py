"""Which classifier an adapter brings, if any, and what its classes are called."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from loramux.adapters import keys
from loramux.adapters.blueprint import CLASSIFIERS, SPAN_FINDER, Blueprint
from loramux.adapters.config import AdapterConfig
from loramux.adapters.draft import Draft
from loramux.errors import InvalidAdapter

_PROBLEM_TYPES = (None, "regression", "single_label_classification", "multi_label_classification")
_MAX_LABEL_CHARACTERS = 1000
RESTORING_HEADS = (
    "PEFT's conversion of PiSSA, OLoRA and CorDA drops the head and all else that is not LoRA. Put it back with "
    "safetensors.torch: `save_file(load_file(TRAINED_FILE) | load_file(CONVERTED_FILE), CONVERTED_FILE)`, where "
    "each file is that adapter's adapter_model.safetensors."
)


def choose_head(
    base: Blueprint, config: AdapterConfig, tensors: dict[str, Tensor], task: str | None
) -> str | None:
    """By the config, then by the uploader's `task`, then by the tensors. None is the base's own heads."""
    task_type = config.get("task_type", str)
    model_class = str(config.get("auto_mapping", dict, {}).get("base_model_class"))
    head = next((kind for kind, (peft_name, _) in CLASSIFIERS.items() if task_type == peft_name), None)
    head = head or next(
        (kind for kind, (_, ending) in CLASSIFIERS.items() if model_class.endswith(ending)), None
    )
    head = head or (task if task in CLASSIFIERS else _head_by_tensors(base, tensors))
    if head and head not in base.heads:
        raise InvalidAdapter(f"The adapter is for {head}, and {base.name} has no such head.")
    return head


def _head_by_tensors(base: Blueprint, tensors: dict[str, Tensor]) -> str | None:
    outside = [name for name in tensors if "." in name and not keys.split(name, base.backbone, base.prefix)]
    fitting = [
        kind
        for kind, head in base.heads.items()
        if kind in CLASSIFIERS
        and f"{head.projection}.weight" in tensors
        and all(keys.split(name, head.layers, base.prefix) for name in outside)
    ]
    fitting = [kind for kind in fitting if base.heads[kind].untrained <= tensors.keys()] or fitting[:1]
    if len(fitting) > 1:
        raise InvalidAdapter(
            f"The adapter names no task, and its head could be for {' or '.join(fitting)}. Say which, with `task`."
        )
    return fitting[0] if fitting else None


def refuse_untrained(draft: Draft, head: str) -> None:
    saved = {f"{layer}.{name}" for layer, override in draft.overrides.items() for name in override.parameters}
    projection = draft.heads[head].projection
    listed = any(f".{module}." in f".{projection}." for module in draft.config.names("modules_to_save"))
    if listed and f"{projection}.weight" not in saved:
        raise InvalidAdapter(
            f"`modules_to_save` says that {projection}.weight was trained, and the file does not hold it, so its "
            f"answers would be random or the base's. {RESTORING_HEADS}"
        )
    if missing := sorted(draft.heads[head].untrained - saved):
        layers = sorted({name.rsplit(".", 1)[0] for name in missing})
        raise InvalidAdapter(
            f"Neither the adapter nor {draft.base.name} holds {', '.join(missing)}, so its answers would be "
            f"random. Train it again with {' and '.join(layers)} in `modules_to_save`."
        )


def choose_labels(
    base: Blueprint, head: str, count: int, given: Sequence[str] | None, model_config: dict[str, Any]
) -> tuple[tuple[str, ...], str | None]:
    """The names, and a notice if they are not the adapter's own."""
    placeholders = tuple(f"LABEL_{index}" for index in range(count))
    if given is not None:
        return checked_labels(given, count, "`labels`"), None
    if head == SPAN_FINDER:
        if count != 2:
            raise InvalidAdapter(f"A question-answering head has 2 outputs, not {count}.")
        return (), None
    if names := saved_labels(model_config):
        return checked_labels(names, count, "config.json"), None
    if head in base.own_heads and len(base.labels) == count:
        return base.labels, f"The adapter has no label names, so it uses those of {base.name}."
    return (
        placeholders,
        f"The adapter has no label names, so they are LABEL_0 to LABEL_{count - 1}. Give `labels`.",
    )


def problem_type(base: Blueprint, head: str, model_config: dict[str, Any]) -> str | None:
    found = model_config.get("problem_type", base.problem_type if head in base.own_heads else None)
    if found not in _PROBLEM_TYPES:
        raise InvalidAdapter(f"`problem_type` in config.json cannot be {str(found)[:80]!r}.")
    return found


def saved_labels(model_config: dict[str, Any], file: str = "config.json") -> list[str] | None:
    by_id, by_name = model_config.get("id2label"), model_config.get("label2id")
    key = "id2label" if by_id else "label2id"
    if not by_id and isinstance(by_name, dict):
        by_id = {str(index): name for name, index in by_name.items()}
    if isinstance(by_id, list):
        by_id = {str(index): name for index, name in enumerate(by_id)}
    if not by_id:
        return None
    if not isinstance(by_id, dict) or by_id.keys() != {str(index) for index in range(len(by_id))}:
        raise InvalidAdapter(f"`{key}` in {file} must number its labels from 0, with no gaps.")
    names = [str(by_id[str(index)]) for index in range(len(by_id))]
    return None if all(name == f"LABEL_{index}" for index, name in enumerate(names)) else names


def checked_labels(names: Sequence[str], count: int, source: str) -> tuple[str, ...]:
    if len(names) != count:
        raise InvalidAdapter(f"{source} names {len(names)} labels, but the adapter's head has {count}.")
    for name in names:
        if (
            not 0 < len(name) <= _MAX_LABEL_CHARACTERS
            or "\0" in name
            or name != name.encode(errors="replace").decode()
        ):
            raise InvalidAdapter(f"{source} has a label that is empty, too long or not text: {name[:40]!r}.")
    if len(set(names)) != count:
        raise InvalidAdapter(f"{source} gives two classes the same name.")
    return tuple(names)

"""Prediction heads: the library's own ("flex") heads, and those of transformers' classes ("static")."""

import re
from dataclasses import dataclass, field

from torch import Tensor

from loramux.adapter_names import HEAD_CONFIG
from loramux.adapters import blueprint as kinds
from loramux.adapters.adapterhub.families import POOLER, Family
from loramux.adapters.adapterhub.folder import HubFolder
from loramux.adapters.adapterhub.settings import Settings
from loramux.adapters.blueprint import Blueprint
from loramux.adapters.classifier import saved_labels
from loramux.adapters.dense import Dense
from loramux.adapters.draft import NO_LAYER, Draft
from loramux.errors import InvalidAdapter

HEAD_TYPES = {
    "classification": kinds.SEQUENCE_CLASSIFIER,
    "multilabel_classification": kinds.SEQUENCE_CLASSIFIER,
    "tagging": kinds.TOKEN_CLASSIFIER,
    "question_answering": kinds.SPAN_FINDER,
    "causal_lm": kinds.LANGUAGE_MODEL,
    "masked_lm": kinds.MASKED_LM,
}
HONOURED = {
    "head_type", "layers", "activation_function", "use_pooler", "bias", "layer_norm", "label2id", "id2label",
}  # fmt: skip
HARMLESS = {
    "dropout_prob",
    "shift_labels",
    "num_labels",
    "vocab_size",
    "embedding_size",
}  # The tensors give sizes.
_CLASS_ENDINGS = {ending: kind for kind, (_, ending) in kinds.CLASSIFIERS.items()} | {
    "ForMaskedLM": kinds.MASKED_LM,
    "ForCausalLM": kinds.LANGUAGE_MODEL,
    "LMHeadModel": kinds.LANGUAGE_MODEL,
}
_MAX_LAYERS = 8


@dataclass
class SavedHead:
    kind: str
    tensors: dict[str, Tensor]  # A vocabulary head's have transformers' names.
    notices: list[str] = field(default_factory=list)
    # Of a classifier:
    layers: tuple[str, ...] = ()
    activation: str | None = None  # between its layers
    last_bias: bool | None = None  # None if the tensors say
    uses_pooler: bool = False
    labels: list[str] | None = None
    multi_label: bool = False
    flex: bool = False


def find_head(folder: HubFolder, base: Blueprint, family: Family) -> SavedHead | None:
    if not folder.head_config:
        return None
    head = (_static if folder.head_config.get("config") is None else _flex)(folder, base, family)
    if head.kind in kinds.VOCABULARY_HEADS and head.kind not in base.own_heads:
        raise InvalidAdapter(f"The adapter's head is for {head.kind}, and {base.name} has no such head.")
    return head


def read_classifier(draft: Draft, head: SavedHead) -> list[Dense]:
    hidden = draft.base.hidden_size
    layers = [_pooler(draft.base)] if head.uses_pooler else []
    for name in head.layers:
        last = name == head.layers[-1]
        weights = {"weight": draft.take(NO_LAYER, f"{name}.weight", None if last else hidden, hidden)}
        if not last or head.last_bias or (head.last_bias is None and draft.has(NO_LAYER, f"{name}.bias")):
            weights["bias"] = draft.take(NO_LAYER, f"{name}.bias", len(weights["weight"]))
        layers.append(Dense(None if last else head.activation, weights))
    return layers


def _static(folder: HubFolder, base: Blueprint, family: Family) -> SavedHead:
    model_class = Settings(folder.head_config, HEAD_CONFIG).get("model_class", str)
    kind = _CLASS_ENDINGS.get(model_class.removeprefix(family.class_name))
    if kind is None:
        raise InvalidAdapter(
            f"The head of a {model_class[:80]!r} is not served on {base.name}. These are: "
            f"{', '.join(dict.fromkeys(HEAD_TYPES.values()))}."
        )
    if kind in kinds.VOCABULARY_HEADS:
        return SavedHead(kind, folder.head_tensors)
    layers = family.head_layers(kind)
    pooled = layers[0].endswith(POOLER)  # The library counts it as the backbone's, and does not save it.
    return SavedHead(
        kind,
        folder.head_tensors,
        layers=layers[pooled:],
        activation=family.classifier_activation,
        uses_pooler=pooled,
        labels=saved_labels(folder.head_config, HEAD_CONFIG),
    )


def _flex(folder: HubFolder, base: Blueprint, family: Family) -> SavedHead:
    settings = Settings(folder.head_config["config"], HEAD_CONFIG)
    head_type = settings.get("head_type", str)
    if head_type not in HEAD_TYPES:
        raise InvalidAdapter(
            f"A head of type {head_type[:80]!r} is not served. These are: {', '.join(HEAD_TYPES)}."
        )
    settings.check(HONOURED | HARMLESS, {})
    # With "sst", the library also saves any head whose name starts so, such as "sst2".
    path = f"heads.{Settings(folder.head_config, HEAD_CONFIG).get('name', str)}"
    others = [key for key in folder.head_tensors if key.startswith(path) and not key.startswith(f"{path}.")]
    own = {key: folder.head_tensors[key] for key in folder.head_tensors.keys() - others}
    head = SavedHead(HEAD_TYPES[head_type], dict(sorted(own.items())), flex=True)
    if others:
        head.notices.append(
            f"{len(others)} tensors such as {min(others)[:200]} are another head's, and never run."
        )
    if head.kind in kinds.VOCABULARY_HEADS:
        head.tensors = _as_vocabulary_head(head.tensors, path, settings, base, family)
        return head

    count = settings.get("layers", int, default=2 if head.kind == kinds.SEQUENCE_CLASSIFIER else 1)
    if not 0 < count <= _MAX_LAYERS:
        raise InvalidAdapter(f"The head has {count} layers, and must have from 1 to {_MAX_LAYERS}.")
    # Its layers are numbered among dropouts and activations.
    found = (re.fullmatch(r"\.(\d{1,3})\.weight", key.removeprefix(path)) for key in own)
    head.layers = tuple(f"{path}.{place}" for place in sorted(int(match[1]) for match in found if match))
    if len(head.layers) != count:
        raise InvalidAdapter(
            f"{HEAD_CONFIG} says that {path[:200]} has {count} layers, and the file holds {len(head.layers)}."
        )
    if count > 1 and settings.values.get("activation_function", "tanh"):
        head.activation = settings.activation("activation_function", "tanh")
    head.last_bias = settings.flag("bias", True)
    head.uses_pooler = settings.flag("use_pooler") and not family.is_decoder
    head.labels = saved_labels(settings.values, HEAD_CONFIG)
    head.multi_label = head_type == "multilabel_classification"
    return head


def _as_vocabulary_head(
    tensors: dict[str, Tensor], path: str, settings: Settings, base: Blueprint, family: Family
) -> dict[str, Tensor]:
    """It runs as the base's head with other weights, so it must be built as that one is."""
    expected: dict[str, object] = {"layers": 1, "bias": False}
    if not family.is_decoder:
        activation = getattr(base.config, "hidden_act", None) or base.config.activation
        expected = {"layers": 2, "bias": True, "layer_norm": True, "activation_function": activation}
    for name, value in expected.items():
        if settings.values.get(name) != value:
            raise InvalidAdapter(
                f"`{name}` in {HEAD_CONFIG} must be {value!r}: a language head is served only if it is built as "
                f"that of {base.name}."
            )
    names = {
        f"{path}.{place}.{role}": f"{layer}.{role}"
        for place, layer in family.vocabulary_head.items()
        for role in (("weight", "bias") if expected["bias"] else ("weight",))
    }
    if missing := sorted(names.keys() - tensors.keys()):
        raise InvalidAdapter(f"Tensor {missing[0][:200]} is missing from the file.")
    return {names.get(key, key): tensor for key, tensor in tensors.items()}


def _pooler(base: Blueprint) -> Dense:
    name, plan = base.prefix + POOLER, base.heads.get(kinds.SEQUENCE_CLASSIFIER)
    if plan is None or name not in plan.layers or f"{name}.weight" in plan.untrained:
        raise InvalidAdapter(
            f"The head reads the base's pooler, and {base.name} is served with no trained one. Train it again "
            "with `add_classification_head(..., use_pooler=False)`."
        )
    return Dense("tanh", {role: plan.layers[name].read(role) for role in ("weight", "bias")})

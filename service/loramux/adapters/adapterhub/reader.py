"""An AdapterHub folder to an adapter."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from loramux.adapter_names import CONFIG, HEAD_CONFIG
from loramux.adapters import classifier
from loramux.adapters.adapter import Adapter, is_finite
from loramux.adapters.adapterhub import bottlenecks, heads, lora
from loramux.adapters.adapterhub.families import FAMILIES, Family
from loramux.adapters.adapterhub.folder import HubFolder
from loramux.adapters.adapterhub.settings import Settings
from loramux.adapters.assemble import assemble
from loramux.adapters.blueprint import CLASSIFIERS, SEQUENCE_CLASSIFIER, SPAN_FINDER, Blueprint
from loramux.adapters.config import AdapterConfig
from loramux.adapters.draft import Draft
from loramux.adapters.saved_layers import read_saved_layers
from loramux.errors import InvalidAdapter

_OTHER_ARCHITECTURES = {
    "prefix_tuning": "AdapterHub's prefix tuning, as in MAM and UniPELT",
    "prompt_tuning": "AdapterHub's prompt tuning",
    "reft": "ReFT",
    "mtl_lora": "MTL-LoRA",
}
_MAX_UNION = 64
_OLD_HOLDERS = re.compile(r"(attention|layer)_text_(task|lang)_adapters")
_BEFORE_1_1 = re.compile(r"adapters\.(0\.|1\.0\b|1\.1\.0\.?(dev|a|b|rc))")


def read_adapter(
    folder: HubFolder,
    base: Blueprint,
    max_rank: int,
    labels: Sequence[str] | None,
    model_config: dict[str, Any],
) -> tuple[Adapter, str, Draft]:
    """The adapter, its method's name, and the draft with its notices.

    The library reads only `config`, `name`, `type` and `version` of the file's outer keys. The rest describe it.
    """
    outer = Settings(folder.config, CONFIG)
    family, name = _family(folder, base), outer.get("name", str)
    head = heads.find_head(folder, base, family)
    described = AdapterConfig(
        {"base_model_name_or_path": outer.get("model_name", str, type(None), default=None)}
    )
    vocabulary = {head.kind: base.heads[head.kind]} if head and head.kind not in CLASSIFIERS else {}
    draft = Draft(base, vocabulary, described, _plain_names(folder, head, family), max_rank)
    if whole := [key for key, (layer, _) in draft.places.items() if layer in base.backbone]:
        raise InvalidAdapter(f"Tensor {whole[0]} is the base's own, and an AdapterHub adapter holds none.")

    methods, found = [], []
    for settings in _methods(folder):
        if settings.values.get("architecture") == "lora":
            methods.append(lora.read_lora(draft, family, settings, name))
        else:
            found += bottlenecks.read_bottlenecks(draft, family, settings, name)
            methods.append("BOTTLENECK")
    head_layers = heads.read_classifier(draft, head) if head and head.kind in CLASSIFIERS else []
    if vocabulary:
        read_saved_layers(draft)
    draft.refuse_unused()
    draft.notices += head.notices if head else []

    adapter = assemble(draft, None)
    adapter.bottlenecks, adapter.head_layers = found, head_layers
    if not all(map(is_finite, adapter.tensors())):
        raise InvalidAdapter(
            "Once scaled, the adapter's weights hold NaN or Inf. Check `scaling` and `alpha`."
        )
    if head and head_layers:
        _describe_classifier(adapter, head, draft, labels, model_config)
        adapter.traits.counts_to_last_token = head.flex and family.is_decoder
    return adapter, f"ADAPTERHUB_{methods[0] if len(set(methods)) == 1 else 'UNION'}", draft


def _family(folder: HubFolder, base: Blueprint) -> Family:
    own = base.config.model_type
    for config in (folder.config, folder.head_config):
        if (saved := config.get("model_type") or own) != own:
            raise InvalidAdapter(
                f"The adapter is for a {str(saved)[:80]!r} model, and {base.name} is a {own!r} one."
            )
    if own not in FAMILIES:
        raise InvalidAdapter(
            f"AdapterHub's format is not served on {own} models such as {base.name}, but on {', '.join(FAMILIES)}."
        )
    return FAMILIES[own]


def _plain_names(folder: HubFolder, head: heads.SavedHead | None, family: Family) -> dict[str, Tensor]:
    """Without the backbone's prefix, which depends on the class that was trained."""
    prefix = re.compile(rf"^\w+\.(?={re.escape(family.blocks)}\.)")
    plain = dict(head.tensors) if head else {}
    for key, tensor in folder.tensors.items():
        name = _OLD_HOLDERS.sub("adapters", prefix.sub("", key))
        if name in plain:
            raise InvalidAdapter(f"The files hold two tensors for {name[:200]}.")
        plain[name] = tensor
    return plain


def _methods(folder: HubFolder) -> Iterator[Settings]:
    """One method's settings, or each of a union's."""
    whole = Settings(folder.config["config"], CONFIG)
    parts = [whole.values]
    if whole.values.get("architecture") == "union":
        whole.check({"architecture", "configs"}, {})
        if not 0 < len(parts := whole.get("configs", list)) <= _MAX_UNION:
            raise whole.invalid("configs")
    for part in parts:
        settings = Settings(part, CONFIG)
        architecture = settings.get("architecture", str, type(None), default=None)
        if architecture not in (None, "lora"):
            raise settings.refusal(
                "architecture", _OTHER_ARCHITECTURES.get(architecture, repr(architecture[:80]))
            )
        yield Settings(_upgraded(settings.values, folder) if part is whole.values else part, CONFIG)


def _upgraded(settings: dict[str, Any], folder: HubFolder) -> dict[str, Any]:
    """What the library makes of an older version's settings, outside a union."""
    settings, outer = dict(settings), folder.config
    if "version" not in outer and settings.get("non_linearity") in ("gelu", "gelu_orig"):
        settings["non_linearity"] = "gelu_new" if settings["non_linearity"] == "gelu" else "gelu"
    if settings.get("architecture") == "lora" and _BEFORE_1_1.match(str(outer.get("version"))):
        settings["alpha"] = settings.get("r", 8)  # Those versions trained with no scaling.
    if outer.get("type") == "text_task" and not any("invertible_" in key for key in folder.tensors):
        settings |= dict.fromkeys(bottlenecks.INVERTIBLE)  # They named one, and had none.
    return settings


def _describe_classifier(
    adapter: Adapter,
    head: heads.SavedHead,
    draft: Draft,
    labels: Sequence[str] | None,
    model_config: dict[str, Any],
) -> None:
    traits, classes = adapter.traits, len(adapter.head_layers[-1].weights["weight"])
    traits.head = head.kind
    if labels is None and head.labels and head.kind != SPAN_FINDER:
        traits.labels = classifier.checked_labels(head.labels, classes, HEAD_CONFIG)
    else:
        traits.labels, notice = classifier.choose_labels(draft.base, head.kind, classes, labels, model_config)
        draft.notices += [notice] if notice else []
    if head.kind == SEQUENCE_CLASSIFIER:  # The library's loss says which. A config.json may say otherwise.
        usual = "multi_label_classification" if head.multi_label else "regression" if classes == 1 else None
        stated = {"problem_type": model_config.get("problem_type") or usual}
        traits.problem_type = classifier.problem_type(draft.base, head.kind, stated)

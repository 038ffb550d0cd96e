"""A folder of files to an adapter that answers as it does in the library that saved it, or a refusal that says why."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loramux.adapter_names import CONFIG, MODEL_CONFIG
from loramux.adapters import classifier, files, keys, methods
from loramux.adapters.adapter import Adapter, is_finite
from loramux.adapters.adapterhub.folder import HubFolder, is_adapterhub, read_folder
from loramux.adapters.adapterhub.reader import read_adapter
from loramux.adapters.assemble import assemble
from loramux.adapters.blueprint import CLASSIFIERS, SEQUENCE_CLASSIFIER, SPAN_FINDER, Blueprint, HeadPlan
from loramux.adapters.config import AdapterConfig
from loramux.adapters.draft import Draft
from loramux.adapters.saved_layers import read_saved_layers
from loramux.adapters.settings import read_settings
from loramux.errors import InvalidAdapter
from loramux.model_files.reading import read_json


@dataclass
class Loaded:
    adapter: Adapter
    method: str
    notices: list[str]
    # What was read, for writing it back:
    draft: Draft
    tensors: dict[str, Tensor]
    model_config: dict[str, Any]
    hub_folder: HubFolder | None = None  # None if it is in PEFT's format


def load_adapter(
    folder: Path, base: Blueprint, max_rank: int, task: str | None = None, labels: Sequence[str] | None = None
) -> Loaded:
    settings, model_config = read_json(folder / CONFIG), read_json(folder / MODEL_CONFIG)
    if is_adapterhub(settings):
        hub_folder = read_folder(folder)
        adapter, method, draft = read_adapter(hub_folder, base, max_rank, labels, model_config)
        loaded = Loaded(adapter, method, _notices(draft, []), draft, {}, model_config, hub_folder)
    else:
        loaded = _load_peft(folder, AdapterConfig(settings), model_config, base, max_rank, task, labels)
    traits = loaded.adapter.traits
    if labels is not None and not traits.head:
        raise InvalidAdapter("`labels` were given, but the adapter has no classifier.")
    if _does_nothing(loaded):
        loaded.notices.append(
            "The adapter's own weights have no effect: they are as they were before training."
        )

    base_rows = base.backbone[base.embeddings[0]].inputs
    read_settings(folder, base, model_config, traits)
    tokens = (traits.vocabulary or base.vocabulary).tokenizer.get_vocab_size()
    if traits.embedding_rows and traits.embedding_rows > max(tokens, base_rows) and not traits.vocabulary:
        loaded.notices.append(
            f"The adapter has embeddings for {traits.embedding_rows} tokens, but no tokenizer that adds any. "
            "If you added tokens, save the tokenizer beside the adapter."
        )
    return loaded


def _load_peft(
    folder: Path,
    config: AdapterConfig,
    model_config: dict[str, Any],
    base: Blueprint,
    max_rank: int,
    task: str | None,
    labels: Sequence[str] | None,
) -> Loaded:
    peft_type = config.get("peft_type", str)
    if not peft_type:
        raise InvalidAdapter(
            f"{CONFIG} is missing, or has neither PEFT's `peft_type` nor AdapterHub's `config`: this is not a PEFT "
            "adapter or an AdapterHub one."
        )
    method = methods.find(peft_type)
    config.refuse_unknown(method.SETTINGS)
    tensors, shadowed = keys.plain_names(files.read_tensors(folder), base.embeddings)
    head = classifier.choose_head(base, config, tensors, task)

    draft = Draft(base, {head: base.heads[head]} if head else _usable_heads(base), config, tensors, max_rank)
    read_saved_layers(draft)
    method_tensors = draft.remaining
    method.read(draft)
    draft.refuse_unused()
    if not method_tensors:
        raise InvalidAdapter(
            f"The file holds no {peft_type} tensors. A merged model is served as a base instead."
        )
    if head:
        classifier.refuse_untrained(draft, head)

    notices = _notices(draft, shadowed)
    adapter = assemble(draft, head)
    if not all(map(is_finite, adapter.tensors())):
        raise InvalidAdapter("Once scaled, the adapter's weights hold NaN or Inf. Check `lora_alpha`.")

    traits = adapter.traits
    if head:
        classes = len(adapter.overrides[base.heads[head].projection].parameters["weight"])
        traits.labels, notice = classifier.choose_labels(base, head, classes, labels, model_config)
        traits.problem_type = classifier.problem_type(base, head, model_config)
        # PEFT's wrapper for question answering drops them, in training too.
        traits.reads_segments = config.get("task_type", str) != CLASSIFIERS[SPAN_FINDER][0]
        notices += [notice] if notice else []
    return Loaded(adapter, peft_type.upper(), notices, draft, tensors, model_config)


def _usable_heads(base: Blueprint) -> dict[str, HeadPlan]:
    """An adapter with no classifier may still have adapted the pooler, as part of the backbone that it saw."""
    heads = {kind: base.heads[kind] for kind in base.own_heads}
    if SEQUENCE_CLASSIFIER in base.heads and SEQUENCE_CLASSIFIER not in heads:
        head = base.heads[SEQUENCE_CLASSIFIER]
        pooler = {name: layer for name, layer in head.layers.items() if name.startswith(base.prefix)}
        heads[SEQUENCE_CLASSIFIER] = HeadPlan(pooler, head.projection, head.untrained, {})
    return heads


def _notices(draft: Draft, shadowed: list[str]) -> list[str]:
    notices = list(draft.notices)
    trained_on = draft.config.get("base_model_name_or_path", str)
    if trained_on and _short_name(trained_on) != _short_name(draft.base.name):
        notices.append(
            f"The adapter names {trained_on[:200]!r} as its base, and will run on {draft.base.name}. The shapes "
            "fit; make sure that the weights are the same."
        )
    if shadowed:
        notices.append(
            f"{len(shadowed)} tensors such as {shadowed[0][:200]} are frozen copies that PEFT never runs."
        )
    return notices


def _short_name(model: str) -> str:
    return model.rstrip("/").rsplit("/", 1)[-1].lower()


def _does_nothing(loaded: Loaded) -> bool:
    draft = loaded.draft
    changes = [bool(bottleneck.weights["up"].any()) for bottleneck in loaded.adapter.bottlenecks]
    for override in draft.overrides.values():
        if override.down is not None and override.up is not None:
            changes.append(bool(override.up.any() and override.down.any()))
        changes += [
            not scale.allclose(torch.ones(()))
            for scale in (override.in_scale, override.out_scale)
            if scale is not None
        ]
    return draft.prompt is None and draft.prefix is None and not any(changes)

"""A folder of PEFT files to an adapter that answers as PEFT would, or a refusal that says why."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loramux.adapter_names import CONFIG, MODEL_CONFIG
from loramux.adapters import classifier, files, keys, methods
from loramux.adapters.adapter import Adapter, is_finite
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


def load_adapter(
    folder: Path, base: Blueprint, max_rank: int, task: str | None = None, labels: Sequence[str] | None = None
) -> Loaded:
    config = AdapterConfig(read_json(folder / CONFIG))
    peft_type = config.get("peft_type", str)
    if not peft_type:
        raise InvalidAdapter(f"{CONFIG} is missing or has no `peft_type`: this is not a PEFT adapter.")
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

    model_config = read_json(folder / MODEL_CONFIG)
    traits = adapter.traits
    if head:
        classes = len(adapter.overrides[base.heads[head].projection].parameters["weight"])
        traits.labels, notice = classifier.choose_labels(base, head, classes, labels, model_config)
        traits.problem_type = classifier.problem_type(base, head, model_config)
        # PEFT's wrapper for question answering drops them, in training too.
        traits.reads_segments = config.get("task_type", str) != CLASSIFIERS[SPAN_FINDER][0]
        notices += [notice] if notice else []
    elif labels is not None:
        raise InvalidAdapter("`labels` were given, but the adapter has no classifier.")

    base_rows = base.backbone[base.embeddings[0]].inputs
    read_settings(folder, base, model_config, traits)
    tokens = (traits.vocabulary or base.vocabulary).tokenizer.get_vocab_size()
    if traits.embedding_rows and traits.embedding_rows > max(tokens, base_rows) and not traits.vocabulary:
        notices.append(
            f"The adapter has embeddings for {traits.embedding_rows} tokens, but no tokenizer that adds any. "
            "If you added tokens, save the tokenizer beside the adapter."
        )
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
    if _does_nothing(draft):
        notices.append("The adapter's own weights have no effect: they are as they were before training.")
    return notices


def _short_name(model: str) -> str:
    return model.rstrip("/").rsplit("/", 1)[-1].lower()


def _does_nothing(draft: Draft) -> bool:
    changes = []
    for override in draft.overrides.values():
        if override.down is not None and override.up is not None:
            changes.append(bool(override.up.any() and override.down.any()))
        changes += [
            not scale.allclose(torch.ones(()))
            for scale in (override.in_scale, override.out_scale)
            if scale is not None
        ]
    return draft.prompt is None and draft.prefix is None and not any(changes)

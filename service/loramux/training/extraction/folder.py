"""Writes the changes as PEFT would have saved them, with the fine-tune's settings beside them."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from loramux.adapter_names import CONFIG, EMBEDDING_FILES, WEIGHTS
from loramux.adapters import files
from loramux.adapters.keys import PEFT_PREFIX
from loramux.datafiles.rows import Notify
from loramux.engine.models import pretrained
from loramux.errors import InvalidAdapter, InvalidInput
from loramux.model_files import generation
from loramux.model_files.reading import read_json
from loramux.training.extraction.changes import Changes
from loramux.training.extraction.factors import Factors
from loramux.training.extraction.pair import Pair, unrelated
from loramux.training.methods import PEFT_TASK_TYPES

# Question answering has none, because PEFT's wrapper for it drops the segment ids that the fine-tune reads.
_TASK_TYPES: dict[Any, str | None] = {**PEFT_TASK_TYPES, "feature-extraction": "FEATURE_EXTRACTION"}


def write_settings(pair: Pair, folder: Path, notify: Notify) -> None:
    """The labels, the tokenizer, and the generation and sentence-transformers settings."""
    tuned = pair.tuned
    tuned.config.to_json_file(folder / transformers.CONFIG_NAME, use_diff=False)
    pair.tokenizer.save_pretrained(folder)
    _check_tokenizer(pair, folder)
    files.copy_present(tuned.folder, folder, EMBEDDING_FILES)
    by_task = [getattr(source.config, "task_specific_params", None) for source in (tuned, pair.base)]
    if tuned.config.is_encoder_decoder and by_task[0] != by_task[1]:
        notify(f"The `task_specific_params` of {tuned.name}, such as prefixes, give way to the base's.")
    if pair.network.model.can_generate():
        # Older checkpoints keep them in config.json.
        saved = read_json(tuned.folder / generation.FILE) or read_json(
            tuned.folder / transformers.CONFIG_NAME
        )
        settings = generation.read_settings(saved)
        (folder / generation.FILE).write_text(json.dumps(settings, indent=2) + "\n")
        try:
            generation.check_supported(
                settings, settings.get("do_sample", False), settings.get("num_beams", 1) > 1
            )
        except InvalidAdapter as reason:
            notify(f"Before uploading, edit the adapter's {generation.FILE}. {reason}")


def write_weights(pair: Pair, changes: Changes, factors: Mapping[str, Factors], folder: Path) -> int:
    """Returns the count of parameters."""
    factors = factors or _no_change(pair)
    usual_rank = statistics.mode(own.rank for own in factors.values())
    tensors: dict[str, Tensor] = {}
    for layer, own in factors.items():
        is_table = layer in pair.network.token_tables
        down, up = (
            ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        )
        # PEFT multiplies by alpha over the layer's rank. One alpha for all halves the patterns to match.
        scale = (own.rank / usual_rank) ** 0.5
        tensors |= {f"{layer}.{down}": own.down * scale, f"{layer}.{up}": own.up * scale}
    for name, weight in changes.whole.items():
        layer, _, role = name.rpartition(".")
        tensors[f"{layer}.base_layer.{role}" if layer in factors else name] = weight
    for layer, rows in changes.rows.items():
        tensors[f"{layer}.token_adapter.trainable_tokens_delta"] = pair.network.weights[f"{layer}.weight"][
            rows
        ]
    # safetensors refuses tensors that share memory, as tied ones do.
    copies = {PEFT_PREFIX + name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, folder / WEIGHTS, metadata={"format": "pt"})
    settings = _config(pair, changes, factors, usual_rank)
    (folder / CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n")
    return sum(tensor.numel() for tensor in tensors.values())


def _config(pair: Pair, changes: Changes, factors: Mapping[str, Factors], usual_rank: int) -> dict[str, Any]:
    model_class, base = type(pair.network.model), pair.base
    copied = tuple(f"{module}." for module in changes.copied_modules)
    config = peft.LoraConfig(
        base_model_name_or_path=base.name if base.checkpoint.commit else str(base.folder.resolve()),
        task_type=_TASK_TYPES.get(pair.task),
        auto_mapping={"base_model_class": model_class.__name__, "parent_library": model_class.__module__},
        inference_mode=True,
        r=usual_rank,
        lora_alpha=usual_rank,
        rank_pattern={layer: own.rank for layer, own in factors.items() if own.rank != usual_rank},
        target_modules=list(factors),
        fan_in_fan_out=any(isinstance(pair.network.layers[layer], Conv1D) for layer in factors),
        bias="all"
        if any(n.endswith(".bias") and not n.startswith(copied) for n in changes.whole)
        else "none",
        modules_to_save=changes.copied_modules or None,
        trainable_token_indices=changes.rows or None,
    )
    return config.to_dict()


def _no_change(pair: Pair) -> dict[str, Factors]:
    """A LoRA adapter must have a target, though only a head or the biases were trained."""
    layer = pair.network.linear[0]
    outputs, inputs = pair.network.weights[f"{layer}.weight"].shape
    if isinstance(pair.network.layers[layer], Conv1D):
        outputs, inputs = inputs, outputs
    return {layer: Factors(torch.zeros(1, inputs).half(), torch.zeros(outputs, 1).half(), torch.zeros(1), 0)}


def _check_tokenizer(pair: Pair, folder: Path) -> None:
    """As the server will, at upload."""
    vocabulary, tokenizers = pretrained.load_tokenizer(pair.base.checkpoint, pair.base.config)
    known, added = vocabulary.tokenizer.get_vocab(), pair.tokenizer.get_added_vocab()
    if any(known.get(piece) != id for piece, id in pair.tokenizer.get_vocab().items() if piece not in added):
        raise unrelated(pair.tuned, pair.base, "its tokenizer has another vocabulary")
    try:
        tokenizers.read(folder, pair.tuned.config.vocab_size, None)
    except InvalidAdapter as reason:
        raise InvalidInput(f"An adapter cannot have the tokenizer of {pair.tuned.name}. {reason}") from None

"""Writes base plus adapter as a plain checkpoint, and checks that it answers as the two did."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from loramux.adapter_names import CHAT_TEMPLATE, CONFIG, EMBEDDING_FILES, MODEL_CONFIG, TOOL_TEMPLATE
from loramux.adapters.adapterhub.folder import is_adapterhub
from loramux.adapters.files import copy_present, read_tensors
from loramux.adapters.keys import plain_names
from loramux.datafiles.examples import LabelledTask
from loramux.datafiles.rows import Notify
from loramux.errors import InvalidAdapter, InvalidInput
from loramux.model_files import generation
from loramux.model_files.reading import read_json, read_text
from loramux.training.bases import load_base, load_config, load_tokenizer
from loramux.training.methods import PEFT_TASK_TYPES

Tensors = dict[str, torch.Tensor]

_TASKS_BY_CLASS_ENDING: dict[str, LabelledTask] = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForMaskedLM": "fill-mask",
}
_HEAD = re.compile(r"(classifier(\.out_proj)?|score)\.weight")
_TOKEN_TABLE = re.compile(r"(.*\.)?(word_embeddings|tok_embeddings|embed_tokens|wte|shared)\.weight")
_WRAPPERS = re.compile(r"_orig_mod\.|\.(default|modules_to_save)(?=\.|$)")  # PEFT adds its own when it loads
_PROBE = "The quick brown fox jumps over the lazy dog."
_TOLERANCE = 1e-3  # of the largest logit; rounding stays far below it, and a lost tensor goes far above


def merge(
    folder: Path,
    base: str,
    out: Path,
    task: LabelledTask | None,
    labels: Sequence[str] | None,
    notify: Notify,
) -> str:
    """`folder` holds the adapter's own files. Returns the checkpoint's architecture."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InvalidInput(f"--out {out} is already there, and is not an empty folder.")
    settings = read_json(folder / CONFIG)
    if is_adapterhub(settings):
        raise _unmergeable(settings["config"])
    tensors = read_tensors(folder)
    named = plain_names(tensors)[0]
    config = load_config(base)
    task = _task(settings, named, config, task)
    if task.endswith("classification"):
        _configure_head(config, named, labels, read_json(folder / MODEL_CONFIG), notify)
    elif labels is not None:
        raise InvalidInput("--labels were given, but the adapter has no classifier.")

    tokenizer = _tokenizer(folder, base)
    if task == "text-classification":  # as the server chooses it
        own = tokenizer.pad_token != load_tokenizer(base).pad_token
        usual = tokenizer.pad_token_id if own else config.pad_token_id
        config.pad_token_id = read_json(folder / MODEL_CONFIG).get("pad_token_id", usual)
    loaded = load_base(base, config, task)
    if random := sorted(loaded.untrained - named.keys()):
        raise InvalidAdapter(f"Neither the adapter nor {base} holds {random[0]}, so answers would be random.")
    rows = max((len(tensor) for name, tensor in named.items() if _TOKEN_TABLE.fullmatch(name)), default=0)
    if rows and rows != config.vocab_size:
        loaded.model.resize_token_embeddings(rows, mean_resizing=False)
    model = _with_adapter(loaded.model, settings, tensors, task, base)
    expected = _logits(model, tokenizer)
    model = _merged(model)

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        staged, model_class = Path(scratch, "merged"), type(model)
        model.save_pretrained(staged)
        tokenizer.save_pretrained(staged)
        copy_present(folder, staged, EMBEDDING_FILES)
        if defaults := generation.read_settings(read_json(folder / generation.FILE)):
            merged = generation.overlay(read_json(staged / generation.FILE), defaults)
            (staged / generation.FILE).write_text(json.dumps(merged, indent=2) + "\n")
        del model, loaded  # so that two copies are never in memory
        actual = _logits(model_class.from_pretrained(staged, dtype=torch.float32), tokenizer)
        if not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise InvalidAdapter(
                f"A plain {model_class.__name__} cannot hold this adapter: it would answer differently."
            )
        out.mkdir(exist_ok=True)
        for file in staged.iterdir():
            file.replace(out / file.name)
    return model_class.__name__


def _unmergeable(method: object) -> InvalidAdapter:
    """`method` is an AdapterHub adapter's settings."""
    if isinstance(method, dict) and method.get("architecture") == "lora":
        return InvalidAdapter(
            "This LoRA is in AdapterHub's format, and only PEFT's is merged here. Use the `adapters` library's "
            "`merge_adapter`."
        )
    return InvalidAdapter(
        "This AdapterHub adapter adds layers of its own to the model, such as Houlsby's or Pfeiffer's non-linear "
        "bottlenecks, and no plain checkpoint can hold those. Serve it as an adapter."
    )


def _task(
    settings: Mapping[str, Any], named: Tensors, config: Any, given: LabelledTask | None
) -> LabelledTask:
    task_type = settings.get("task_type")
    class_name = str((settings.get("auto_mapping") or {}).get("base_model_class"))
    by_type = [task for task, name in PEFT_TASK_TYPES.items() if name and name == task_type]
    by_class = [task for ending, task in _TASKS_BY_CLASS_ENDING.items() if class_name.endswith(ending)]
    if said := by_type or by_class:
        if given and given not in said:
            raise InvalidInput(f"The adapter is for {said[0]}, not {given}.")
        return said[0]
    if given:
        return given
    if task_type:
        raise InvalidAdapter(
            f"Adapters for {task_type} cannot be merged here. Use PEFT's `merge_and_unload`."
        )
    if any(map(_HEAD.fullmatch, named)):
        raise InvalidAdapter("The adapter has a head and names no task. Say which with --task.")
    if config.is_encoder_decoder:
        return "summarization"
    return "fill-mask" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "text-generation"


def _configure_head(
    config: Any, named: Tensors, labels: Sequence[str] | None, saved: Mapping[str, Any], notify: Notify
) -> None:
    count = next((len(tensor) for name, tensor in named.items() if _HEAD.fullmatch(name)), config.num_labels)
    if labels is None and isinstance(by_id := saved.get("id2label"), dict):
        if by_id.keys() != set(map(str, range(len(by_id)))):
            raise InvalidAdapter("`id2label` in config.json must number its labels from 0, with no gaps.")
        labels = [str(by_id[str(index)]) for index in range(len(by_id))]
    if labels is None:
        config.num_labels = count  # which keeps a fine-tuned base's names, if there are as many
        notify(f"The adapter has no label names, so they begin {config.id2label[0]}. --labels names them.")
    elif len(set(labels)) != len(labels) or len(labels) != count:
        raise InvalidInput(f"The head has {count} classes, and {len(set(labels))} distinct labels are named.")
    else:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = saved.get("problem_type", config.problem_type)


def _tokenizer(folder: Path, base: str) -> Any:
    has_own = (folder / "tokenizer.json").exists() and (folder / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(str(folder) if has_own else base)
    if (folder / CHAT_TEMPLATE).exists():
        tokenizer.chat_template = read_text(folder / CHAT_TEMPLATE)
        if (folder / TOOL_TEMPLATE).exists():
            tool_use = read_text(folder / TOOL_TEMPLATE)
            tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": tool_use}
    return tokenizer


def _with_adapter(
    model: Any, settings: Mapping[str, Any], tensors: Tensors, task: LabelledTask, base: str
) -> Any:
    tensors = {
        _WRAPPERS.sub("", name): tensor for name, tensor in tensors.items() if ".original_module." not in name
    }
    # PEFT fails on a module that is listed but was not saved, and on a null pattern.
    whole = {
        name for name in settings.get("modules_to_save") or [] if any(f"{name}." in key for key in tensors)
    }
    fields = {
        name: value for name, value in settings.items() if value is not None or not name.endswith("_pattern")
    }
    fields |= {
        "modules_to_save": sorted(whole) or None,
        "task_type": PEFT_TASK_TYPES[task],
        "inference_mode": True,
    }
    for name in ("init_lora_weights", "init_ia3_weights"):
        if fields.get(name) is False:  # a target with no tensors must do nothing
            fields[name] = True
    for name in tensors:
        twin = name.replace("_B", "_A") if re.search(r"lora_(embedding_)?B(\.weight)?$", name) else name
        if twin not in tensors:  # PEFT would leave it random
            raise InvalidAdapter(f"The adapter has {name} and lacks {twin}.")
    try:
        config = peft.PeftConfig.from_peft_type(**fields)
        if config.is_prompt_learning:
            raise InvalidAdapter(
                f"{settings['peft_type']} adds virtual tokens, which no plain checkpoint can hold."
            )
        model = peft.get_peft_model(model, config)
        unused = peft.set_peft_model_state_dict(model, tensors).unexpected_keys
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InvalidAdapter(f"PEFT cannot load the adapter on {base}: {cause}") from error
    if unused:
        raise InvalidAdapter(
            f"{len(unused)} of the adapter's tensors fit no layer of {base}, such as {unused[0]}."
        )
    return model


def _merged(model: Any) -> Any:
    """Where the output head shares the token table, a change to one must not reach the other."""
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and id(layer.weight) in tables:
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    try:
        model = model.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError) as error:
        raise InvalidAdapter(f"PEFT cannot merge the adapter: {error}") from error
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and was_tied:
        model.config.tie_word_embeddings = head.weight.equal(table.weight)
        if model.config.tie_word_embeddings:
            head.weight = table.weight
        elif head.bias is not None:  # BERT ties this too
            head.bias = torch.nn.Parameter(head.bias.detach().clone())
    return model


def _logits(model: Any, tokenizer: Any) -> torch.Tensor:
    ids = tokenizer(_PROBE, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        return model.eval()(
            input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
        ).logits

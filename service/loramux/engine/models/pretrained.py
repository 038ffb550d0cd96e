"""A checkpoint's files, read by transformers. Code that comes with a checkpoint never runs."""

import copy
import importlib
import warnings
from typing import Any

import torch
import transformers

from loramux.adapters.tokenizer import AdapterTokenizers
from loramux.engine.models import multimodal, prequantized
from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine.models.families import TRANSLATION_FAMILIES, Shape, decoder_start
from loramux.engine.models.layers import is_plain_linear
from loramux.engine.quant import formats
from loramux.errors import StartupError
from loramux.model_files import generation
from loramux.model_files.reading import read_json
from loramux.model_files.tokenizer import vocabulary_of
from loramux.text.marian import marian_vocabulary
from loramux.text.templates import TrustedTemplate
from loramux.text.vocabulary import Vocabulary


def load_config(checkpoint: Checkpoint, model: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    saved = read_json(checkpoint.path / "config.json")
    if saved.get("auto_map") and saved.get("model_type") not in transformers.CONFIG_MAPPING:
        raise StartupError(f"{model} needs code of its own (`trust_remote_code`), which is never run.")
    prequantized.check_settings(saved, model)
    return multimodal.text_config(
        transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
    )


def stored_quantization(config: Any) -> str | None:
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return None
    if stored.get("quant_method") in formats.METHODS:
        return stored["quant_method"]
    return "nf4" if stored.get("load_in_4bit") else "int8"


def load_model(model_class: Any, checkpoint: Checkpoint, config: Any, **options: Any) -> tuple[Any, Any]:
    """The model on the CPU, and transformers' report of the weights that it did not find."""
    config = copy.deepcopy(config)  # Loading changes it.
    if multimodal.is_inner(config):
        options["key_mapping"] = multimodal.TEXT_MODEL_KEYS
    if stored_quantization(config) in formats.METHODS:
        return prequantized.load_model(model_class, checkpoint, config, **options)
    if stored_quantization(config):
        importlib.import_module("loramux.engine.quant.nf4")  # before transformers imports bitsandbytes
        config.quantization_config["llm_int8_skip_modules"] = _float_layers(model_class, checkpoint, config)
        options["device_map"] = "cpu"
    return model_class.from_pretrained(
        checkpoint.path, config=config, dtype="auto", output_loading_info=True, **options
    )


def _float_layers(model_class: Any, checkpoint: Checkpoint, config: Any) -> list[str]:
    """Those that a bitsandbytes checkpoint holds unquantized, or not at all, as with another task's head."""
    with torch.device("meta"):
        empty = getattr(model_class, "from_config", model_class)(copy.deepcopy(config))
    prefix = f"{empty.base_model_prefix}."
    quantized = {
        multimodal.text_model_key(key)
        .removeprefix(prefix)
        .removesuffix(".SCB")
        .removesuffix(".weight.absmax")
        for file in checkpoint.weight_files
        for key in transformers.modeling_utils.load_state_dict(str(file), map_location="meta")
    }
    return [
        name
        for name, module in empty.named_modules()
        if is_plain_linear(module) and name.removeprefix(prefix) not in quantized
    ]


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> tuple[Vocabulary, AdapterTokenizers]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # Marian's never uses it.
        loaded = transformers.AutoTokenizer.from_pretrained(checkpoint.path, trust_remote_code=False)
    named = _saved_settings(checkpoint).get("eos_token_id"), getattr(config, "eos_token_id", None)
    ends = next((ids for ids in named if ids is not None), loaded.eos_token_id)
    if config.model_type == "marian":
        if loaded.separate_vocabs or not config.share_encoder_decoder_embeddings:
            raise StartupError(
                f"{checkpoint.path} has one vocabulary for each language, which is not served."
            )
        marian = marian_vocabulary(loaded, frozenset(generation.as_list(ends)))
        return marian, AdapterTokenizers(marian, loaded, config)
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"{checkpoint.path} has a tokenizer that the tokenizers library cannot run.")
    if loaded.backend_tokenizer.get_vocab_size() <= len(loaded.all_special_ids) + 1:
        raise StartupError(f"{checkpoint.path} has no tokenizer files. Save the tokenizer beside the model.")
    template = None
    if loaded.chat_template:
        template = TrustedTemplate(loaded.get_chat_template(), loaded.get_chat_template(tools=[]), loaded)
    vocabulary = vocabulary_of(loaded, generation.as_list(ends), template)
    return vocabulary, AdapterTokenizers(vocabulary, loaded, config)


def generation_settings(checkpoint: Checkpoint, config: Any, shape: Shape) -> dict[str, generation.Settings]:
    """By the task names of an encoder-decoder's config. The key "" has those for any other task."""
    if shape is Shape.ENCODER:
        return {}
    general = generation.read_settings(_saved_settings(checkpoint))
    if shape is Shape.DECODER:
        return {"": general}
    saved = read_json(checkpoint.path / "config.json")
    prefix, by_task = saved.get("prefix"), saved.get("task_specific_params") or {}
    if config.model_type in TRANSLATION_FAMILIES:
        by_task = by_task or {"translation": {}}
    general = {"decoder_start_token_id": decoder_start(config), "prefix": prefix} | general
    return {"": general} | {
        task: generation.overlay(general, generation.read_settings(own, "config.json"))
        | {"prefix": own.get("prefix", prefix)}
        for task, own in by_task.items()
    }


def _saved_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older checkpoints keep them in config.json."""
    return read_json(checkpoint.path / generation.FILE) or read_json(checkpoint.path / "config.json")

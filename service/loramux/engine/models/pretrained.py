"""A checkpoint's files, read by transformers. Code that comes with a checkpoint never runs."""

import copy
import functools
import importlib
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer

from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine.models.families import decoder_start
from loramux.engine.models.layers import is_plain_linear
from loramux.errors import StartupError
from loramux.saved_json import read_saved_json
from loramux.text.vocabulary import Vocabulary


class LoadedTokenizer(NamedTuple):
    vocabulary: Vocabulary
    limit: int  # tokens; huge if the files state none


def load_config(checkpoint: Checkpoint, model: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    saved = read_saved_json(checkpoint.path / "config.json")
    if saved.get("auto_map") and saved.get("model_type") not in transformers.CONFIG_MAPPING:
        raise StartupError(f"{model} needs code of its own (`trust_remote_code`), which is never run.")
    method = (saved.get("quantization_config") or {}).get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise StartupError(f"{model} is quantized with {method}. Serve its float or bitsandbytes checkpoint.")
    return transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)


def stored_quantization(config: Any) -> str | None:
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return None
    return "nf4" if stored.get("load_in_4bit") else "int8"


def load_model(model_class: Any, checkpoint: Checkpoint, config: Any, **options: Any) -> tuple[Any, Any]:
    """The model on the CPU, and transformers' report of the weights that it did not find."""
    config = copy.deepcopy(config)  # Loading changes it.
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
        key.removeprefix(prefix).removesuffix(".SCB").removesuffix(".weight.absmax")
        for file in checkpoint.weight_files
        for key in transformers.modeling_utils.load_state_dict(str(file), map_location="meta")
    }
    return [
        name
        for name, module in empty.named_modules()
        if is_plain_linear(module) and name.removeprefix(prefix) not in quantized
    ]


def load_tokenizer(checkpoint: Checkpoint, config: Any) -> LoadedTokenizer:
    loaded = transformers.AutoTokenizer.from_pretrained(checkpoint.path, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"{checkpoint.path} has a tokenizer that the tokenizers library cannot run.")
    tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    if tokenizer.get_vocab_size() <= len(loaded.all_special_ids) + 1:
        raise StartupError(f"{checkpoint.path} has no tokenizer files. Save the tokenizer beside the model.")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    ends = _general_settings(checkpoint).get("eos_token_id", getattr(config, "eos_token_id", None))
    ends = loaded.eos_token_id if ends is None else ends
    source = loaded.get_chat_template() if loaded.chat_template else None
    template = functools.partial(loaded.apply_chat_template, tokenize=False, add_generation_prompt=True)
    vocabulary = Vocabulary(
        tokenizer,
        {role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        frozenset(ends if isinstance(ends, list) else [] if ends is None else [ends]),
        template if source else None,
        source,
    )
    return LoadedTokenizer(vocabulary, int(loaded.model_max_length))


def generation_settings(checkpoint: Checkpoint, config: Any) -> dict[str, dict[str, Any]]:
    """An encoder-decoder's, by the task names of its config. The key "" has those for any other task."""
    general = {"decoder_start_token_id": decoder_start(config)} | _general_settings(checkpoint)
    by_task = read_saved_json(checkpoint.path / "config.json").get("task_specific_params") or {}
    return {"": general} | {task: general | settings for task, settings in by_task.items()}


def _general_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older checkpoints keep them in config.json."""
    saved = read_saved_json(checkpoint.path / "generation_config.json") or read_saved_json(
        checkpoint.path / "config.json"
    )
    return {name: value for name, value in saved.items() if value is not None}

"""Loads a base with the head that a task needs."""

import importlib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from loramux.datafiles.examples import LabelledTask
from loramux.errors import InvalidInput, UnsupportedTask
from loramux.training.settings import Quantization

AUTO_CLASSES: dict[LabelledTask, str] = {
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "fill-mask": "AutoModelForMaskedLM",
    "text-generation": "AutoModelForCausalLM",
    "summarization": "AutoModelForSeq2SeqLM",
    "translation": "AutoModelForSeq2SeqLM",
}
_IN_A_BLOCK = re.compile(r".*\.\d+\.(.+)")  # bert.encoder.layer.3.(attention.self.query)


@dataclass(frozen=True, slots=True)
class LoadedBase:
    model: Any
    untrained: set[str]  # parameters that the checkpoint lacks, so they are random


def load_config(base: str) -> Any:
    with _naming_the_base(base):
        return transformers.AutoConfig.from_pretrained(base)


def load_tokenizer(base: str) -> Any:
    with _naming_the_base(base):
        return transformers.AutoTokenizer.from_pretrained(base)


def load_base(base: str, config: Any, task: LabelledTask, quantization: Quantization = "none") -> LoadedBase:
    auto_class = getattr(transformers, AUTO_CLASSES[task])
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    # transformers would build a causal BERT, or half a BART, that no server could use.
    if type(config) not in auto_class._model_mapping or (task == "text-generation" and is_encoder):
        raise UnsupportedTask(f"{base} is a {config.model_type} model, which cannot do {task}.")

    importlib.import_module("loramux.engine.quant.nf4")  # before PEFT or transformers imports bitsandbytes
    options: dict[str, Any] = {"dtype": torch.float32}
    if quantization == "nf4":
        with torch.device("meta"):
            outline = auto_class.from_config(config)
        options = _nf4_options(outline)
    with _naming_the_base(base):
        model, report = auto_class.from_pretrained(
            base, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    for module in model.modules():
        # In evaluation bitsandbytes repacks its weights for these CPUs, and they then pass no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return LoadedBase(model, set(report["missing_keys"]) | {name for name, *_ in report["mismatched_keys"]})


def block_layers(model: Any) -> dict[str, Any]:
    """The linear layers of the transformer blocks, by their name within a block."""
    matches = ((_IN_A_BLOCK.fullmatch(name), layer) for name, layer in _linear_layers(model))
    return {match[1]: layer for match, layer in matches if match}


def window_of(config: Any) -> float:
    """The most tokens that the base takes. RoBERTa's positions begin after its padding index."""
    with torch.device("meta"):
        embeddings = getattr(transformers.AutoModel.from_config(config), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return getattr(config, "max_position_embeddings", math.inf) - (0 if padding is None else padding + 1)


def has_fast_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _nf4_options(outline: Any) -> dict[str, Any]:
    dtype = torch.bfloat16 if has_fast_bf16() else torch.float32
    heads = [name for name, _ in _linear_layers(outline) if not _IN_A_BLOCK.fullmatch(name)]
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=heads,
    )
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    return {"quantization_config": quantization, "device_map": {"": device}, "dtype": torch.float32}


def _linear_layers(model: Any) -> list[tuple[str, Any]]:
    return [
        (name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D)
    ]


@contextmanager
def _naming_the_base(base: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInput(
            f"Cannot load the base {base!r}, which must be a Hub id or a folder: {cause}"
        ) from error

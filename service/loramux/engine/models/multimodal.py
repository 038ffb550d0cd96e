"""The text model inside a checkpoint that also reads images. Only its weights are loaded."""

import copy
from typing import Any

from loramux.adapters.keys import in_text_model

# Given no image, these compute what their text model does. Others, such as PaliGemma, do not.
_FAMILIES = ("gemma3", "mistral3", "qwen3_5")
_OUTER_SETTINGS = ("architectures", "dtype", "eos_token_id", "id2label", "label2id", "problem_type",
                   "quantization_config", "tie_word_embeddings")  # fmt: skip
# From the names in a checkpoint, as transformers 4 and 5 write them.
TEXT_MODEL_KEYS = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


def text_config(config: Any) -> Any:
    """Any other config is returned as it is."""
    if config.model_type not in _FAMILIES:
        return config
    inner = copy.deepcopy(config.get_text_config())
    for name in _OUTER_SETTINGS:
        if (value := getattr(config, name, None)) is not None:
            setattr(inner, name, value)
    inner.outer_model_type = config.model_type
    return inner


def is_inner(config: Any) -> bool:
    return hasattr(config, "outer_model_type")


def text_model_key(key: str) -> str:
    return in_text_model(key) or key

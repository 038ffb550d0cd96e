"""What a checkpoint's config says about how to run it."""

import enum
from collections.abc import Sequence
from typing import Any

import transformers

from loramux.errors import StartupError

# Other encoder-decoders need language codes or decoding rules of their own, and would answer wrongly without them.
ENCODER_DECODER_FAMILIES = ("t5", "mt5", "bart", "mbart", "marian", "m2m_100")  # The last is NLLB's.
TRANSLATION_FAMILIES = ("marian", "m2m_100")  # They do nothing else.
_USUAL_WINDOW = 512  # for a family with relative positions that states no limit


class Shape(enum.Enum):
    ENCODER = enum.auto()
    DECODER = enum.auto()
    ENCODER_DECODER = enum.auto()


def shape_of(config: Any, model: str) -> Shape:
    family = config.model_type
    if getattr(config, "is_encoder_decoder", False) or family in ENCODER_DECODER_FAMILIES:
        if family not in ENCODER_DECODER_FAMILIES:
            served = ", ".join(ENCODER_DECODER_FAMILIES)
            raise StartupError(f"{model} is a {family} model. The encoder-decoders served are {served}.")
        return Shape.ENCODER_DECODER
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return Shape.ENCODER
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config() is config:
        if not hasattr(config, "num_attention_heads"):
            raise StartupError(f"{model} is a {family} model, and decoders with no attention are not served.")
        return Shape.DECODER
    raise StartupError(f"{model} is a {family} model, which is not a text-only encoder or decoder.")


def window_of(config: Any, tokenizer_limit: int, padding_position: int | None, packed: bool) -> int:
    window = getattr(config, "max_position_embeddings", None) or getattr(config, "n_positions", None)
    if window is None or window < 0:
        return tokenizer_limit if tokenizer_limit < 1 << 24 else _USUAL_WINDOW
    if packed:  # Its KV pages and its prefix cache hold one set of angles.
        window = short_rope_window(config) or window
    return int(window if padding_position is None else window - padding_position - 1)


def short_rope_window(config: Any) -> int | None:
    """With longrope, a sequence that is longer than this has other rotary angles at all of its positions."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def kv_shape_of(config: Any) -> tuple[int, int, int]:
    """Layers, key heads and head size; of the decoder, if there is an encoder too."""

    def first(*names: str) -> Any:
        return next((value for name in names if (value := getattr(config, name, None))), None)

    heads = first("decoder_attention_heads", "num_attention_heads")
    layers = first("decoder_layers", "num_decoder_layers", "num_hidden_layers")
    return (
        layers,
        first("num_key_value_heads") or heads,
        first("head_dim", "d_kv") or config.hidden_size // heads,
    )


def decoder_start(config: Any) -> int:
    """The token that an encoder-decoder's answer is begun with."""
    start = getattr(config, "decoder_start_token_id", None)
    return config.pad_token_id if start is None else start


def pooled_row(config: Any, shape: Shape, ids: Sequence[int], pad_id: int | None = None) -> int | None:
    """The row that transformers' classifier reads, or None if it reads the mean of all. `pad_id` is an adapter's."""
    if shape is Shape.DECODER:
        pad_id = config.pad_token_id if pad_id is None else pad_id
        return max((row for row, id in enumerate(ids) if id != pad_id), default=0)
    if shape is Shape.ENCODER_DECODER:
        return max((row for row, id in enumerate(ids) if id == config.eos_token_id), default=len(ids) - 1)
    return None if getattr(config, "classifier_pooling", None) == "mean" else 0

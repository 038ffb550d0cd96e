"""Loading a checkpoint as a base: a quantized trunk, its heads and its tokenizer."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from loramux.adapters import blueprint as kinds
from loramux.adapters.blueprint import Blueprint, HeadPlan
from loramux.engine import families, pretrained
from loramux.engine.checkpoint import Checkpoint
from loramux.engine.families import Shape
from loramux.engine.heads import Head, load_heads
from loramux.engine.layers.backend import Backend
from loramux.engine.layers.convert import describe_layer, weight_bytes
from loramux.engine.padded.trunk import PaddedTrunk
from loramux.engine.resources import check_room_for_weights
from loramux.engine.sample_text import SAMPLE_TEXT
from loramux.engine.settings import EngineSettings
from loramux.engine.trunk import PackedTrunk, Trunk
from loramux.errors import StartupError
from loramux.tasks.pooling import Pooling, read_pooling


@dataclass
class Base:
    trunk: Trunk
    heads: dict[str, Head]
    blueprint: Blueprint
    quantization: str
    pooling: Pooling | None  # None if it gives no embeddings
    generation_settings: dict[str, dict[str, Any]] | None  # an encoder-decoder's

    @property
    def backend(self) -> Backend:
        return self.trunk.backend

    @property
    def weight_bytes(self) -> int:
        heads = [layer for head in self.heads.values() for layer in head.layers.values()]
        return weight_bytes([*self.trunk.layers.values(), *heads])


def load_base(checkpoint: Checkpoint, settings: EngineSettings, backend: Backend) -> Base:
    config = pretrained.load_config(checkpoint, settings.model)
    shape = families.shape_of(config, settings.model)
    quantization = _choose_quantization(settings, config, backend)
    vocabulary, tokenizer_limit = pretrained.load_tokenizer(checkpoint, config)

    model, report = pretrained.load_model(transformers.AutoModel, checkpoint, config)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise StartupError(f"{settings.model} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # It runs with the heads, on pooled rows only.
    digest = kinds.table_digest(model.get_input_embeddings().weight)
    packed = config.model_type in families.PACKED_FAMILIES
    trunk = (PackedTrunk if packed else PaddedTrunk)(model, shape, quantization, backend)

    window = families.window_of(config, tokenizer_limit, trunk.padding_position)
    text = vocabulary.encode(SAMPLE_TEXT).ids[: min(window, 1024) - vocabulary.frame_size()]
    sample = trunk.calibrate(vocabulary.frame(text).ids)
    short_texts = [vocabulary.frame(text[:length]).ids for length in (7, 12, 9)]
    error = trunk.prepare(short_texts)
    exact = quantization != "int8" and backend.dtype == torch.float32
    if not error < (1e-3 if exact else 0.1):  # Rounding to 8 or 16 bits magnifies the last digit's noise.
        raise StartupError(f"{settings.model} answers differently in a batch than alone, by {error:.2g}.")

    heads = load_heads(checkpoint, config, trunk, quantization, sample, short_texts[0])
    table = trunk.embedding.weight
    embeddings = tuple(
        name for name, layer in trunk.layers.items() if getattr(layer, "weight", None) is table
    )
    digests = dict.fromkeys(embeddings, digest) | {
        head.projection: head.table_digest for head in heads.values() if head.table_digest
    }
    takes_prompt = packed or shape is Shape.ENCODER_DECODER
    blueprint = Blueprint(
        name=settings.model,
        prefix=f"{model.base_model_prefix}.",
        trunk={name: describe_layer(trunk.layers[name]) for name in (*trunk.adaptable, *embeddings)},
        heads={kind: _describe_head(head) for kind, head in heads.items()},
        embeddings=embeddings,
        tied=len(set(digests.values())) == 1 and getattr(config, "tie_word_embeddings", False),
        table_digests=digests,
        kv_shape=families.kv_shape_of(config) if takes_prompt and trunk.cache_keyword else None,
        takes_prompt=takes_prompt,
        encoder_decoder=shape is Shape.ENCODER_DECODER,
        window=window,
        vocabulary=vocabulary,
        labels=tuple(str(config.id2label[index]) for index in range(config.num_labels)),
        problem_type=config.problem_type,
    )
    if shape is Shape.ENCODER_DECODER:
        generation = pretrained.generation_settings(checkpoint, config)
        return Base(trunk, heads, blueprint, quantization, None, generation)
    pooling = read_pooling(checkpoint.path, shape is Shape.DECODER, tokenizer_limit)
    return Base(trunk, heads, blueprint, quantization, pooling, None)


def _choose_quantization(settings: EngineSettings, config: Any, backend: Backend) -> str:
    quantization: str = settings.quantization
    if quantization == "auto":
        quantization = pretrained.stored_quantization(config) or "int8"
    with torch.device("meta"):
        empty = transformers.AutoModel.from_config(config, trust_remote_code=False)
    check_room_for_weights(settings, quantization, empty, backend)
    return quantization


def _describe_head(head: Head) -> HeadPlan:
    layers = {name: describe_layer(layer) for name, layer in head.layers.items()}
    return HeadPlan(layers, head.projection, head.untrained, head.aliases)

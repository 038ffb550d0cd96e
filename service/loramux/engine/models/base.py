"""Loading a checkpoint as a base: a quantized backbone, its heads and its tokenizer."""

import logging
import math
from dataclasses import dataclass

import torch
import transformers

from loramux.adapters import blueprint as kinds
from loramux.adapters.blueprint import Blueprint, HeadPlan
from loramux.engine.backend import Backend, choose_backend
from loramux.engine.batch import BatchFormat
from loramux.engine.models import families, multimodal, pretrained
from loramux.engine.models.backbone import Backbone
from loramux.engine.models.blocks import PACKED_FAMILIES
from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine.models.cohorts import PaddedBackbone
from loramux.engine.models.convert import describe_layer, weight_bytes
from loramux.engine.models.families import Shape
from loramux.engine.models.heads import Head, load_heads
from loramux.engine.models.packed import PackedBackbone
from loramux.engine.models.sample_text import SAMPLE_TEXT
from loramux.engine.parallel.group import ALONE, Group
from loramux.engine.quant import formats
from loramux.engine.resources import choose_quantization, keep_quantization
from loramux.engine_settings import EngineSettings
from loramux.errors import InvalidModelFile, StartupError
from loramux.model_files.generation import Settings
from loramux.model_files.pooling import Pooling, read_pooling
from loramux.model_files.reranking import Reranking, read_reranking

logger = logging.getLogger(__name__)

_MARIANS_POSITIONS = ("encoder.embed_positions.", "decoder.embed_positions.")  # sinusoids, computed at load


@dataclass
class Base:
    backbone: Backbone
    heads: dict[str, Head]
    blueprint: Blueprint
    quantization: str
    pooling: Pooling | None  # None if it gives no embeddings
    reranking: Reranking
    generation_settings: dict[str, Settings]  # as `TaskModel.generation_settings`

    @property
    def backend(self) -> Backend:
        return self.backbone.backend

    @property
    def packed(self) -> bool:
        return isinstance(self.backbone, PackedBackbone)

    def batch_format(self, page_tokens: int) -> BatchFormat:
        shape, language_model = self.backbone.shape, self.heads.get(kinds.LANGUAGE_MODEL)
        return BatchFormat(
            page_tokens=page_tokens if self.packed and shape is Shape.DECODER else 0,
            vocabulary=language_model.outputs(None) if language_model else 0,
            padded=not self.packed,
            encoder_decoder=shape is Shape.ENCODER_DECODER,
            padding_position=self.backbone.padding_position,
        )

    def check_graphs(self) -> None:
        """The check at load, again on the steps that were captured since."""
        if isinstance(self.backbone, PackedBackbone):
            _require_close(self.backbone.batch_error(), self.blueprint.name, self.quantization, self.backend)

    @property
    def weight_bytes(self) -> int:
        heads = [layer for head in self.heads.values() for layer in head.layers.values()]
        return weight_bytes([*self.backbone.model.modules(), *heads])


def load_base(checkpoint: Checkpoint, settings: EngineSettings, group: Group = ALONE) -> Base:
    """With a group, it loads this worker's shard, and only the leader's has heads."""
    config = pretrained.load_config(checkpoint, settings.model)
    shape = families.shape_of(config, settings.model)
    backend = choose_backend(settings, config.model_type, group)
    packed = config.model_type in PACKED_FAMILIES
    with torch.device("meta"):
        empty = transformers.AutoModel.from_config(config, trust_remote_code=False)
    stored = pretrained.stored_quantization(config)
    if stored in formats.METHODS:
        quantization = keep_quantization(settings, stored, checkpoint.weight_files, backend)
    else:
        quantization = choose_quantization(
            settings, stored, empty, packed and shape is Shape.DECODER, backend
        )
    vocabulary, tokenizers = pretrained.load_tokenizer(checkpoint, config)

    model, report = pretrained.load_model(transformers.AutoModel, checkpoint, config)
    unsaved = ("pooler.", *(_MARIANS_POSITIONS if config.model_type == "marian" else ()))
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unsaved)):
        raise StartupError(f"{settings.model} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # It runs with the heads, on pooled rows only.
    digest = kinds.table_digest(model.get_input_embeddings().weight)
    backbone = (PackedBackbone if packed else PaddedBackbone)(model, shape, quantization, backend)

    window = families.window_of(config, vocabulary.max_length, backbone.padding_position, packed)
    text = vocabulary.encode(SAMPLE_TEXT).ids[: min(window, 1024) - vocabulary.frame_size()]
    short_texts = [vocabulary.frame(text[:length]).ids for length in (7, 12, 9)]
    try:
        sample = backbone.calibrate(vocabulary.frame(text).ids)
        error = backbone.prepare(short_texts)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as cause:
        raise StartupError(
            f"{settings.model} is a {config.model_type} model, which is not served: its layers do not run quantized "
            f"and in a shared batch ({type(cause).__name__})."
        ) from cause
    _require_close(error, settings.model, quantization, backend)

    heads = (
        {} if group.rank else load_heads(checkpoint, config, backbone, quantization, sample, short_texts[0])
    )
    table = backbone.embedding.weight
    embeddings = tuple(
        name for name, layer in backbone.layers.items() if getattr(layer, "weight", None) is table
    )
    digests = dict.fromkeys(embeddings, digest) | {
        head.projection: head.table_digest for head in heads.values() if head.table_digest
    }
    takes_prompt = packed or (
        shape is Shape.ENCODER_DECODER and config.model_type not in families.TRANSLATION_FAMILIES
    )
    blueprint = Blueprint(
        name=settings.model,
        config=config,
        prefix=f"{model.base_model_prefix}.",
        backbone={name: describe_layer(backbone.layers[name]) for name in (*backbone.adaptable, *embeddings)},
        heads={kind: _describe_head(head) for kind, head in heads.items()},
        embeddings=embeddings,
        tied=len(set(digests.values())) == 1 and getattr(config, "tie_word_embeddings", False),
        table_digests=digests,
        kv_shape=families.kv_shape_of(config) if takes_prompt and backbone.cache_keyword else None,
        takes_prompt=takes_prompt,
        encoder_decoder=shape is Shape.ENCODER_DECODER,
        window=window,
        hidden_size=config.hidden_size,
        vocabulary=vocabulary,
        tokenizers=tokenizers,
        labels=tuple(str(config.id2label[index]) for index in range(config.num_labels)),
        problem_type=config.problem_type,
        inner_text_model=multimodal.is_inner(config),
    )
    pooling = _pooling(checkpoint, blueprint, shape)
    reranking = read_reranking(checkpoint.path) or Reranking()
    generation = pretrained.generation_settings(checkpoint, config, shape)
    return Base(backbone, heads, blueprint, quantization, pooling, reranking, generation)


def _pooling(checkpoint: Checkpoint, blueprint: Blueprint, shape: Shape) -> Pooling | None:
    if shape is Shape.ENCODER_DECODER:
        return None
    try:
        pooling = read_pooling(checkpoint.path, blueprint.hidden_size, blueprint.vocabulary.max_length)
    except InvalidModelFile as reason:
        logger.warning("%s does not serve feature-extraction. %s", blueprint.name, reason)
        return None
    return pooling or Pooling(["lasttoken" if shape is Shape.DECODER else "mean"], blueprint.hidden_size)


def _require_close(error: float, name: str, quantization: str, backend: Backend) -> None:
    exact = quantization != "int8" and backend.dtype == torch.float32
    if error == math.inf and backend.dtype == torch.float16:
        raise StartupError(f"{name} overflows in float16. Set `dtype` to bfloat16 or float32.")
    if not error < (1e-3 if exact else 0.1):  # Rounding to 8 or 16 bits magnifies the last digit's noise.
        raise StartupError(f"{name} answers differently in a batch than alone, by {error:.2g}.")


def _describe_head(head: Head) -> HeadPlan:
    layers = {name: describe_layer(layer) for name, layer in head.layers.items()}
    return HeadPlan(layers, head.projection, head.untrained, head.aliases, head.declares_ties)

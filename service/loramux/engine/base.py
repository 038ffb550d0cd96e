"""Loading a checkpoint as a base: a quantized trunk, its heads and its tokenizer."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from loramux.adapters import blueprint as kinds
from loramux.adapters.blueprint import Blueprint, HeadPlan
from loramux.engine.checkpoint import Checkpoint
from loramux.engine.heads import Head, head_kinds, load_head
from loramux.engine.layers.attention import IMPLEMENTATION, KvStore
from loramux.engine.layers.backend import Backend
from loramux.engine.layers.convert import describe_layer, weight_bytes
from loramux.engine.resources import check_room_for_weights
from loramux.engine.sample_text import SAMPLE_TEXT
from loramux.engine.settings import EngineSettings
from loramux.engine.trunk import Piece, Trunk
from loramux.errors import StartupError
from loramux.text.vocabulary import Vocabulary

# A short check cannot see a limit that a family puts only in its attention mask, so the list is closed.
PACKED_FAMILIES = frozenset(
    {"bert", "distilbert", "roberta", "xlm-roberta", "albert", "modernbert",
     "gpt2", "llama", "mistral", "qwen2", "qwen3"}
)  # fmt: skip


@dataclass
class Base:
    trunk: Trunk
    heads: dict[str, Head]
    blueprint: Blueprint
    causal: bool
    quantization: str

    @property
    def backend(self) -> Backend:
        return self.trunk.backend

    @property
    def weight_bytes(self) -> int:
        heads = [layer for head in self.heads.values() for layer in head.layers.values()]
        return weight_bytes([*self.trunk.layers.values(), *heads])


def load_base(checkpoint: Checkpoint, settings: EngineSettings, backend: Backend) -> Base:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
    if config.model_type not in PACKED_FAMILIES:
        raise StartupError(f"{settings.model} is a {config.model_type} model, and that family is not served.")
    causal = type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(
        config, "is_decoder", False
    )
    quantization = _choose_quantization(settings, config, backend)
    vocabulary = _load_vocabulary(checkpoint, config)

    model, report = transformers.AutoModel.from_pretrained(
        checkpoint.path, config=config, dtype="auto", output_loading_info=True
    )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise StartupError(f"{settings.model} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # It runs with the heads, on pooled rows only.
    digest = kinds.table_digest(model.get_input_embeddings().weight)
    trunk = Trunk(model, quantization, backend)

    window = _window(config, trunk)
    sample_ids = vocabulary.frame(vocabulary.encode(SAMPLE_TEXT).ids[: window - vocabulary.frame_size()]).ids
    sample = model(inputs_embeds=trunk.embedding(backend.integers([sample_ids])))[0][0]  # This quantizes it.
    loaded = {
        kind: load_head(kind, checkpoint, config, sample, quantization, backend, trunk.embedding.weight)
        for kind in head_kinds(config, causal)
    }
    heads = {kind: head for kind, head in loaded.items() if head}
    embeddings = tuple(name for name, layer in trunk.layers.items() if layer is trunk.embedding)
    digests = dict.fromkeys(embeddings, digest) | {
        h.projection: h.table_digest for h in heads.values() if h.table_digest
    }
    blueprint = Blueprint(
        name=settings.model,
        prefix=f"{model.base_model_prefix}.",
        trunk={name: describe_layer(layer) for name, layer in trunk.layers.items()},
        heads={kind: _describe_head(head) for kind, head in heads.items()},
        embeddings=embeddings,
        tied=len(set(digests.values())) == 1 and getattr(config, "tie_word_embeddings", False),
        table_digests=digests,
        kv_shape=_kv_shape(config) if trunk.takes_cache else None,
        takes_prompt=True,
        window=window,
        vocabulary=vocabulary,
        labels=tuple(str(config.id2label[index]) for index in range(config.num_labels)),
        problem_type=config.problem_type,
    )
    base = Base(trunk, heads, blueprint, causal, quantization)
    _switch_to_packing(base, sample_ids)
    return base


def _choose_quantization(settings: EngineSettings, config: Any, backend: Backend) -> str:
    quantization = "int8" if settings.quantization == "auto" else settings.quantization
    with torch.device("meta"):
        empty = transformers.AutoModel.from_config(config, trust_remote_code=False)
    check_room_for_weights(settings, quantization, empty, backend)
    return quantization


def _load_vocabulary(checkpoint: Checkpoint, config: Any) -> Vocabulary:
    loaded = transformers.AutoTokenizer.from_pretrained(checkpoint.path, trust_remote_code=False)
    tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    if tokenizer.get_vocab_size() <= len(loaded.all_special_ids):
        raise StartupError(f"{checkpoint.path} has no tokenizer files. Save the tokenizer beside the model.")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    has_settings = (checkpoint.path / "generation_config.json").exists()
    settings = transformers.GenerationConfig.from_pretrained(checkpoint.path) if has_settings else config
    ends = getattr(settings, "eos_token_id", None)
    ends = loaded.eos_token_id if ends is None else ends
    source = loaded.get_chat_template() if loaded.chat_template else None
    template = functools.partial(loaded.apply_chat_template, tokenize=False, add_generation_prompt=True)
    return Vocabulary(
        tokenizer,
        {role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        frozenset(ends if isinstance(ends, list) else [] if ends is None else [ends]),
        template if source else None,
        source,
    )


def _window(config: Any, trunk: Trunk) -> int:
    window = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if (
        rope.get("rope_type") == "longrope"
    ):  # Past this, the longest sequence would change its neighbours' angles.
        window = rope.get("original_max_position_embeddings", window)
    return int(window if trunk.padding_position is None else window - trunk.padding_position - 1)


def _kv_shape(config: Any) -> tuple[int, int, int]:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or heads, size


def _describe_head(head: Head) -> HeadPlan:
    layers = {name: describe_layer(layer) for name, layer in head.layers.items()}
    return HeadPlan(layers, head.projection, head.untrained, head.aliases)


def _switch_to_packing(base: Base, sample_ids: list[int]) -> None:
    """Proves on the way that two texts packed together get what each gets alone from stock attention."""
    trunk, backend = base.trunk, base.backend
    texts = [sample_ids[:9], sample_ids[:14]]
    alone = torch.cat(
        [trunk.model(inputs_embeds=trunk.embedding(backend.integers([ids])))[0][0] for ids in texts]
    )
    trunk.model.set_attn_implementation(IMPLEMENTATION)
    kv_shape = base.blueprint.kv_shape
    store = KvStore(kv_shape, len(texts), 256, backend) if base.causal and kv_shape else None
    packed = trunk([Piece(ids, pages=[page]) for page, ids in enumerate(texts)], store)
    if backend.device.type != "meta":
        exact = base.quantization != "int8" and backend.dtype == torch.float32
        error = float((packed - alone).float().norm() / alone.float().norm())
        if not error < (1e-3 if exact else 0.1):  # Rounding to 8 or 16 bits magnifies the last digit's noise.
            raise StartupError(
                f"{base.blueprint.name} answers differently in a packed batch, by {error:.2g}."
            )

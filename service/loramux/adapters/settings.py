"""What the files beside an adapter's weights say: its tokenizer, its generation defaults and its pooling."""

from pathlib import Path
from typing import Any

from loramux.adapter_names import MODEL_CONFIG
from loramux.adapters.adapter import Traits
from loramux.adapters.blueprint import LANGUAGE_MODEL, Blueprint
from loramux.errors import InvalidAdapter
from loramux.model_files import generation
from loramux.model_files.keys import invalid
from loramux.model_files.pooling import read_pooling
from loramux.model_files.reading import read_json
from loramux.model_files.reranking import read_reranking

# These are looked up at every token.
_MAX_END_TOKENS = 16
_MAX_BAD_WORD_TOKENS = 1024
_MAX_DENSE_BYTES = 32 << 20  # They stay in host memory, beside the adapter cache.


def read_settings(folder: Path, base: Blueprint, model_config: dict[str, Any], traits: Traits) -> None:
    """Fills in `traits`. An adapter with a classifier neither writes nor embeds."""
    rows = traits.embedding_rows or base.backbone[base.embeddings[0]].inputs
    if not traits.head and LANGUAGE_MODEL in base.own_heads:
        traits.generation = _generation(folder, rows)
    ends = traits.generation.get("eos_token_id")
    traits.vocabulary = base.tokenizers.read(
        folder, rows, None if ends is None else frozenset(generation.as_list(ends))
    )
    traits.pad_id = _pad_id(base, model_config, traits)
    traits.reranking = read_reranking(folder)
    if not traits.head and not base.encoder_decoder:
        vocabulary = traits.vocabulary or base.vocabulary
        if sum(file.stat().st_size for file in folder.glob("*_Dense/*")) > _MAX_DENSE_BYTES:
            raise InvalidAdapter(f"The adapter's Dense modules take more than {_MAX_DENSE_BYTES >> 20} MiB.")
        traits.pooling = read_pooling(folder, base.hidden_size, vocabulary.max_length)
        if traits.pooling and traits.pooling.messages and not vocabulary.chat_template:
            raise InvalidAdapter(
                "The sentence-transformers files ask for a chat template, and there is none."
            )


def _generation(folder: Path, rows: int) -> dict[str, Any]:
    settings = generation.read_settings(read_json(folder / generation.FILE))
    beams = settings.get("num_beams", 1) > 1
    generation.check_supported(settings, settings.get("do_sample", False), beams)
    for name in ("eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id"):
        ids = generation.as_list(settings.get(name))
        if len(ids) > _MAX_END_TOKENS or any(id >= rows for id in ids):
            raise invalid(name, settings[name], generation.FILE)
    lengths = {name: len(settings.get(name, ())) for name in ("suppress_tokens", "begin_suppress_tokens")}
    lengths["bad_words_ids"] = sum(map(len, settings.get("bad_words_ids", ())))
    for name, length in lengths.items():
        if length > (limit := _MAX_BAD_WORD_TOKENS if name == "bad_words_ids" else rows):
            raise InvalidAdapter(
                f"`{name}` in {generation.FILE} has {length} tokens, and the limit is {limit}."
            )
    return settings


def _pad_id(base: Blueprint, model_config: dict[str, Any], traits: Traits) -> int | None:
    """Training in batches needs the model's pad token to be the tokenizer's, so either file may name it."""
    if (saved := model_config.get("pad_token_id")) is not None:
        if type(saved) is not int:
            raise invalid("pad_token_id", saved, MODEL_CONFIG)
        return saved
    own = traits.vocabulary or base.vocabulary
    pad = own.special_tokens.get("pad_token")
    return (
        own.tokenizer.token_to_id(pad)
        if pad and pad != base.vocabulary.special_tokens.get("pad_token")
        else None
    )

"""An adapter's added tokens, end token and chat template.

Only those are taken from its tokenizer files. The rest of a tokenizer holds regular expressions, which a tenant
does not get to run; it must equal the base's.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from loramux.adapters import files
from loramux.errors import InvalidAdapter, InvalidInput
from loramux.text.sandbox import SandboxedTemplate
from loramux.text.vocabulary import Vocabulary

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_MAX_TOKEN_CHARACTERS = 1000


def read_vocabulary(folder: Path, base: Vocabulary, embedding_rows: int) -> Vocabulary | None:
    """None if the files change nothing."""
    settings = files.read_json(folder / "special_tokens_map.json") | files.read_json(
        folder / "tokenizer_config.json"
    )
    try:
        added = _added_tokens(folder, settings, base.tokenizer)
        source = _template_source(folder, settings) or base.chat_template_source
        named = {role: _content(settings[role]) for role in _ROLES if settings.get(role)}
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise InvalidAdapter("The adapter's tokenizer files are damaged. Save the tokenizer again.") from None

    special_tokens = base.special_tokens | named
    own_end = special_tokens.get("eos_token") != base.special_tokens.get("eos_token")
    if not added and not own_end and source == base.chat_template_source:
        return None
    tokenizer = _extended(base.tokenizer, added, embedding_rows) if added else base.tokenizer
    end_id = tokenizer.token_to_id(special_tokens["eos_token"]) if own_end else None
    template = SandboxedTemplate(source, special_tokens) if source else None
    end_ids = base.end_ids if end_id is None else base.end_ids | {end_id}
    return Vocabulary(tokenizer, special_tokens, end_ids, template, source)


def try_template(vocabulary: Vocabulary) -> None:
    if vocabulary.chat_template:
        try:
            vocabulary.chat_template([{"role": "user", "content": "Hello"}])
        except InvalidInput as error:
            if "TemplateError:" not in str(error):  # A template may itself refuse this conversation.
                raise InvalidAdapter(str(error)) from None


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / files.CHAT_TEMPLATE).exists():
        return files.read_text(folder / files.CHAT_TEMPLATE).replace("\r\n", "\n")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {item["name"]: item["template"] for item in template}["default"]
    return template and str(template)


def _added_tokens(folder: Path, settings: dict[str, Any], base: Tokenizer) -> dict[int, dict[str, Any]]:
    listed = {
        int(id): {"content": text} for text, id in files.read_json(folder / "added_tokens.json").items()
    }
    listed |= {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
    if saved := files.read_json(folder / "tokenizer.json"):
        listed |= {int(token["id"]): token for token in saved.get("added_tokens") or []}
        vocabulary = saved["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram: (piece, score) pairs
            vocabulary = {piece: id for id, (piece, _) in enumerate(vocabulary)}
        known = base.get_vocab(with_added_tokens=True)
        if any(known.get(piece) != id for piece, id in vocabulary.items() if id not in listed):
            raise InvalidAdapter(
                "The adapter's tokenizer.json has another vocabulary than the base's. Tokens may be added, but "
                "not changed. Was the adapter trained on another base?"
            )
    return {
        id: {"content": _content(token)}
        | {option: bool(token[option]) for option in _TOKEN_OPTIONS if option in token}
        for id, token in sorted(listed.items())
        if base.token_to_id(_content(token)) != id
    }


def _extended(base: Tokenizer, added: dict[int, dict[str, Any]], embedding_rows: int) -> Tokenizer:
    tokenizer = Tokenizer.from_str(base.to_str())
    for id, token in added.items():
        if not 0 <= id < embedding_rows or len(token["content"]) > _MAX_TOKEN_CHARACTERS:
            raise InvalidAdapter(
                f"The added token {json.dumps(token['content'][:40])} has no embedding. Resize the model's "
                "embeddings before training, and save with `save_embedding_layers=True`."
            )
    tokenizer.add_tokens([AddedToken(**token) for token in added.values()])
    for id, token in added.items():
        if tokenizer.token_to_id(token["content"]) != id:
            raise InvalidAdapter(
                f"The added token {json.dumps(token['content'][:40])} has id {id}, which does not follow the base's."
            )
    return tokenizer

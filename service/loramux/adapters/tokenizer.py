"""An adapter's own tokenizer, as `AutoTokenizer` loads it from the adapter's folder.

transformers is given only the keys that are known, and a tenant does not get to run regular expressions.
"""

import dataclasses
import inspect
import json
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from loramux.adapter_names import CHAT_TEMPLATE, TOKENIZER_FILES, TOOL_TEMPLATE
from loramux.adapters import files
from loramux.errors import InvalidAdapter, InvalidInput
from loramux.model_files.keys import invalid, unsupported
from loramux.model_files.reading import read_json, read_text
from loramux.model_files.tokenizer import KEYS, vocabulary_of
from loramux.text.marian import MarianVocabulary
from loramux.text.templates import SandboxedTemplate
from loramux.text.vocabulary import Vocabulary

_WHOLE, _SETTINGS, _ROLES, _ADDED, *_ = TOKENIZER_FILES
_MAX_TOKEN_CHARACTERS = 1000
_MAX_SPECIAL_TOKENS = 20_000  # transformers takes time in their square
_MAX_STEP_CHARACTERS = 2000
_REMEMBERED = 16  # Adapters often bring the same files, and loading them takes up to seconds.
# The steps of a tokenizer that take time and space in proportion to the text, whatever their settings.
_PLAIN_STEPS = {
    "BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Prepend", "Strip", "StripAccents",
    "BertPreTokenizer", "ByteLevel", "Digits", "Metaspace", "Punctuation", "Whitespace", "WhitespaceSplit",
    "BertProcessing", "RobertaProcessing", "TemplateProcessing", "BPEDecoder", "ByteFallback", "Fuse", "WordPiece",
}  # fmt: skip
_SPACE_STEPS = [{"type": "Replace", "pattern": {"String": old}, "content": new} for old, new in (" ▁", "▁ ")]


class AdapterTokenizers:
    """One for each base. `loaded` and `config` are the base's own, from transformers."""

    def __init__(self, base: Vocabulary, loaded: Any, config: Any) -> None:
        self._base, self._loaded, self._config = base, loaded, config
        self._remembered: OrderedDict[tuple, Vocabulary | None] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, folder: Path, embedding_rows: int, end_ids: frozenset[int] | None) -> Vocabulary | None:
        """None if nothing differs from the base's. `end_ids` are those of the adapter's generation settings."""
        key = files.digest(folder, TOKENIZER_FILES), embedding_rows, end_ids
        with self._lock:
            if key in self._remembered:
                self._remembered.move_to_end(key)
                return self._remembered[key]
        vocabulary = self._read(folder, embedding_rows, end_ids)
        with self._lock:
            self._remembered[key] = vocabulary
            if len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)
        return vocabulary

    def _read(self, folder: Path, embedding_rows: int, end_ids: frozenset[int] | None) -> Vocabulary | None:
        base = own = self._base
        try:
            sources = _template_sources(folder)
            if isinstance(base, MarianVocabulary):
                own = _marian(folder, base)
            elif any((folder / name).exists() for name in (_WHOLE, _SETTINGS, _ROLES, _ADDED)):
                _check_tokens(folder, base.tokenizer, embedding_rows)
                own = vocabulary_of(self._load(folder), base.end_ids, base.chat_template)
                own.tokenizer = _checked(own.tokenizer, base.tokenizer, embedding_rows)
                if own.tokenizer is not base.tokenizer and not own.frames_each_text_once():
                    raise unsupported("post_processor", _WHOLE, "It must hold each text once.")
        except InvalidAdapter:
            raise
        except Exception:  # The tokenizers library raises plain `Exception`s.
            raise InvalidAdapter(
                "The adapter's tokenizer files are damaged. Save the tokenizer again."
            ) from None

        if end_ids is None:
            end, end_ids = own.special_tokens.get("eos_token"), base.end_ids
            id = (
                own.tokenizer.token_to_id(end)
                if end and end != base.special_tokens.get("eos_token")
                else None
            )
            end_ids |= set() if id is None else {id}
        template = base.chat_template
        base_sources = (template.source, template.tool_source) if template else None
        sources = sources or base_sources
        if sources and (sources, own.special_tokens) != (base_sources, base.special_tokens):
            template = SandboxedTemplate(*sources, own.special_tokens)
        own = dataclasses.replace(own, end_ids=end_ids, chat_template=template)
        return None if own == base else own

    def _load(self, folder: Path) -> Any:
        with tempfile.TemporaryDirectory() as name:
            work, options = Path(name), {}
            settings, roles = (_allowed(read_json(folder / file), file) for file in (_SETTINGS, _ROLES))
            if not (folder / _WHOLE).exists():
                # transformers reads these two only without a tokenizer.json, and the base's will be there.
                options = {
                    key: settings[key] for key in ("add_bos_token", "add_eos_token") if key in settings
                }
            if not (folder / _WHOLE).exists() or not (folder / _SETTINGS).exists():
                self._loaded.save_pretrained(work)
                settings = read_json(work / _SETTINGS) | roles | settings
            (work / _SETTINGS).write_text(json.dumps(settings))
            (work / _ROLES).write_text(json.dumps(roles))
            for file in (_WHOLE, _ADDED):
                if (folder / file).exists():
                    (work / file).write_text(read_text(folder / file), encoding="utf-8")
            return transformers.AutoTokenizer.from_pretrained(
                work, config=self._config, trust_remote_code=False, local_files_only=True, **options
            )


def try_template(vocabulary: Vocabulary) -> None:
    if isinstance(vocabulary.chat_template, SandboxedTemplate):
        try:
            vocabulary.chat_template([{"role": "user", "content": "Hello"}])
        except InvalidInput as error:
            if "TemplateError:" not in str(error):  # A template may itself refuse this conversation.
                raise InvalidAdapter(str(error)) from None


def _marian(folder: Path, base: MarianVocabulary) -> Vocabulary:
    """Its SentencePiece files are not uploaded, so an adapter has the base's tokens, with settings of its own."""
    settings = read_json(folder / _SETTINGS)
    KEYS.check(settings, _SETTINGS)
    listed = (token["content"] for token in (settings.get("added_tokens_decoder") or {}).values())
    for token in (*listed, *read_json(folder / _ADDED)):
        if base.tokenizer.token_to_id(token) is None:
            raise InvalidAdapter(
                f"The added token {json.dumps(token[:40])} is not supported on a Marian base."
            )
    if not (limit := int(settings.get("model_max_length") or base.max_length)) >= 1:
        raise invalid("model_max_length", limit, _SETTINGS)
    side = settings.get("truncation_side")
    return dataclasses.replace(base, max_length=limit, cuts_left=side == "left" if side else base.cuts_left)


def _template_sources(folder: Path) -> tuple[str, str] | None:
    """The default template, and the one for chats with tools."""
    named = {
        name: read_text(folder / file).replace("\r\n", "\n")
        for name, file in (("default", CHAT_TEMPLATE), ("tool_use", TOOL_TEMPLATE))
        if (folder / file).exists()
    }
    if "default" not in named and (saved := read_json(folder / _SETTINGS).get("chat_template")):
        listed = saved if isinstance(saved, list) else [{"name": "default", "template": saved}]
        named = {item["name"]: str(item["template"]) for item in listed} | named
    return (named["default"], named.get("tool_use", named["default"])) if named else None


def _allowed(settings: dict[str, Any], file: str) -> dict[str, Any]:
    KEYS.check(settings, file)
    allowed = {
        key: value for key, value in settings.items() if key in KEYS.honoured or key.endswith("_token")
    }
    if name := settings.get("tokenizer_class"):
        kind = getattr(transformers, name.removesuffix("Fast"), None)
        if name.startswith("PreTrainedTokenizer"):
            kind = transformers.PreTrainedTokenizerFast
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedTokenizerFast)):
            raise unsupported("tokenizer_class", file, "Only transformers' own fast tokenizers are.")
        # A class of a family that `KEYS` does not cover may have settings of its own.
        for key, parameter in inspect.signature(kind).parameters.items():
            if key in settings.keys() - allowed.keys() - KEYS.known and settings[key] != parameter.default:
                if not isinstance(settings[key], bool):
                    raise unsupported(key, file)
                allowed[key] = settings[key]
    lists = (allowed.get(key) or () for key in ("additional_special_tokens", "extra_special_tokens"))
    if len(allowed) + sum(map(len, lists)) + (allowed.get("extra_ids") or 0) > _MAX_SPECIAL_TOKENS:
        raise InvalidAdapter(f"{file} names more than {_MAX_SPECIAL_TOKENS:,} special tokens.")
    if not (allowed.get("model_max_length") or 1) >= 1:
        raise invalid("model_max_length", allowed["model_max_length"], file)
    return allowed


def _check_tokens(folder: Path, base: Tokenizer, embedding_rows: int) -> None:
    """Before transformers spends time on them."""
    listed = {int(id): text for text, id in read_json(folder / _ADDED).items()}
    decoder = read_json(folder / _SETTINGS).get("added_tokens_decoder") or {}
    listed |= {int(id): token["content"] for id, token in decoder.items()}
    if saved := read_json(folder / _WHOLE):
        listed |= {int(token["id"]): token["content"] for token in saved.get("added_tokens") or []}
        vocabulary = saved["model"]["vocab"]
        if isinstance(vocabulary, list):  # Unigram: (piece, score) pairs
            vocabulary = {piece: id for id, (piece, _) in enumerate(vocabulary)}
        known = base.get_vocab(with_added_tokens=True)
        if any(known.get(piece) != id for piece, id in vocabulary.items() if id not in listed):
            raise InvalidAdapter(
                "The adapter's tokenizer.json has another vocabulary than the base's. Tokens may be added, but "
                "not changed. Was the adapter trained on another base?"
            )
    _check_embeddings(listed, base, embedding_rows)


def _check_embeddings(tokens: dict[int, str], base: Tokenizer, embedding_rows: int) -> None:
    for id, text in tokens.items():
        if base.token_to_id(text) != id and not (
            0 <= id < embedding_rows and len(text) <= _MAX_TOKEN_CHARACTERS
        ):
            raise InvalidAdapter(
                f"The added token {json.dumps(text[:40])} has no embedding. Resize the model's embeddings before "
                "training, and save with `save_embedding_layers=True`."
            )


def _checked(own: Tokenizer, base: Tokenizer, embedding_rows: int) -> Tokenizer:
    """Shares with the base's whatever is the same, since a tokenizer takes tens of megabytes."""
    if own.encode_special_tokens == base.encode_special_tokens and own.to_str() == base.to_str():
        return base
    added = own.get_added_tokens_decoder()
    _check_embeddings({id: token.content for id, token in added.items()}, base, embedding_rows)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        trusted, kinds = [*_steps(_state(getattr(base, part))), *_SPACE_STEPS], set()
        steps = list(_steps(_state(getattr(own, part))))
        for step in steps:
            plain = step["type"] in _PLAIN_STEPS and len(str(step)) < _MAX_STEP_CHARACTERS
            # Steps that each lengthen a text would multiply.
            if not (step in trusted or (plain and step["type"] not in kinds)) or steps.count(step) > 2:
                raise unsupported(part, _WHOLE, f"Its {step['type']} step must be as the base has it.")
            kinds.add(step["type"])
    if own.model.__getstate__() == base.model.__getstate__():
        own.model = base.model
    for key in (
        "dropout",
        "max_input_chars_per_word",
    ):  # The first is random, and the second takes cubic time.
        if getattr(own.model, key, None) not in (None, 0, getattr(base.model, key, None)):
            raise unsupported(key, _WHOLE)
    return own


def _state(component: Any) -> dict[str, Any] | None:
    return None if component is None else json.loads(component.__getstate__())


def _steps(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        for inner in next(value for value in component.values() if isinstance(value, list)):
            yield from _steps(inner)
    elif component:
        yield component

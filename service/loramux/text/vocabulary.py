"""A tokenizer that any number of threads can share."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer, normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from loramux.errors import InvalidInput
from loramux.text.languages import Languages
from loramux.text.templates import ChatTemplate

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_LONG_TEXT_CHARACTERS = 2000


class Framed(NamedTuple):
    """One or two texts' tokens among the special tokens that the model expects."""

    ids: list[int]
    type_ids: list[int]
    starts: list[int]  # where each text's tokens start


@dataclass
class Vocabulary:
    """The tokenizer is never changed: setting its truncation per call is what makes sharing one fail."""

    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # by role, such as "mask_token"
    end_ids: frozenset[int]  # what ends a generation
    chat_template: ChatTemplate | None = None
    max_length: int = 1 << 30  # tokens that truncation keeps, unless the window is shorter
    cuts_left: bool = False  # truncation keeps a text's end
    has_type_ids: bool = True  # the model is told which of a pair's texts each token is from
    control_tokens: frozenset[str] = frozenset()  # what transformers would not read as tokens in a message
    languages: Languages | None = None
    response_template: Any = None  # as in tokenizer_config.json
    call_format: Any = field(
        default=None, init=False, repr=False, compare=False
    )  # a cache for `reply_format`
    _pieces: dict[int, bytes] = field(default_factory=dict, init=False, repr=False, compare=False)  # a cache

    def encode(self, text: str) -> Encoding:
        """Without special tokens. Offsets count the text's code points."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInput(
                f"The text has a lone surrogate at character {error.start}, so it is not valid Unicode."
            ) from None
        return self._encode(text)

    def _encode(self, text: str) -> Encoding:
        if len(text) > _LONG_TEXT_CHARACTERS:  # Only the batch form releases the GIL.
            return self.tokenizer.encode_batch([text], add_special_tokens=False)[0]
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not keep_special)

    def frame(self, *texts: Sequence[int]) -> Framed:
        framed = Framed([], [], [])
        for text, special_id, type_id in self._templates[len(texts) - 1]:
            ids = [special_id] if text is None else texts[text]
            if text is not None:
                framed.starts.append(len(framed.ids))
            framed.ids.extend(ids)
            framed.type_ids.extend([type_id * self.has_type_ids] * len(ids))
        return framed

    def frame_size(self, texts: int = 1) -> int:
        return len(self._templates[texts - 1]) - texts

    def frames_each_text_once(self) -> bool:
        """`frame` counts on it."""
        one, two = len(self.tokenizer.encode("a")), len(self.tokenizer.encode("a", "a"))
        added = [one - len(self._word), two - 2 * len(self._word)]
        places = [[text for text, _, _ in template if text is not None] for template in self._templates]
        return places == [[0], [0, 1]] and added == [self.frame_size(1), self.frame_size(2)]

    def piece(self, token_id: int) -> bytes:
        """The token's own bytes, which may be part of a character."""
        if (piece := self._pieces.get(token_id)) is None:
            piece = self._pieces[token_id] = self._find_piece(token_id)
        return piece

    def _find_piece(self, token_id: int) -> bytes:
        name = self.tokenizer.id_to_token(token_id) or ""
        if token_id in self.special_ids:
            return name.encode()
        if self._byte_level and _BYTE_OF_CHARACTER.keys() >= set(name):
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, name))
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        # After a word, a token shows whether a space goes before it.
        return self.decode([*self._word, token_id]).removeprefix(self.decode(self._word)).encode()

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(
            id for id, token in self.tokenizer.get_added_tokens_decoder().items() if token.special
        )

    @functools.cached_property
    def grammar_tokenizer(self) -> Any:
        import llguidance  # Only constrained generation needs it.

        return llguidance.LLTokenizer(self.tokenizer.to_str(), eos_token=sorted(self.end_ids))

    @functools.cached_property
    def lowercased(self) -> "Vocabulary":
        """Special tokens keep their case."""
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.model = self.tokenizer.model
        tokenizer.encode_special_tokens = self.tokenizer.encode_special_tokens
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return dataclasses.replace(self, tokenizer=tokenizer)

    @functools.cached_property
    def _word(self) -> list[int]:
        return list(self.encode("a").ids)

    @functools.cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in repr(self.tokenizer.decoder)

    @functools.cached_property
    def _templates(self) -> list[list[tuple[int | None, int, int]]]:
        """For one text and for two: a (text's index or None, special id, type id) for each part."""
        templates = []
        for texts in (("a",), ("a", "a")):
            encoding = self.tokenizer.encode(*texts)
            parts: list[tuple[int | None, int, int]] = []
            for part in zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True):
                if part[0] is None or not parts or parts[-1][0] != part[0]:
                    parts.append(part)
            templates.append(parts)
        return templates

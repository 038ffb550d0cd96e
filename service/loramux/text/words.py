"""Which tokens make up each word, judged from the text so that every kind of tokenizer agrees."""

import unicodedata
from typing import NamedTuple

import regex
from tokenizers import Encoding

# Marks, joiners and skin tones belong to the character before them. The bound is that of Unicode's stream-safe
# text: without one, each token of a long run of marks would cover the rest of the run.
_ATTACHED = regex.compile(r"[\p{M}\u200d\p{Emoji_Modifier}]{0,30}")
_UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


class Piece(NamedTuple):
    token: int  # its index in the encoding
    start: int
    end: int


def pieces(text: str, encoding: Encoding) -> list[Piece]:
    """The tokens that cover visible text, without spaces at their edges."""
    found = []
    for token, (start, end) in enumerate(encoding.offsets):
        covered = text[start:end]
        if stripped := covered.strip():
            start += len(covered) - len(covered.lstrip())
            attached = _ATTACHED.match(text, start + len(stripped))  # A normalizer may have dropped accents.
            assert attached
            found.append(Piece(token, start, attached.end()))
    return found


def words(text: str, encoding: Encoding) -> list[list[Piece]]:
    names, word_ids = encoding.tokens, encoding.word_ids
    found: list[list[Piece]] = []
    for piece in pieces(text, encoding):
        if found:
            last = found[-1][-1]
            same_word_id = word_ids[last.token] == word_ids[piece.token]
            word_piece = same_word_id and names[piece.token].startswith("##")
            if word_piece or piece.start < last.end or _joins(text, last.end, piece.start, same_word_id):
                found[-1].append(piece)
                continue
        found.append([piece])
    return found


def _joins(text: str, end: int, start: int, same_word_id: bool) -> bool:
    sides = text[end - 1] + text[start]
    if end < start or _UNSPACED_SCRIPT.search(sides):
        return False
    categories = {unicodedata.category(character)[0] for character in sides}
    return sides[0] == "\u200d" or categories <= set("LMN") or (same_word_id and "P" not in categories)

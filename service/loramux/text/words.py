"""Which tokens make up each word, judged from the text so that every kind of tokenizer agrees."""

import unicodedata
from typing import NamedTuple

import regex
from tokenizers import Encoding

# Marks, joiners and skin tones belong to the character before them. The bound is that of Unicode's stream-safe
# text: without one, each token of a long run of marks would cover the rest of the run.
_ATTACHED = regex.compile(r"[\p{M}\u200d\p{Emoji_Modifier}]{0,30}")
_UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


class TokenSpan(NamedTuple):
    token: int  # its index in the encoding
    start: int
    end: int


def token_spans(text: str, encoding: Encoding) -> list[TokenSpan]:
    """The tokens that cover visible text, without spaces at their edges."""
    found = []
    for token, (start, end) in enumerate(encoding.offsets):
        covered = text[start:end]
        if stripped := covered.strip():
            start += len(covered) - len(covered.lstrip())
            attached = _ATTACHED.match(text, start + len(stripped))  # A normalizer may have dropped accents.
            assert attached
            found.append(TokenSpan(token, start, attached.end()))
    return found


def words(text: str, encoding: Encoding) -> list[list[TokenSpan]]:
    names, word_ids = encoding.tokens, encoding.word_ids
    found: list[list[TokenSpan]] = []
    for token_span in token_spans(text, encoding):
        if found:
            last = found[-1][-1]
            same_word_id = word_ids[last.token] == word_ids[token_span.token]
            word_piece = same_word_id and names[token_span.token].startswith("##")
            if (
                word_piece
                or token_span.start < last.end
                or _joins(text, last.end, token_span.start, same_word_id)
            ):
                found[-1].append(token_span)
                continue
        found.append([token_span])
    return found


def _joins(text: str, end: int, start: int, same_word_id: bool) -> bool:
    sides = text[end - 1] + text[start]
    if end < start or _UNSPACED_SCRIPT.search(sides):
        return False
    categories = {unicodedata.category(character)[0] for character in sides}
    return sides[0] == "\u200d" or categories <= set("LMN") or (same_word_id and "P" not in categories)

"""Generated tokens to text, a piece at a time."""

import codecs
from collections.abc import Sequence

from loramux.text.vocabulary import Vocabulary


class TextStream:
    """Releases text once it is certain: whole characters only, and no part of a stop string.

    Special tokens give no text, and neither does a character whose last bytes never come.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        self._vocabulary, self._stops = vocabulary, stops
        self._at_start = vocabulary.special_ids.issuperset(prompt)
        self._unfinished = b""  # the first bytes of a character
        for id in prompt[-3:]:  # A prompt of token ids may end inside a character.
            self._decode(vocabulary.piece(id))
        self._held = ""
        self.stopped = False

    def add(self, token_id: int, last: bool = False) -> str:
        if token_id in self._vocabulary.special_ids:
            return self._release("", last)
        text = self._decode(self._vocabulary.piece(token_id))
        if self._at_start and text.startswith(" "):  # Some tokenizers put a space before the first word.
            text = self._vocabulary.decode([token_id])
        self._at_start = False
        return self._release(text, last) if self._stops else text

    def flush(self) -> str:
        return self._release("", last=True)

    def _decode(self, piece: bytes) -> str:
        data = self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace")
        self._unfinished = data[used:]
        return text

    def _release(self, new: str, last: bool) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = () if last or not self._stops else range(len(text))
        cut = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]

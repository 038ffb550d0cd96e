"""Generated tokens to text, a piece at a time."""

import codecs
from collections.abc import Sequence

from loramux.text.reply_parser import ReplyParser, ReplyShape
from loramux.text.vocabulary import Vocabulary


class TextStream:
    """Releases text once it is certain: whole characters only, and no part of a stop string.

    Special tokens give no text, and neither does a character whose last bytes never come. With a `reply`, it
    releases only the content, and stop strings apply only to that. `parser` then has the rest.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
        reply: ReplyShape | None = None,
    ) -> None:
        self._vocabulary, self._stops = vocabulary, stops
        self._silent_ids = vocabulary.special_ids - reply.marker_ids if reply else vocabulary.special_ids
        self.parser = ReplyParser(reply) if reply else None
        self._at_start = vocabulary.special_ids.issuperset(prompt)
        self._unfinished = b""  # the first bytes of a character
        for id in prompt[-3:]:  # A prompt of token ids may end inside a character.
            self._decode(vocabulary.piece(id))
        self._held = ""
        self.stopped = False

    def add(self, token_id: int, last: bool = False, may_stop: bool = True) -> str:
        """Without `may_stop`, a stop string that ends in this token is ordinary text."""
        if token_id in self._silent_ids:
            return self._release("", last, may_stop)
        text = self._decode(self._vocabulary.piece(token_id))
        if self._at_start and text.startswith(" "):  # Some tokenizers put a space before the first word.
            text = self._vocabulary.decode([token_id])
        self._at_start = False
        return self._release(text, last, may_stop) if self._stops or self.parser else text

    def flush(self) -> str:
        return self._release("", last=True, may_stop=True)

    def _decode(self, piece: bytes) -> str:
        data = self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace")
        self._unfinished = data[used:]
        return text

    def _release(self, new: str, last: bool, may_stop: bool) -> str:
        if self.parser:
            new = self.parser.feed(new, last)
            last = last or self.parser.calling
        text = self._held + new
        # Only one that ends in the new text counts.
        places = (text.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stops)
        if may_stop and (found := [at for at in places if at >= 0]):
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = () if last or not self._stops else range(len(text))
        cut = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]

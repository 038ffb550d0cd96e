"""Generated tokens to text, a piece at a time."""

from collections.abc import Sequence

from loramux.text.vocabulary import Vocabulary

# Enough earlier tokens for a decoder to know whether the next one starts a word.
_CONTEXT_TOKENS = 6


class TextStream:
    """Releases text once it is certain: whole characters only, and no part of a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = vocabulary.decode, stops
        self._ids = list(prompt[-_CONTEXT_TOKENS:])
        self._settled = len(self._ids)  # how many of `_ids` have given their text
        self._held = ""
        self.stopped = False

    def add(self, token_id: int, last: bool = False) -> str:
        self._ids.append(token_id)
        return self._release(self._new_text(last), last)

    def flush(self) -> str:
        return self._release(self._new_text(last=True), last=True)

    def _new_text(self, last: bool) -> str:
        before, text = self._decode(self._ids[: self._settled]), self._decode(self._ids)
        if text.endswith("\ufffd"):  # A character's remaining bytes are still to come.
            if not last:
                return ""
            text = text.rstrip("\ufffd")
        new = text[len(before) :]
        if new:
            self._ids = self._ids[self._settled :]
            self._settled = len(self._ids)
        return new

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

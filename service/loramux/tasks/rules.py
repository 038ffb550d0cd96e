"""Which tokens must or must not come next, as transformers' generation settings have it."""

from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, slots=True)
class Rules:
    limit: int  # new tokens
    end_ids: Collection[int] = ()
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    # By the length of a bad word's start, and by that start, the tokens that would complete one.
    bad_words: Mapping[int, Mapping[tuple[int, ...], list[int]]] = field(default_factory=dict)
    not_first: tuple[int, ...] = ()  # as the first token that is not forced
    first: int | None = None  # forced as the first token
    last: int | None = None  # forced at the limit

    @property
    def read_text(self) -> bool:
        """Whether what is banned depends on the tokens so far."""
        return bool(self.no_repeat_ngram_size or self.bad_words)

    @property
    def constrain(self) -> bool:
        """Whether any token is ever banned or forced."""
        forces = self.first is not None or self.last is not None
        return bool(forces or self.min_new_tokens or self.not_first or self.read_text)

    def forced(self, written: int) -> int | None:
        if self.last is not None and written == self.limit - 1:
            return self.last
        return None if written else self.first

    def banned(self, text: "array[int]", written: int) -> list[int]:
        """`written` tokens were generated. Only with `read_text` must `text` hold them all."""
        banned = [*self.end_ids] if written < self.min_new_tokens else []
        if written == (self.first is not None):
            banned += self.not_first
        for length, endings in self.bad_words.items():
            if length < len(text):
                banned += endings.get(tuple(text[-length:]), ())
        if 0 < (size := self.no_repeat_ngram_size) <= len(text):
            ids = np.array(text)
            starts = np.arange(len(ids) - size + 1)
            for offset, id in enumerate(text[len(text) - size + 1 :]):
                starts = starts[ids[starts + offset] == id]
            banned += np.unique(ids[starts + size - 1]).tolist()
        return banned

"""How tags mark spans. Serving, training and evaluating all read tags through this."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

OUTSIDE = "O"
PREFIXED = re.compile(r"([BIESLUbieslu])[-_\u2010-\u2013]\s*(.+)", re.DOTALL)  # BIO, BIOES and BILOU
_POSITIONS = frozenset("BIESLU")
_UNNAMED_KIND = "ENTITY"


class Span(NamedTuple):
    kind: str
    start: int
    end: int  # exclusive


@dataclass(frozen=True, slots=True)
class Scheme:
    """What a tag means depends on its set: `I` may be an interjection, and `E-MAIL` a kind."""

    outside: str | None = None  # with one, a run of a bare tag is one span; without, each word is
    has_prefixes: bool = False  # B-PER
    has_lone_positions: bool = False  # B and I, with no kind

    @classmethod
    def of(cls, labels: Iterable[str]) -> Self:
        labels = set(labels)
        inside = labels - {"O", "o"}
        prefixes = [match[1] for label in inside if (match := PREFIXED.fullmatch(label))]
        has_prefixes = not {"B", "I"}.isdisjoint(prefixes) or (
            2 * len(prefixes) > len(inside) and not set(prefixes) <= set("ELel")
        )
        letters = {label.upper() for label in inside if len(label) == 1} - {"X"}  # X marks later pieces
        has_lone_positions = {"B", "I"} <= letters <= _POSITIONS or inside in ({"B"}, {"I"})
        # Among bare tags, `o` may be a part of speech.
        candidates = "Oo" if has_prefixes or has_lone_positions else "O"
        return cls(next((tag for tag in candidates if tag in labels), None), has_prefixes, has_lone_positions)

    def read(self, tag: str) -> tuple[str, str]:
        """The tag's position in a span, as a capital letter, and its kind."""
        if self.has_prefixes and (match := PREFIXED.fullmatch(tag)):
            return match[1].upper(), match[2]
        if self.has_lone_positions and tag.upper() in _POSITIONS:
            return tag.upper(), _UNNAMED_KIND
        return "S" if self.outside in (None, tag) else "I", tag

    def spans(self, tags: Sequence[str]) -> list[Span]:
        """Counted in tags. Each tag is in one span, the outside tag too."""
        spans: list[Span] = []
        is_open = False
        for index, tag in enumerate(tags):
            position, kind = self.read(tag)
            if is_open and position in "IEL" and spans[-1].kind == kind:
                spans[-1] = Span(kind, spans[-1].start, index + 1)
            else:
                spans.append(Span(kind, index, index + 1))
            is_open = position in "BI"
        return spans

    def entities(self, tags: Sequence[str]) -> list[Span]:
        return [span for span in self.spans(tags) if span.kind != self.outside]

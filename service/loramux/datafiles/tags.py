"""Tagging schemes: BIO, IOB1, BIOES and BILOU mark spans, and bare tags (NOUN) mark single words."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"
_SPAN_TAG = re.compile(r"([BIESLU])-(.+)")


class Span(NamedTuple):
    kind: str
    start: int
    end: int  # exclusive


def is_span_tag(tag: str) -> bool:
    return tag == OUTSIDE or bool(_SPAN_TAG.fullmatch(tag))


def spans_of(tags: Sequence[str]) -> list[Span]:
    """Spans, counted in words."""
    spans: list[Span] = []
    is_open = False
    for position, tag in enumerate(tags):
        match = _SPAN_TAG.fullmatch(tag)
        prefix, kind = match.groups() if match else ("S", tag)
        if is_open and prefix in "IEL" and spans[-1].kind == kind:
            spans[-1] = spans[-1]._replace(end=position + 1)
        elif tag != OUTSIDE:
            spans.append(Span(kind, position, position + 1))
        is_open = prefix in "BI"
    return spans


def as_bio(tags: Sequence[str]) -> list[str]:
    """The same spans in BIO. Bare tags stay as they are."""
    converted = list(tags)
    for kind, start, end in spans_of(tags):
        if is_span_tag(tags[start]):
            converted[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return converted


def continuation_of(tag: str) -> str:
    """The tag of a word's later pieces."""
    return f"I-{tag[2:]}" if tag.startswith("B-") else tag

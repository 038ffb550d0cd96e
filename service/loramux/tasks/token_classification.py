"""Named entities or parts of speech, in a text of any length."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from loramux.adapters.blueprint import TOKEN_CLASSIFIER
from loramux.parameters import TaggingParameters
from loramux.tasks.inputs import encode, softmax, window_starts
from loramux.tasks.work import Model, Pass, Plan
from loramux.text.words import Piece, pieces, words

QUICK = True
_SCHEME = re.compile(r"([BIESLU])[-_](.+)|([BI])", re.DOTALL)  # BIO, BIOES and BILOU


class Tagged(NamedTuple):
    label: str
    score: float
    start: int
    end: int


def serves(model: Model) -> bool:
    return TOKEN_CLASSIFIER in model.heads


def plan(text: Any, parameters: TaggingParameters, model: Model) -> Plan:
    encoding = encode(text, model)
    ids = encoding.ids
    room = model.window - model.vocabulary.frame_size()
    overlap = room // 4 if parameters.stride is None else parameters.stride
    starts = window_starts(len(ids), room, overlap)
    # Each token is read once, from the window in which it lies further from an edge.
    cuts = [0, *(start + overlap // 2 for start in starts[1:]), len(ids)]
    passes = []
    for start, first, stop in zip(starts, cuts, cuts[1:], strict=False):
        framed = model.vocabulary.frame(ids[start : start + room])
        offset = framed.starts[0] - start
        passes.append(Pass(framed.ids, TOKEN_CLASSIFIER, range(first + offset, stop + offset)))

    def finish(reads: list[np.ndarray]) -> list[dict[str, Any]]:
        scores = softmax(np.concatenate(reads))
        strategy = parameters.aggregation_strategy
        if strategy in ("none", "simple"):
            units = [[piece] for piece in pieces(text, encoding)]
        else:
            units = words(text, encoding)
        tags = [_tag(unit, scores, strategy, model.labels) for unit in units]
        if strategy == "none":
            lead = framed.starts[0]
            found = [
                (tag, {"entity": tag.label, "index": u[0].token + lead})
                for tag, u in zip(tags, units, strict=True)
            ]
        else:
            found = [(span, {"entity_group": span.label}) for span in spans(tags)]
        return [
            fields
            | {"score": tag.score, "word": text[tag.start : tag.end], "start": tag.start, "end": tag.end}
            for tag, fields in found
            if tag.label not in parameters.ignore_labels
        ]

    return Plan(passes, finish)


def _tag(word: list[Piece], scores: np.ndarray, strategy: str, labels: Sequence[str]) -> Tagged:
    row = scores[word[0].token]
    if strategy in ("average", "max"):
        rows = scores[[piece.token for piece in word]]
        row = rows.mean(0) if strategy == "average" else rows[rows.max(1).argmax()]
    best = row.argmax()
    return Tagged(labels[best], float(row[best]), word[0].start, max(piece.end for piece in word))


def spans(tags: Iterable[Tagged]) -> Iterator[Tagged]:
    """Joins words as their labels' scheme says. A label with no scheme is a span of one word."""
    members: list[Tagged] = []
    continues = False
    for tag in tags:
        scheme = _SCHEME.fullmatch(tag.label)
        position, kind = (scheme[1] or scheme[3], scheme[2] or "ENTITY") if scheme else ("S", tag.label)
        if members and not (continues and position in "IEL" and kind == members[0].label):
            yield _joined(members)
            members = []
        members.append(tag._replace(label=kind))
        continues = position in "BI"
    if members:
        yield _joined(members)


def _joined(members: list[Tagged]) -> Tagged:
    score = sum(member.score for member in members) / len(members)
    return Tagged(members[0].label, score, members[0].start, members[-1].end)

"""Named entities or parts of speech, in a text of any length."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from loramux.adapters.blueprint import TOKEN_CLASSIFIER
from loramux.errors import InvalidInput
from loramux.parameters import Entity, TaggedToken, TaggingParameters
from loramux.tasks.budget import ITEM_BYTES
from loramux.tasks.inputs import encode, softmax, window_starts
from loramux.tasks.work import Pass, Plan, TaskModel
from loramux.text.tagging import OUTSIDE, Scheme
from loramux.text.words import TokenSpan, token_spans, words

QUICK = True
MAX_IGNORED_LABELS = 1000  # Each of a request's texts reads the list.
_LABELS_A_TOKEN = 64  # Every token's scores are kept until the end, so with more labels it counts as several.


class Tagged(NamedTuple):
    label: str
    score: float
    start: int
    end: int


def serves(model: TaskModel) -> bool:
    return TOKEN_CLASSIFIER in model.heads


def plan(text: Any, parameters: TaggingParameters, model: TaskModel) -> Plan:
    count, most = len(parameters.ignore_labels), max(MAX_IGNORED_LABELS, len(model.labels))
    if count > most:
        raise InvalidInput(f"`ignore_labels` has {count} labels, and the limit is {most}.")
    encoding = encode(text, model)
    ids = encoding.ids
    room = model.window - model.vocabulary.frame_size()
    overlap = room // 4 if parameters.stride is None else parameters.stride
    starts = window_starts(len(ids), room, overlap)
    model.budget.run(len(starts) * (1 + len(model.labels) // _LABELS_A_TOKEN), min(room, len(ids)))
    # Each token is read once, from the window in which it lies further from an edge.
    cuts = [0, *(start + overlap // 2 for start in starts[1:]), len(ids)]
    passes = []
    for start, first, stop in zip(starts, cuts, cuts[1:], strict=False):
        framed = model.vocabulary.frame(ids[start : start + room])
        offset = framed.starts[0] - start
        passes.append(Pass(framed.ids, TOKEN_CLASSIFIER, range(first + offset, stop + offset)))

    def finish(reads: list[np.ndarray]) -> Sequence[Entity | TaggedToken]:
        scores = softmax(np.concatenate(reads))
        strategy, scheme = parameters.aggregation_strategy, Scheme.of(model.labels)
        ignored = set(parameters.ignore_labels)
        if scheme.outside and OUTSIDE in ignored:
            ignored.add(scheme.outside)
        if strategy in ("none", "simple"):
            units = [[token_span] for token_span in token_spans(text, encoding)]
        else:
            units = words(text, encoding)
        tags = [_tag(unit, scores, strategy, model.labels) for unit in units]
        if strategy != "none":
            tags = list(spans(tags, scheme))
        kept = [(at, tag) for at, tag in enumerate(tags) if tag.label not in ignored]
        model.budget.answer(sum(ITEM_BYTES + len(tag.label) + tag.end - tag.start for _, tag in kept))
        if strategy != "none":
            return [
                Entity(entity_group=label, score=score, word=text[start:end], start=start, end=end)
                for _, (label, score, start, end) in kept
            ]
        indexes = [unit[0].token + framed.starts[0] for unit in units]
        return [
            TaggedToken(
                entity=label, index=indexes[at], score=score, word=text[start:end], start=start, end=end
            )
            for at, (label, score, start, end) in kept
        ]

    return Plan(passes, finish)


def _tag(word: list[TokenSpan], scores: np.ndarray, strategy: str, labels: Sequence[str]) -> Tagged:
    row = scores[word[0].token]
    if strategy in ("average", "max"):
        rows = scores[[token_span.token for token_span in word]]
        row = rows.mean(0) if strategy == "average" else rows[rows.max(1).argmax()]
    best = row.argmax()
    return Tagged(labels[best], float(row[best]), word[0].start, max(token_span.end for token_span in word))


def spans(tags: Sequence[Tagged], scheme: Scheme) -> Iterator[Tagged]:
    for kind, start, end in scheme.spans([tag.label for tag in tags]):
        score = sum(tag.score for tag in tags[start:end]) / (end - start)
        yield Tagged(kind, score, tags[start].start, tags[end - 1].end)

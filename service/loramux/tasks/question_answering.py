"""The span of a context, of any length, that answers a question."""

import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np

from loramux.adapters.blueprint import SPAN_FINDER
from loramux.errors import InvalidInput
from loramux.parameters import AnsweringParameters, AnswerSpan, Question
from loramux.tasks.budget import ITEM_BYTES
from loramux.tasks.inputs import encode, softmax, window_starts
from loramux.tasks.work import Pass, Plan, TaskModel
from loramux.text.abandonment import stop_if_abandoned
from loramux.text.words import token_spans, words

_USUAL_WINDOW, _USUAL_OVERLAP = 384, 128  # tokens, as SQuAD models are trained


def serves(model: TaskModel) -> bool:
    return SPAN_FINDER in model.heads


def plan(item: Any, parameters: AnsweringParameters, model: TaskModel) -> Plan:
    if not isinstance(item, Question):
        raise InvalidInput("Expected a question and its context.")
    question, encoding = encode(item.question, model, "fit").ids, encode(item.context, model)
    context = encoding.ids
    window = parameters.max_seq_len or min(_USUAL_WINDOW, model.window)
    if window > model.window:
        raise InvalidInput(f"`max_seq_len` is {window}, and the model's window is {model.window} tokens.")
    room = window - model.vocabulary.frame_size(2) - len(question)
    if room < min(len(context), window // 4):
        raise InvalidInput(
            f"The question has {len(question)} tokens, which leaves too few of a window's {window} for the "
            "context. Shorten it, or raise `max_seq_len`."
        )
    overlap = min(_USUAL_OVERLAP, room // 2) if parameters.doc_stride is None else parameters.doc_stride
    starts = window_starts(len(context), room, overlap)
    model.budget.run(len(starts), window - room + min(room, len(context)))
    passes = []
    for start in starts:
        part = context[start : start + room]
        framed = model.vocabulary.frame(question, part)
        # The first row stands for "no answer here".
        rows = [0, *range(framed.starts[1], framed.starts[1] + len(part))]
        passes.append(Pass(framed.ids, SPAN_FINDER, rows, framed.type_ids))

    def finish(reads: list[np.ndarray]) -> list[AnswerSpan]:
        text = item.context
        units = (
            words(text, encoding) if parameters.align_to_words else [[p] for p in token_spans(text, encoding)]
        )
        bounds = {token_span.token: (unit[0].start, unit[-1].end) for unit in units for token_span in unit}
        best: dict[tuple[int, int], float] = {}
        nothing = 1.0
        for start, read in zip(starts, reads, strict=True):
            stop_if_abandoned()
            begins, ends = softmax(read.T)
            nothing = min(nothing, float(begins[0] * ends[0]))
            found = set()
            for first, last, score in _ranked(begins[1:], ends[1:], parameters.max_answer_len):
                if start + first in bounds and start + last in bounds:  # Not those that are only spaces.
                    span = bounds[start + first][0], bounds[start + last][1]
                    best[span] = max(score, best.get(span, 0.0))
                    found.add(span)
                    if len(found) == parameters.top_k:
                        break
            best = dict(heapq.nlargest(parameters.top_k, best.items(), key=lambda entry: entry[1]))
        if parameters.handle_impossible_answer or not best:
            best[0, 0] = nothing
        ranked = sorted(best.items(), key=lambda entry: -entry[1])[: parameters.top_k]
        model.budget.answer(sum(ITEM_BYTES + end - start for (start, end), _ in ranked))
        return [
            {"answer": text[start:end], "score": score, "start": start, "end": end}
            for (start, end), score in ranked
        ]

    return Plan(passes, finish)


def _ranked(begins: np.ndarray, ends: np.ndarray, longest: int) -> Iterator[tuple[int, int, float]]:
    """The first token, last token and probability of each span, best first."""
    longest = min(longest, len(ends))
    scores = begins[:, None] * np.lib.stride_tricks.sliding_window_view(
        np.pad(ends, (0, longest - 1)), longest
    )
    for place in np.argsort(-scores, axis=None, kind="stable"):
        first, more = divmod(int(place), longest)
        if first + more < len(ends):
            yield first, first + more, float(scores[first, more])

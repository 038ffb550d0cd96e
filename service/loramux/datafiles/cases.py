"""A file's examples as what to send to a model, each with the answer to expect."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loramux.datafiles.examples import (
    AnsweredQuestion,
    Conversation,
    LabelledText,
    RatedPair,
    ScoredTask,
    TaggedSentence,
    Text,
)


@dataclass(frozen=True, slots=True)
class Case:
    row: int
    input: Any  # as the task's route takes it; a list is a conversation, and a tuple is two inputs
    expected: Any  # a list of labels, answers or `Span`s; a text; a rating; or None for perplexity


def cases_of(task: ScoredTask, examples: Sequence[Any]) -> list[Case]:
    return [case for example in examples if (case := _case(task, example))]


def _case(task: ScoredTask, example: Any) -> Case | None:
    match example:
        case LabelledText(row, text, pair, labels):
            return Case(row, text if pair is None else {"text": text, "text_pair": pair}, list(labels))
        case AnsweredQuestion(row, question, context, answers):
            return Case(row, {"question": question, "context": context}, answers)
        case RatedPair(row, text, pair, similarity):
            return Case(row, (text, pair), similarity)
        case TaggedSentence():
            return Case(example.row, example.text, example.spans())
        case Conversation(row, messages):
            return Case(row, messages[:-1], messages[-1]["content"])
        case Text(row, text, None) if task == "fill-mask":
            return _with_a_word_hidden(row, text)
    return Case(example.row, example.text, example.answer)


def _with_a_word_hidden(row: int, text: str) -> Case | None:
    """The same word in every run."""
    words = list(re.finditer(r"\w+", text))
    if not words:
        return None
    word = random.Random(text).choice(words)
    return Case(row, f"{text[: word.start()]}[MASK]{text[word.end() :]}", word[0])

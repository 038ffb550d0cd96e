"""For each kind of labelled file: what to ask a model, and how to score what it says."""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from loramux.cli import tasks
from loramux.datafiles import scores
from loramux.datafiles.examples import (
    AnsweredQuestion,
    Conversation,
    LabelledText,
    RatedPair,
    ScoredTask,
    TaggedSentence,
    Text,
)
from loramux.text.tagging import Span

_MULTI_LABEL_THRESHOLD = 0.5


@dataclass(frozen=True, slots=True)
class Case:
    example: Any
    input: Any
    expected: Any


@dataclass(frozen=True, slots=True)
class Measure:
    cases: list[Case]
    prediction: Callable[[Any], Any]  # from the server's result for one input
    score: Callable[[Sequence[Case], Sequence[Any]], scores.Scores]
    parameters: tasks.Parameters = field(default_factory=dict)
    show: Callable[[Case, Any], Any] = lambda case, prediction: prediction


def measure_for(task: ScoredTask, examples: Sequence[Any]) -> Measure:
    if isinstance(examples[0], LabelledText):
        return _classification(task, examples)
    if task == "question-answering":
        return _question_answering(examples)
    if task == "feature-extraction":
        return _similarity(examples)
    if task == "token-classification":
        return _tagging(examples)
    if task == "fill-mask":
        return _mask_filling(examples)
    if isinstance(examples[0], Text) and examples[0].answer is None:
        return _perplexity(examples)
    return _answers(task, examples)


def _classification(task: ScoredTask, examples: Sequence[LabelledText]) -> Measure:
    has_lists = any(len(example.labels) != 1 for example in examples)

    def prediction(result: list[Any]) -> list[str]:
        if has_lists:
            return sorted(item["label"] for item in result if item["score"] >= _MULTI_LABEL_THRESHOLD)
        return [result[0]["label"]]

    parameters: tasks.Parameters = {}
    if task == "zero-shot-classification":
        candidates = sorted({label for example in examples for label in example.labels})
        parameters = {"candidate_labels": candidates, "multi_label": has_lists}
    as_input = tasks.TASKS[task].input
    return Measure(
        [Case(example, as_input(example.text, example.pair), list(example.labels)) for example in examples],
        prediction,
        lambda cases, predicted: scores.classification_scores([case.expected for case in cases], predicted),
        parameters,
    )


def _question_answering(examples: Sequence[AnsweredQuestion]) -> Measure:
    task = tasks.TASKS["question-answering"]
    return Measure(
        [
            Case(example, task.input(example.question, example.context), example.answers)
            for example in examples
        ],
        lambda result: task.cells(result)[0],
        lambda cases, predicted: scores.span_scores([case.expected for case in cases], predicted),
        {"handle_impossible_answer": any("" in example.answers for example in examples)},
    )


def _similarity(examples: Sequence[RatedPair]) -> Measure:
    """How well the cosine of two texts' vectors follows the file's rating."""
    return Measure(
        [Case(example, (example.text, example.pair), example.similarity) for example in examples],
        lambda vectors: sum(first * second for first, second in zip(*vectors, strict=True)),
        lambda cases, predicted: scores.similarity_scores([case.expected for case in cases], predicted),
        {"normalize": True},
        lambda case, value: f"{value:.2f}",
    )


def _tagging(examples: Sequence[TaggedSentence]) -> Measure:
    return Measure(
        [Case(example, example.text, example.spans()) for example in examples],
        lambda result: [Span(item["entity_group"], item["start"], item["end"]) for item in result],
        lambda cases, predicted: scores.tagging_scores([case.example for case in cases], predicted),
        {"aggregation_strategy": "first"},
        lambda case, spans: [f"{case.input[start:end]}/{kind}" for kind, start, end in spans],
    )


def _mask_filling(examples: Sequence[Text]) -> Measure:
    """A text with no mask has one word hidden, the same in every run."""
    cases = []
    for example in examples:
        if example.answer is not None:
            cases.append(Case(example, example.text, example.answer.casefold()))
        elif words := list(re.finditer(r"\w+", example.text)):
            word = random.Random(example.text).choice(words)
            masked = f"{example.text[: word.start()]}[MASK]{example.text[word.end() :]}"
            cases.append(Case(example, masked, word[0].casefold()))

    def score(cases: Sequence[Case], predicted: Sequence[list[str]]) -> scores.Scores:
        pairs = list(zip(cases, predicted, strict=True))
        return {
            "accuracy": sum(case.expected == words[0] for case, words in pairs) / len(pairs),
            "top_5_accuracy": sum(case.expected in words[:5] for case, words in pairs) / len(pairs),
        }

    return Measure(
        cases,
        lambda result: [item["token_str"].strip().casefold() for item in result],
        score,
        {"top_k": 5},
        lambda case, words: words if isinstance(words, str) else words[0],
    )


def _perplexity(examples: Sequence[Text]) -> Measure:
    def prediction(result: list[Any]) -> list[float]:
        return [token["logprob"] for token in result[0]["details"]["prefill"] if token["logprob"] is not None]

    def perplexity(logprobs: list[float]) -> float:
        return math.exp(-sum(logprobs) / max(1, len(logprobs)))

    return Measure(
        [Case(example, example.text, None) for example in examples],
        prediction,
        lambda cases, predicted: {"perplexity": perplexity([value for row in predicted for value in row])},
        {"max_new_tokens": 0, "decoder_input_details": True},
        lambda case, logprobs: None if logprobs is None else f"{perplexity(logprobs):.3g}",
    )


def _answers(task: ScoredTask, examples: Sequence[Text | Conversation]) -> Measure:
    cases = [
        Case(example, example.messages[:-1], example.messages[-1]["content"])
        if isinstance(example, Conversation)
        else Case(example, example.text, example.answer)
        for example in examples
    ]
    return Measure(
        cases,
        lambda result: tasks.TASKS[task].cells(result[:1] if isinstance(result, list) else result)[0],
        lambda cases, predicted: scores.text_scores([case.expected for case in cases], predicted),
        {"max_new_tokens": 256}
        if task == "text-generation" and isinstance(examples[0], Conversation)
        else {},
        lambda case, text: text.strip(),
    )

"""For each task: what to ask a model, and how to score what it says. `loramux eval` and gates both use this."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from loramux.datafiles import scores
from loramux.datafiles.cases import Case
from loramux.datafiles.examples import ScoredTask
from loramux.text.tagging import Span

CLASSIFYING = ("text-classification", "zero-shot-classification", "next-sentence-prediction")
TEXT_FIELDS = {
    "text-generation": "generated_text",
    "summarization": "summary_text",
    "translation": "translation_text",
}
_MULTI_LABEL_THRESHOLD = 0.5
# Tasks whose labels are not those of an adapter's head.
_LABELS = {"next-sentence-prediction": ["IsNext", "NotNext"], "zero-shot-classification": []}


@dataclass(frozen=True, slots=True)
class Measure:
    prediction: Callable[[Any], Any]  # from the task route's result for one input
    compare: Callable[[Sequence[Any], Sequence[Any]], scores.Scores]  # what was expected, then predicted
    parameters: dict[str, Any] = field(default_factory=dict)
    show: Callable[[Case, Any], Any] = lambda case, prediction: prediction

    def score(self, cases: Sequence[Case], predicted: Sequence[Any]) -> scores.Scores:
        return self.compare([case.expected for case in cases], predicted)


def labels_for(task: str, head_labels: Sequence[str]) -> Sequence[str]:
    """The labels that a model can give. Empty if it can give any."""
    return _LABELS.get(task, head_labels)


def measure_for(task: ScoredTask, cases: Sequence[Case], by_word: bool = False) -> Measure:
    """`by_word` is for tags that mark every word, such as parts of speech."""
    if task in CLASSIFYING:
        return _classification(task, cases)
    if task == "question-answering":
        return _question_answering(cases)
    if task == "feature-extraction":
        return _similarity()
    if task == "token-classification":
        return _tagging(by_word)
    if task == "fill-mask":
        return _mask_filling()
    return _perplexity() if cases[0].expected is None else _answers(task, cases)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, list) else result


def _classification(task: ScoredTask, cases: Sequence[Case]) -> Measure:
    has_lists = any(len(case.expected) != 1 for case in cases)

    def prediction(result: list[Any]) -> list[str]:
        if has_lists:
            return sorted(item["label"] for item in result if item["score"] >= _MULTI_LABEL_THRESHOLD)
        return [result[0]["label"]]

    parameters: dict[str, Any] = {}
    if task == "zero-shot-classification":
        candidates = sorted({label for case in cases for label in case.expected})
        parameters = {"candidate_labels": candidates, "multi_label": has_lists}
    return Measure(prediction, scores.classification_scores, parameters)


def _question_answering(cases: Sequence[Case]) -> Measure:
    return Measure(
        lambda result: _first(result)["answer"],
        scores.span_scores,
        {"handle_impossible_answer": any("" in case.expected for case in cases)},
    )


def _similarity() -> Measure:
    """How well the cosine of two texts' vectors follows the file's rating."""
    return Measure(
        lambda vectors: sum(first * second for first, second in zip(*vectors, strict=True)),
        scores.similarity_scores,
        {"normalize": True},
        lambda case, value: f"{value:.2f}",
    )


def _tagging(by_word: bool) -> Measure:
    return Measure(
        lambda result: [Span(item["entity_group"], item["start"], item["end"]) for item in result],
        scores.word_scores if by_word else scores.entity_scores,
        {"aggregation_strategy": "first"},
        lambda case, spans: [f"{case.input[start:end]}/{kind}" for kind, start, end in spans],
    )


def _mask_filling() -> Measure:
    return Measure(
        lambda result: [item["token_str"].strip().casefold() for item in result],
        scores.mask_scores,
        {"top_k": 5},
        lambda case, words: words.casefold() if isinstance(words, str) else words[0],
    )


def _perplexity() -> Measure:
    def prediction(result: list[Any]) -> list[float]:
        return [token["logprob"] for token in result[0]["details"]["prefill"] if token["logprob"] is not None]

    def perplexity(logprobs: list[float]) -> float:
        return math.exp(-sum(logprobs) / max(1, len(logprobs)))

    return Measure(
        prediction,
        lambda _, predicted: {"perplexity": perplexity([value for row in predicted for value in row])},
        {"max_new_tokens": 0, "decoder_input_details": True},
        lambda case, logprobs: None if logprobs is None else f"{perplexity(logprobs):.3g}",
    )


def _answers(task: ScoredTask, cases: Sequence[Case]) -> Measure:
    return Measure(
        lambda result: _first(result)[TEXT_FIELDS[task]],
        scores.text_scores,
        {"max_new_tokens": 256} if isinstance(cases[0].input, list) else {},
        lambda case, text: text.strip(),
    )

"""Measures of predictions against a file's labels, where 1 is best. The first is the main one."""

import re
import string
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from statistics import correlation, fmean

from loramux.datafiles.examples import TaggedSentence
from loramux.text.tagging import Span

Scores = dict[str, float]
# A run of letters and digits, but each Chinese or Japanese character by itself.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def classification_scores(
    expected: Sequence[Collection[str]], predicted: Sequence[Collection[str]]
) -> Scores:
    """Each example has a set of labels. Macro F1 is over the labels on either side, as in scikit-learn."""
    pairs = [(set(wanted), set(given)) for wanted, given in zip(expected, predicted, strict=True)]
    right = Counter(label for wanted, given in pairs for label in wanted & given)
    named = Counter(label for pair in pairs for labels in pair for label in labels)
    return {
        "accuracy": fmean(wanted == given for wanted, given in pairs),
        "macro_f1": fmean([2 * right[label] / named[label] for label in named] or [1]),
    }


def tagging_scores(sentences: Sequence[TaggedSentence], predicted: Sequence[Collection[Span]]) -> Scores:
    compare = word_scores if sentences[0].tags_every_word else entity_scores
    return compare([sentence.spans() for sentence in sentences], predicted)


def word_scores(expected: Sequence[Collection[Span]], predicted: Sequence[Collection[Span]]) -> Scores:
    words = [(word, spans) for words, spans in zip(expected, predicted, strict=True) for word in words]
    return {"accuracy": fmean(word.kind == _kind_at(word.start, spans) for word, spans in words)}


def entity_scores(expected: Sequence[Collection[Span]], predicted: Sequence[Collection[Span]]) -> Scores:
    """Spans are in characters. An entity counts when its kind and both its ends are right, as in CoNLL."""
    right = sum(len(set(wanted) & set(given)) for wanted, given in zip(expected, predicted, strict=True))
    wanted_count, given_count = sum(map(len, expected)), sum(map(len, predicted))
    return {
        "entity_f1": 2 * right / (wanted_count + given_count) if wanted_count + given_count else 1.0,
        "precision": right / given_count if given_count else float(not wanted_count),
        "recall": right / wanted_count if wanted_count else float(not given_count),
    }


def mask_scores(expected: Sequence[str], predicted: Sequence[Sequence[str]]) -> Scores:
    """Each prediction is the candidates in lower case, best first."""
    pairs = [(word.casefold(), words) for word, words in zip(expected, predicted, strict=True)]
    return {
        "accuracy": fmean(word in words[:1] for word, words in pairs),
        "top_5_accuracy": fmean(word in words[:5] for word, words in pairs),
    }


def text_scores(expected: Sequence[str], predicted: Sequence[str]) -> Scores:
    pairs = list(zip(expected, predicted, strict=True))
    return {
        "rouge_l": fmean(rouge_l(wanted, given) for wanted, given in pairs),
        "exact_match": fmean(wanted.strip() == given.strip() for wanted, given in pairs),
    }


def span_scores(expected: Sequence[Sequence[str]], predicted: Sequence[str]) -> Scores:
    """SQuAD's measures: each question counts its nearest answer, without case, punctuation or articles."""
    pairs = [
        ([_answer_words(answer) for answer in answers], _answer_words(given))
        for answers, given in zip(expected, predicted, strict=True)
    ]
    return {
        "f1": fmean(max(_overlap(wanted, given) for wanted in answers) for answers, given in pairs),
        "exact_match": fmean(given in answers for answers, given in pairs),
    }


def similarity_scores(expected: Sequence[float], predicted: Sequence[float]) -> Scores:
    """Correlations, which go down to -1. They are 0 when either side has one value only."""
    if len(set(expected)) < 2 or len(set(predicted)) < 2:
        return {"spearman": 0.0, "pearson": 0.0}
    return {
        "spearman": correlation(_ranks(expected), _ranks(predicted)),
        "pearson": correlation(expected, predicted),
    }


def rouge_l(expected: str, predicted: str) -> float:
    """F1 of the longest common subsequence of lower-case words, with no stemming."""
    wanted, given = _WORD.findall(expected.casefold()), _WORD.findall(predicted.casefold())
    if not wanted or not given:
        return float(expected.strip() == predicted.strip())
    return 2 * _common_length(wanted, given) / (len(wanted) + len(given))


def _answer_words(answer: str) -> list[str]:
    words = answer.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _overlap(wanted: list[str], given: list[str]) -> float:
    if not wanted or not given:
        return float(wanted == given)
    return 2 * (Counter(wanted) & Counter(given)).total() / (len(wanted) + len(given))


def _ranks(values: Sequence[float]) -> list[float]:
    """Equal values share the mean of their ranks."""
    ordered = sorted(values)
    return [(bisect_left(ordered, value) + bisect_right(ordered, value)) / 2 for value in values]


def _kind_at(position: int, spans: Collection[Span]) -> str | None:
    return next((span.kind for span in spans if span.start <= position < span.end), None)


def _common_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    lengths = [0] * (len(second) + 1)
    for item in first:
        above = lengths[:]
        for at, other in enumerate(second):
            lengths[at + 1] = above[at] + 1 if item == other else max(above[at + 1], lengths[at])
    return lengths[-1]

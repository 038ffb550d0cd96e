import pytest

from loramux.datafiles.examples import TaggedSentence
from loramux.datafiles.scores import (
    classification_scores,
    rouge_l,
    similarity_scores,
    span_scores,
    tagging_scores,
)
from loramux.text.tagging import Scheme, Span


def test_macro_f1_counts_every_label_alike():
    scores = classification_scores(["a", "a", "a", "b"], ["a", "a", "c", "b"])
    assert scores == pytest.approx({"accuracy": 3 / 4, "macro_f1": (4 / 5 + 1 + 0) / 3})


def test_with_several_labels_accuracy_needs_them_all():
    scores = classification_scores([{"a", "b"}, set()], [{"a"}, set()])
    assert scores == pytest.approx({"accuracy": 1 / 2, "macro_f1": 1 / 2})


def test_an_entity_needs_its_kind_and_both_ends():
    sentence = TaggedSentence(1, ["Al", "left", "New", "York"], ["B-PER", "O", "B-LOC", "I-LOC"])
    predicted = [Span("PER", 0, 2), Span("LOC", 8, 11), Span("ORG", 8, 16)]
    scores = tagging_scores([sentence], [predicted])
    assert scores == pytest.approx({"entity_f1": 2 / 5, "precision": 1 / 3, "recall": 1 / 2})


def test_bare_tags_are_scored_by_each_words_start():
    sentence = TaggedSentence(1, ["U.S.", "cars"], ["PROPN", "NOUN"], Scheme())
    predicted = [Span("PROPN", 0, 1), Span("PUNCT", 1, 2), Span("VERB", 5, 9)]
    assert tagging_scores([sentence], [predicted]) == {"accuracy": 1 / 2}


@pytest.mark.parametrize(
    ("expected", "predicted", "score"),
    [
        ("a b c d", "A x c, d e f", 2 * 3 / 10),
        ("a b", "b a", 1 / 2),
        ("北京很大", "北京", 2 / 3),
        ("a", "", 0),
    ],
)
def test_rouge_l(expected, predicted, score):
    assert rouge_l(expected, predicted) == pytest.approx(score)


def test_a_question_with_no_answer_is_right_only_when_none_is_given():
    assert span_scores([[""], [""], ["Paris"]], ["", "Paris", ""]) == pytest.approx(
        {"f1": 1 / 3, "exact_match": 1 / 3}
    )


def test_tied_scores_share_a_rank():
    # The ranks are (1, 2.5, 2.5, 4) and (1, 2, 3, 4).
    assert similarity_scores([0, 1, 1, 9], [0.1, 0.2, 0.3, 0.4])["spearman"] == pytest.approx(0.9**0.5)

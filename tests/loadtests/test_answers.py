import math
from pathlib import Path

import numpy as np
import pytest

from loadtests import answers
from loadtests.adapters import BERT, EXAMPLES, Classifiers
from loadtests.datasets import read_iob2
from loadtests.http_client import Response


def test_a_near_tie_is_plausible_and_a_remote_label_is_not() -> None:
    assert answers.plausible_labels(np.array([0.001, 0.5, 0.495, 0.004])) == {1, 2}


def test_regret_is_the_mean_gap_to_the_best_token() -> None:
    logits = np.array([[3.0, 1.0], [0.0, 5.0]])
    assert answers.mean_regret(logits, [0, 1]) == 0
    assert answers.mean_regret(logits, [1, 1]) == 1


def test_an_entity_needs_its_kind_and_both_ends() -> None:
    expected = [{("PER", 0, 3), ("LOC", 8, 12)}, {("ORG", 0, 4)}]
    found = [{("PER", 0, 3), ("LOC", 8, 11)}, {("PER", 0, 4), ("LOC", 6, 9)}]
    assert answers.entity_f1(found, expected) == pytest.approx(2 / 7)


def test_perplexity_of_an_even_choice_is_its_size() -> None:
    assert answers.perplexity([math.log(1 / 8)] * 5) == pytest.approx(8)


def test_tags_become_spans_of_the_text(tmp_path: Path) -> None:
    tagged = [
        ("Ann", "B-PER"),
        ("Lee", "I-PER"),
        ("Bo", "B-PER"),
        ("left", "O"),
        ("#1", "O"),
        ("Oslo", "I-LOC"),
    ]
    rows = "".join(f"{number}\t{word}\t{tag}\t-\t-\n" for number, (word, tag) in enumerate(tagged, 1))
    (tmp_path / "tags.iob2").write_text(f"# text = ignored\n{rows}\n{rows}\n")
    first, second = read_iob2(tmp_path / "tags.iob2")
    assert first == second
    spans = {(kind, first.text[start:end]) for kind, start, end in first.entities}
    assert spans == {("PER", "Ann Lee"), ("PER", "Bo"), ("LOC", "Oslo")}


def test_an_event_is_timed_by_its_last_byte() -> None:
    chunks = [(1.0, b'data: {"n": 1}\n\ndata:{"n"'), (2.0, b": 2}\r\n\r\n: ping\n\ndata: [DONE]\n\n")]
    assert Response(200, chunks).events() == [(1.0, {"n": 1}), (2.0, {"n": 2})]


def test_generated_classifiers_differ_in_every_tensor_and_keep_the_originals_function(tmp_path: Path) -> None:
    family = Classifiers(tmp_path, "intent", "bert", BERT, EXAMPLES / "banking77")
    original, first, second = family.original_tensors, family.tensors(0), family.tensors(1)
    assert not any(np.allclose(first[name], second[name]) for name in original)
    for a in (name for name in original if "lora_A" in name):
        b = a.replace("lora_A", "lora_B")
        np.testing.assert_allclose(second[b] @ second[a], original[b] @ original[a], atol=1e-6)
    head = "base_model.model.classifier.weight"
    for row, label in enumerate(family.labels):
        np.testing.assert_array_equal(second[head][row], original[head][family.original_rows(1)[label]])


def test_only_runs_of_the_prompt_count_as_repeated() -> None:
    prompt = [1, 2, 3, 4, 5, 6, 7]
    assert answers.repeated_tokens(prompt, [9, 2, 3, 4, 5, 6, 9, 1, 2, 3]) == 5
    assert answers.repeated_tokens(prompt, prompt[::-1]) == 0


def test_a_reference_is_scored_through_the_first_token_that_was_not_chosen() -> None:
    steps = [(1, {1: -0.1}), (7, {7: -0.6, 2: -0.9}), (3, {3: -0.2})]
    assert answers.reference_logprobs([1, 2, 3], steps) == [-0.1, -0.9]
    assert answers.reference_logprobs([1, 7, 3], steps) == [-0.1, -0.6, -0.2]
    with pytest.raises(ValueError, match="token 5"):
        answers.reference_logprobs([1, 5], steps)

"""The task's own logic, with a stand-in for the model that tags tokens by rule."""

import unicodedata

import numpy as np
import pytest

from loramux.errors import InvalidInput
from loramux.parameters import TaggingParameters
from loramux.tasks import token_classification
from loramux.tasks.token_classification import Tagged, spans
from loramux.tasks.work import Model
from loramux.text.vocabulary import Vocabulary
from tests.support import tokenizers

LABELS = ("O", "B-PER", "I-PER")


@pytest.fixture(scope="module", params=["word_piece", "byte_bpe", "sentence_piece"])
def model(request):
    made = (
        tokenizers.byte_bpe(framed=True)
        if request.param == "byte_bpe"
        else getattr(tokenizers, request.param)()
    )
    return Model(
        frozenset(), Vocabulary(made.backend_tokenizer, {}, frozenset()), 64, 999, LABELS, None, 10**6
    )


def tag(model, text, starts, **options):
    """`starts` maps an offset to the label of the tokens that cover it. Every other token is O."""
    plan = token_classification.plan(text, TaggingParameters(**options), model)
    encoding = model.vocabulary.encode(text)
    logits = np.zeros((len(encoding), 3), np.float32)
    for row, (start, end) in zip(logits, encoding.offsets, strict=True):
        row[LABELS.index(next((label for at, label in starts.items() if start <= at < end), "O"))] = 9
    assert [work.ids[row] for work in plan.passes for row in work.rows] == encoding.ids
    assert max(len(work.ids) for work in plan.passes) <= model.window
    found = plan.finish(np.split(logits, np.cumsum([len(work.rows) for work in plan.passes])[:-1]))
    assert all(item["word"] == text[item["start"] : item["end"]] for item in found)
    return found


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("gap", [" ", "\r\n", "\t", "  "])
def test_offsets_index_the_callers_own_string(model, form, gap):
    name = unicodedata.normalize(form, "Zoë")
    text = gap.join(["👩‍👩‍👧", name, "met", name + ",", "in", "北京"])
    first, second = text.index(name), text.rindex(name)
    labels = {first: "B-PER", second: "B-PER", len(text) - 2: "B-PER", len(text) - 1: "I-PER"}
    found = [(item["word"], item["start"]) for item in tag(model, text, labels)]
    assert found == [(name, first), (name, second), ("北京", len(text) - 2)]


def test_a_name_whose_later_pieces_are_tagged_o_stays_whole(model):
    text = "she met Wolfgang Zyxw in paris."
    assert [item["word"] for item in tag(model, text, {8: "B-PER", 17: "I-PER"})] == ["Wolfgang Zyxw"]
    assert [item["word"] for item in tag(model, text, {8: "B-PER"}, aggregation_strategy="simple")] == ["W"]


def test_a_name_is_found_once_wherever_a_window_ends(model):
    for shift in range(70):
        text = "nothing happened here today . " * 300 + "a " * shift + "Wolfgang Zyxw left . " + "the " * 80
        start = text.index("Wolfgang")
        found = tag(model, text, {start: "B-PER", start + 9: "I-PER"})
        assert [(item["word"], item["start"]) for item in found] == [("Wolfgang Zyxw", start)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-PER I-PER B-PER O I-LOC I-LOC I-PER", "PER:0-2 PER:2-3 O:3-4 LOC:4-6 PER:6-7"),
        ("B-PER E-PER S-PER S-PER B-LOC I-LOC E-LOC I-LOC", "PER:0-2 PER:2-3 PER:3-4 LOC:4-7 LOC:7-8"),
        ("U-ORG B-ORG L-ORG", "ORG:0-1 ORG:1-3"),
        ("NOUN NOUN -LRB- IN IN", "NOUN:0-1 NOUN:1-2 -LRB-:2-3 IN:3-4 IN:4-5"),
    ],
)
def test_spans_follow_the_scheme(labels, expected):
    tags = [Tagged(label, 1, index, index + 1) for index, label in enumerate(labels.split())]
    assert " ".join(f"{span.label}:{span.start}-{span.end}" for span in spans(tags)) == expected


def test_a_stride_that_would_multiply_the_work_is_refused(model):
    with pytest.raises(InvalidInput, match="at most"):
        tag(model, "the " * 500, {}, stride=61)

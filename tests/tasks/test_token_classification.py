"""The task's own logic, with a stand-in for the model that tags tokens by rule."""

import unicodedata
from dataclasses import replace

import numpy as np
import pytest

from loramux.errors import InvalidInput
from loramux.model_files.reranking import Reranking
from loramux.parameters import TaggingParameters
from loramux.tasks import token_classification
from loramux.tasks.budget import Budget
from loramux.tasks.work import TaskModel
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
    vocabulary = Vocabulary(made.backend_tokenizer, {}, frozenset())
    return TaskModel(
        frozenset(),
        vocabulary,
        64,
        999,
        LABELS,
        None,
        10**6,
        Budget(1 << 40, 1 << 40),
        False,
        False,
        None,
        Reranking(),
        None,
        {},
    )


def tag(model, text, starts, **options):
    """`starts` maps an offset to the label of the tokens that cover it. Every other token has the first label."""
    plan = token_classification.plan(text, TaggingParameters(**options), model)
    encoding = model.vocabulary.encode(text)
    logits = np.zeros((len(encoding), len(model.labels)), np.float32)
    for row, (start, end) in zip(logits, encoding.offsets, strict=True):
        row[next((model.labels.index(label) for at, label in starts.items() if start <= at < end), 0)] = 9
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
        ("PER PER O O LOC LOC PER", "PER:0-2 O:2-3 O:3-4 LOC:4-6 PER:6-7"),
        ("B-PER I-PER MISC MISC O", "PER:0-2 MISC:2-4 O:4-5"),
        ("b-per i-per o b_loc i_loc", "per:0-2 o:2-3 loc:3-5"),
        ("B I B O", "ENTITY:0-2 ENTITY:2-3 O:3-4"),
        ("I I Na Na B P", "I:0-1 I:1-2 Na:2-3 Na:3-4 B:4-5 P:5-6"),
        ("n n o o", "n:0-1 n:1-2 o:2-3 o:3-4"),
        ("E-MAIL E-MAIL O L_NAME", "E-MAIL:0-2 O:2-3 L_NAME:3-4"),
        ("per per PER O", "per:0-2 PER:2-3 O:3-4"),
    ],
)
def test_spans_follow_the_scheme(model, labels, expected):
    labels = labels.split()
    tagger = replace(model, labels=tuple(dict.fromkeys(labels)))
    starts = {2 * index: label for index, label in enumerate(labels)}
    found = tag(tagger, " ".join("a" * len(labels)), starts, ignore_labels=[])
    spans = [f"{item['entity_group']}:{item['start'] // 2}-{item['end'] // 2 + 1}" for item in found]
    assert " ".join(spans) == expected


@pytest.mark.parametrize(
    ("labels", "tags"),
    [("O PER LOC", "PER PER LOC LOC"), ("o b-PER i-PER B_LOC I_LOC", "b-PER i-PER B_LOC I_LOC")],
)
def test_a_name_of_several_words_is_one_entity_however_its_labels_are_written(model, labels, tags):
    starts = dict(zip((0, 4, 15, 19), tags.split(), strict=True))
    found = tag(replace(model, labels=tuple(labels.split())), "Ana Silva left New York", starts)
    assert [(item["word"], item["entity_group"]) for item in found] == [
        ("Ana Silva", "PER"),
        ("New York", "LOC"),
    ]


def test_a_long_run_of_marks_gives_an_answer_in_proportion(model):
    text = "a" + "\u0301" * 2000
    found = tag(model, text, {}, aggregation_strategy="none", ignore_labels=[])
    assert 0 < sum(len(item["word"]) for item in found) < 100 * len(text)


def test_labels_to_ignore_are_bounded(model):
    labels = ["O", *map(str, range(999))]
    assert [item["word"] for item in tag(model, "a cat", {2: "B-PER"}, ignore_labels=labels)] == ["cat"]
    with pytest.raises(InvalidInput, match="`ignore_labels` has 1001 labels, and the limit is 1000"):
        tag(model, "a cat", {}, ignore_labels=[*labels, "PER"])


def test_a_stride_that_would_multiply_the_work_is_refused(model):
    with pytest.raises(InvalidInput, match="at most"):
        tag(model, "the " * 500, {}, stride=61)

"""Against transformers' own pipelines."""

import json

import pytest
import torch
import transformers

from loramux.errors import InvalidInput
from loramux.parameters import TextPair
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base
from tests.support.reference import Reference


def close_to(items):
    return [item | {"score": pytest.approx(float(item["score"]), abs=1e-4)} for item in items]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_fill_mask(engines, family):
    engine = engines(family)
    pipeline = transformers.pipeline("fill-mask", engine.model)
    mask = pipeline.tokenizer.mask_token
    for written in ("[MASK]", "<mask>"):
        one, two = "the man went to the {0} .", "the {0} bought a {0} of milk"
        assert engine.ask("fill-mask", one.format(written)) == [close_to(pipeline(one.format(mask)))]
        assert engine.ask("fill-mask", two.format(written), top_k=2) == list(
            map(close_to, pipeline(two.format(mask), top_k=2))
        )
    spaced = [" a", " the"] if family == "roberta" else ["a", "the"]
    for targets in (
        ["a", "the"],
        spaced,
        pipeline.tokenizer.tokenize("".join(f" {x.strip()}" for x in spaced)),
    ):
        assert engine.ask("fill-mask", "the [MASK]", targets=targets) == [
            close_to(pipeline(f"the {mask}", targets=spaced))
        ]


def test_a_target_is_the_token_for_that_word_at_each_mask(engines):
    engine = engines("roberta")
    names = engine.base.blueprint.vocabulary.tokenizer.id_to_token
    masks = engine.ask("fill-mask", "<mask> man saw <mask> b<mask>", targets=["a", "t"])
    assert [{names(each["token"]) for each in mask} for mask in masks] == [
        {"a", "t"},
        {"Ġa", "Ġt"},
        {"a", "t"},
    ]
    with pytest.raises(InvalidInput, match="'z' is not one token"):
        engine.ask("fill-mask", "the <mask>", targets=["z"])


def test_fill_mask_is_never_an_empty_success(engines):
    engine = engines("bert")
    for text, options, cause in [
        ("no gap here", {}, r"no mask.*\[MASK\]"),
        ("[MASK] " + "the " * 600 + "[MASK]", {"truncation": True}, "past the model's window"),
        ("a [MASK]", {"targets": ["zyxw"]}, "not one token"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            engine.ask("fill-mask", text, **options)
    assert len(engine.ask("fill-mask", "[MASK] " + "the " * 600, truncation=True)) == 1


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_pairs_and_truncation(engines, tmp_path, family):
    engine = engines(family)
    adapter = make_adapter(engine.model, tmp_path)
    digest, reference, window = (
        engine.upload(adapter),
        Reference(engine.model, "text-classification", adapter),
        engine.engine.info.window,
    )
    short, long = "hello world", "the man went to the store . " * (window // 6)
    cases = [(short, "a cat", None), (long, None, "longest_first"), (short, long, "only_second")]
    for text, pair, truncation in cases + [
        (long, long + "a", "longest_first"),
        (long + "a", long, "longest_first"),
    ] * (window < 999):
        inputs = reference.tokenizer(
            text, pair, truncation=truncation or False, max_length=window, return_tensors="pt"
        )
        expected = reference.model(**inputs).logits[0].softmax(-1).tolist()
        result = engine.ask(
            "text-classification",
            TextPair(text, pair) if pair else text,
            digest=digest,
            truncation=truncation,
        )
        assert [item["score"] for item in result] == pytest.approx(sorted(expected, reverse=True), abs=1e-4)
    with pytest.raises(InvalidInput, match="cannot make it fit"):
        engine.ask("text-classification", TextPair(long, short), digest=digest, truncation="only_second")


@pytest.mark.parametrize(
    ("labels", "problem", "function"),
    [
        (3, "multi_label_classification", torch.sigmoid),
        (1, None, torch.sigmoid),
        (1, "regression", lambda x: x),
    ],
)
def test_the_problem_type_chooses_the_function(engines, tmp_path, labels, problem, function):
    engine = engines("bert")
    adapter = make_adapter(engine.model, tmp_path, labels=labels)
    (adapter / "config.json").write_text(json.dumps({"problem_type": problem}))
    expected = function(Reference(engine.model, "text-classification", adapter).outputs("hello").logits[0])
    result = engine.ask("text-classification", "hello", digest=engine.upload(adapter), top_k=2)
    assert [item["score"] for item in result] == pytest.approx(
        sorted(expected.tolist(), reverse=True)[:2], abs=1e-4
    )


@pytest.mark.parametrize("strategy", ["first", "average", "max", "simple"])
def test_entities(tmp_path, strategy):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    base = tiny_base("bert", tmp_path, transformers.AutoModelForTokenClassification, id2label=labels)
    text = "she met wolfgang zyxw in paris on monday , and they were unhappy"
    expected = transformers.pipeline("token-classification", base, aggregation_strategy=strategy)(text)
    with LocalEngine(base) as engine:
        found = engine.ask("token-classification", text, aggregation_strategy=strategy)
    assert found
    assert found == close_to(item | {"word": text[item["start"] : item["end"]]} for item in expected)

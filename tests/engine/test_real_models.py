"""Published checkpoints, at the default quantization."""

from importlib.resources import files

import pytest

from tests.support.engines import LocalEngine


@pytest.fixture(scope="module")
def bert():
    with LocalEngine("google-bert/bert-base-uncased", quantization="auto") as engine:
        yield engine


def test_bert_fills_two_masks(bert):
    first, second = bert.ask("fill-mask", "The man went to the [MASK]. He bought a [MASK] of milk.")
    assert first[0]["token_str"] == "store"
    assert "gallon" in [candidate["token_str"] for candidate in second]
    assert bert.engine.info.quantization == "int8"
    assert bert.engine.info.weight_bytes < 0.45 * 4 * 110_000_000


def test_the_example_adapters(bert):
    banking, entities = (
        bert.upload(files("loramux") / "examples" / name) for name in ("banking77", "entities")
    )
    assert (
        bert.ask("text-classification", "My card still hasn't arrived", digest=banking)[0]["label"]
        == "card_arrival"
    )
    for shift in (0, 40):
        text = "Nothing happened here today. " * 300 + "Well, " * shift + "I flew to Argentina last week."
        found = bert.ask("token-classification", text, digest=entities)
        assert [(item["entity_group"], item["start"]) for item in found] == [("LOC", text.index("Argentina"))]


def test_gpt2_gives_five_continuations():
    with LocalEngine("openai-community/gpt2", quantization="auto") as engine:
        options = {"max_length": 50, "num_return_sequences": 5, "temperature": 1.0, "seed": 0}
        results = engine.ask("text-generation", "Help! I'm a language model", **options)
    assert len({result.text for result in results}) == 5
    assert max(result.prompt_tokens + len(result.tokens) for result in results) == 50


@pytest.mark.parametrize(
    ("model", "task", "field", "expected"),
    [
        ("dslim/bert-base-NER", "token-classification", "entity_group", ["PER", "LOC"]),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "text-classification",
            "label",
            ["POSITIVE", "NEGATIVE"],
        ),
    ],
)
def test_fine_tuned_bases(model, task, field, expected):
    with LocalEngine(model, quantization="auto") as engine:
        assert [item[field] for item in engine.ask(task, "Wolfgang loves living in Berlin")] == expected

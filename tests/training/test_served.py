"""From a labelled file to a live adapter: training moves the served answer the right way."""

import json
import random
import re

import pytest
import transformers

from tests.training.samples import sample_file, sentence, train, write_rows

QUICK = ("--epochs", 8, "--learning-rate", 0.01)


def train_and_push(cli, base_paths, base, task, folder, *flags):
    trained = train(task, base_paths[base], folder, *flags)
    pushed = cli.json("adapters", "push", "mine", folder / "adapter", "--base", base)
    assert pushed["notices"] == []
    return trained, pushed


@pytest.mark.parametrize("base", ["bert", "llama"])
def test_classification(cli, base_paths, tmp_path, base):
    trained, pushed = train_and_push(cli, base_paths, base, "text-classification", tmp_path, *QUICK)
    assert trained["labels"] == pushed["labels"] == ["007", "10", "NA"]
    unseen = sample_file(tmp_path, "text-classification", 30, seed=1)
    assert (
        cli.json("eval", "mine", "--data", unseen)["scores"]
        == trained["scores"]
        == {"accuracy": 1, "macro_f1": 1}
    )


def test_token_classification(cli, base_paths, tmp_path):
    trained, _ = train_and_push(cli, base_paths, "bert", "token-classification", tmp_path, *QUICK)
    unseen = sample_file(tmp_path, "token-classification", 30, seed=1)
    assert (
        cli.json("eval", "mine", "--data", unseen)["scores"]["entity_f1"]
        == trained["scores"]["entity_f1"]
        == 1
    )
    entities = cli.json("run", "token-classification", "mine", "the Zo.e of a")
    assert [(entity["word"], entity["entity_group"]) for entity in entities] == [("Zo.e", "PER")]

    def retagged(pattern, spelling):
        (data := tmp_path / "retagged.jsonl").write_text(re.sub(pattern, spelling, unseen.read_text()))
        return data

    for pattern, spelling in (("[A-Z]-[A-Z]+|O", lambda tag: tag[0].lower()), ("-", "_"), ("[BES]-", "")):
        assert cli.json("eval", "mine", "--data", retagged(pattern, spelling))["scores"]["entity_f1"] == 1
    refusal = cli("eval", "mine", "--data", retagged("PER", "PERSON")).error
    assert "mine cannot give PERSON." in refusal
    assert "B-PERSON, I-ORG, O, and the model's are O, B-LOC, I-LOC, B-ORG, I-ORG, B-PER, I-PER." in refusal


def test_tags_without_prefixes_mean_the_same_in_training_serving_and_eval(cli, base_paths, tmp_path):
    prefixed = sample_file(tmp_path, "token-classification")
    (bare := tmp_path / "bare.jsonl").write_text(re.sub("[BES]-", "", prefixed.read_text()))
    trained = train("token-classification", base_paths["bert"], tmp_path, *QUICK, data=bare)
    assert trained["labels"] == ["O", "LOC", "ORG", "PER"]
    cli.json("adapters", "push", "mine", tmp_path / "adapter", "--base", "bert")
    entities = cli.json("run", "token-classification", "mine", "the hello world of a")
    assert [(entity["word"], entity["entity_group"]) for entity in entities] == [("hello world", "ORG")]
    for data in (bare, prefixed):
        few = write_rows(tmp_path / "few.jsonl", map(json.loads, data.read_text().splitlines()[:15]))
        scores = cli.json("eval", "mine", "--data", few)["scores"]
        assert scores == trained["scores"] == {"entity_f1": 1, "precision": 1, "recall": 1}


@pytest.mark.parametrize(
    ("task", "base", "measure"),
    [
        ("fill-mask", "bert", "accuracy"),
        ("text-generation", "llama", "exact_match"),
        ("chat", "llama", "exact_match"),
        ("translation", "t5", "exact_match"),
    ],
)
def test_answers(cli, base_paths, tmp_path, task, base, measure):
    train_and_push(cli, base_paths, base, task, tmp_path, *QUICK)
    flags = ("--task", task) if task in ("fill-mask", "translation") else ("-p", "max_new_tokens=8")
    report = cli.json(
        "eval", "mine", "--against", base, "--data", sample_file(tmp_path, task, 10, seed=1), *flags
    )
    assert (report["against"]["scores"][measure], report["scores"][measure]) == (0, 1)
    assert [change["change"] for change in report["changes"]] == ["better"] * 10


def test_plain_text(cli, base_paths, tmp_path):
    train_and_push(cli, base_paths, "llama", "plain", tmp_path, *QUICK)
    report = cli.json(
        "eval", "mine", "--against", "llama", "--data", sample_file(tmp_path, "plain", 10, seed=1)
    )
    assert report["scores"]["perplexity"] < report["against"]["scores"]["perplexity"] / 10
    assert cli("run", "text-generation", "mine", "the card of a is once").ok == " upon a time\n"


def test_several_labels_for_one_text(cli, base_paths, tmp_path):
    chance = random.Random(0)
    labels = [chance.sample(["milk", "card"], chance.randint(0, 2)) for _ in range(80)]
    data = write_rows(
        tmp_path / "a.jsonl", [{"text": sentence(chance, *own), "labels": own} for own in labels]
    )
    train(
        "text-classification",
        base_paths["bert"],
        tmp_path,
        "--epochs",
        12,
        "--learning-rate",
        0.01,
        data=data,
    )
    cli.json("adapters", "push", "mine", tmp_path / "adapter", "--base", "bert")
    assert cli.json("eval", "mine", "--data", data)["scores"]["accuracy"] == 1


@pytest.mark.parametrize(
    "method", ["rslora", "dora", "adalora", "ia3", "prompt-tuning", "prefix-tuning", "houlsby"]
)
def test_every_method_learns_and_is_served(cli, base_paths, tmp_path, method):
    unseen = sample_file(tmp_path, "plain", 8, seed=1)
    flags = ("--method", method, "--epochs", 3, "--learning-rate", 0.03)
    train_and_push(cli, base_paths, "llama", "plain", tmp_path, *flags)
    report = cli.json("eval", "mine", "--against", "llama", "--data", unseen)
    assert report["scores"]["perplexity"] < 0.7 * report["against"]["scores"]["perplexity"]


@pytest.mark.parametrize("method", ["lora", "dora", "adalora", "ia3"])
def test_a_merged_checkpoint_answers_as_the_served_adapter(cli, base_paths, tmp_path, method):
    train_and_push(
        cli,
        base_paths,
        "bert",
        "text-classification",
        tmp_path,
        "--method",
        method,
        "--epochs",
        2,
        "--learning-rate",
        0.01,
    )
    cli.json("merge", tmp_path / "adapter", "--base", base_paths["bert"], "--out", tmp_path / "merged")
    merged = transformers.pipeline("text-classification", str(tmp_path / "merged"), top_k=None, device="cpu")
    for text in ("where is my card ?", "a gallon of milk"):
        (served,), (plain,) = cli.json("run", "text-classification", "mine", text), merged([text])
        scores = [{item["label"]: item["score"] for item in answer} for answer in (served, plain)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_houlsby_layers_learn_are_served_and_are_pulled_as_they_were_trained(cli, base_paths, tmp_path):
    flags = ("--method", "houlsby", "--epochs", 16, "--learning-rate", 0.01)
    trained, pushed = train_and_push(cli, base_paths, "bert", "text-classification", tmp_path, *flags)
    assert (pushed["method"], pushed["labels"]) == ("ADAPTERHUB_BOTTLENECK", ["007", "10", "NA"])
    unseen = sample_file(tmp_path, "text-classification", 30, seed=1)
    assert cli.json("eval", "mine", "--data", unseen)["scores"] == trained["scores"]
    assert trained["scores"]["accuracy"] == 1

    cli.json("adapters", "pull", "mine", "--out", tmp_path / "pulled")
    for name in ("adapter_config.json", "head_config.json", "pytorch_adapter.bin", "pytorch_model_head.bin"):
        assert (tmp_path / "pulled" / name).read_bytes() == (tmp_path / "adapter" / name).read_bytes()
    assert cli.json("adapters", "push", "mine", tmp_path / "pulled", "--base", "bert")["version"] == 1

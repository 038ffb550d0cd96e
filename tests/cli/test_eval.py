import json
import math

import pytest
import torch

from tests.cli.invoking import Cli
from tests.cli.test_run import texts, write_csv
from tests.support.reference import Reference

LABELS = ["NA", "007", "[bold]late[/bold]"]


@pytest.fixture
def answers(tenant, classifiers, base_paths):
    """What PEFT says for each of two pushed versions."""
    answers = []
    for adapter in classifiers:
        tenant.upload("intent", "bert", adapter)
        reference = Reference(base_paths["bert"], "text-classification", adapter)
        answers.append([LABELS[torch.tensor(reference.classify(text)).argmax()] for text in texts(20)])
    return answers


def labelled(folder, labels, *more):
    return write_csv(folder / "data.csv", [["text", "label"], *zip(texts(20), labels, strict=True), *more])


def test_accuracy_latency_and_the_exit_status(cli, answers, tmp_path):
    wrong = [LABELS[LABELS.index(label) - 1] for label in answers[1][:5]]
    command = ("eval", "intent", "--data", labelled(tmp_path, wrong + answers[1][5:]))
    report = cli.json(*command, "--min", "75%")
    assert (report["model"], report["examples"], report["scores"]["accuracy"]) == ("intent@2", 20, 0.75)
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p95"]

    missed = cli(*command, "--min", 0.76)
    assert missed.status == 3 and "accuracy is 0.75" in missed.error and "0.7500" in missed.out
    assert cli(*command, "--min", 0.5, "--min", "macro_f1=0.99").status == 3
    assert "accuracy, macro_f1" in cli(*command, "--min", "f1=0.5").error


def test_two_versions_are_compared_row_by_row(cli, answers, tmp_path):
    command = ("eval", "intent@2", "--against", "intent@1", "--data", labelled(tmp_path, answers[0]))
    differing = [row for row, (old, new) in enumerate(zip(*answers, strict=True), start=2) if old != new]
    report = cli.json(*command)
    assert differing
    assert [(change["row"], change["change"]) for change in report["changes"]] == [
        (row, "worse") for row in differing
    ]
    assert report["against"]["scores"]["accuracy"] == 1
    assert f"0 better, {len(differing)} worse" in cli(*command).ok


def test_rows_are_never_dropped_silently(cli, answers, tmp_path):
    command = ("eval", "intent", "--data", labelled(tmp_path, answers[1], ["word " * 600, "NA"]))
    assert "row 22" in cli(*command).error
    assert cli.json(*command, "--skip-bad-rows")["examples"] == 20
    assert cli.json(*command, "-p", "truncation=true")["examples"] == 21


def test_labels_that_the_model_lacks_are_named(cli, answers, tmp_path):
    assert "are not those of intent" in cli("eval", "intent", "--data", labelled(tmp_path, ["7"] * 20)).error
    outcome = cli("eval", "intent", "--data", labelled(tmp_path, ["refund", *answers[1][1:]]))
    assert "0.9500" in outcome.ok and "refund" in outcome.err


def test_labels_are_read_in_each_models_own_spelling(cli, answers, classifiers, tmp_path):
    def push(name, labels):
        cli.json("adapters", "push", name, classifiers[0], "--base", "bert", "--labels", ",".join(labels))
        return [labels[LABELS.index(answer)] for answer in answers[0]]

    push("upper", ["LOST CARD", "MILK", "LATE"])
    typed = [label.title() for label in push("lower", ["lost_card", "milk", "late"])]
    report = cli.json("eval", "lower", "--against", "upper", "--data", labelled(tmp_path, typed))
    assert report["scores"] == report["against"]["scores"] == {"accuracy": 1, "macro_f1": 1}
    assert {change["change"] for change in report["changes"]} == {"neither"}

    exact = push("cased", ["card", "Card", "CARD"])
    assert cli.json("eval", "cased", "--data", labelled(tmp_path, exact))["scores"]["accuracy"] == 1
    other = ["Card" if label == "card" else "card" for label in exact]
    assert cli.json("eval", "cased", "--data", labelled(tmp_path, other))["scores"]["accuracy"] == 0
    refusal = cli("eval", "cased", "--data", labelled(tmp_path, ["cArd", *exact[1:]])).error
    assert "'cArd' could be 'card' or 'Card' or 'CARD'" in refusal


def test_a_name_whose_traffic_is_split_needs_a_version(cli, answers, server, tenant, tmp_path):
    data = ("--data", labelled(tmp_path, answers[0], *[["a", "NA"]] * 20))
    key = server.admin.post(f"/v1/tenants/{tenant.name}/keys", json={"scopes": ["infer"]}).json()["key"]
    without_manage = Cli(server.url, key)
    assert without_manage.json("eval", "intent", *data)["model"] == "intent@2"

    asks = "split between intent@1 and intent@2. Name the version"
    tenant.http.put("/v1/adapters/intent/traffic", json={"weights": {1: 99, 2: 1}}).raise_for_status()
    assert asks in cli("eval", "intent", *data).error
    assert asks in cli("eval", "intent@2", "--against", "intent", *data).error
    assert cli.json("eval", "intent@2", *data)["model"] == "intent@2"
    tenant.http.put("/v1/adapters/intent/traffic", json={"weights": {1: 50, 2: 50}}).raise_for_status()
    assert asks in without_manage("eval", "intent", *data).error


def test_perplexity_is_that_of_transformers(cli, base_paths, tmp_path):
    reference, loss, tokens = Reference(base_paths["llama"], "text-generation"), 0, 0
    for text in texts(5):
        ids = torch.tensor(reference.prompt_ids(text))
        loss += torch.nn.functional.cross_entropy(
            reference.outputs(text).logits[0, :-1], ids[1:], reduction="sum"
        )
        tokens += len(ids) - 1
    (data := tmp_path / "data.txt").write_text("\n".join(texts(5)))
    command = ("eval", "llama", "--data", data)
    assert cli.json(*command)["scores"] == {"perplexity": pytest.approx(math.exp(loss / tokens), rel=1e-4)}
    assert cli(*command, "--max", 2).status == 3
    assert "lower is better" in cli(*command, "--min", 0.5).error


def test_a_masked_word_is_scored_by_its_rank(cli, base_paths, tmp_path):
    reference = Reference(base_paths["bert"], "fill-mask")
    (ranked,) = reference.fill_mask("the [MASK] went", top_k=9)
    words = [reference.tokenizer.decode([ranked[rank][0]]) for rank in (0, 3, 4, 8)]
    (data := tmp_path / "data.jsonl").write_text(
        "\n".join(json.dumps({"text": "the [MASK] went", "answer": w}) for w in words)
    )
    assert cli.json("eval", "bert", "--task", "fill-mask", "--data", data)["scores"] == {
        "accuracy": 0.25,
        "top_5_accuracy": 0.75,
    }

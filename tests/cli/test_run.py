import csv
import json
import random

import openpyxl
import pytest

from loramux.cli.terminal import harmless
from tests.cli.invoking import Cli
from tests.support.models import make_adapter
from tests.support.reference import Reference
from tests.support.server import wait_for
from tests.support.tokenizers import CORPUS

WORDS = " ".join(CORPUS).split()


def texts(count):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, 12))) for _ in range(count)]


def write_csv(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def read_csv(path, delimiter=","):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def answer(tenant, model, task, inputs, **parameters):
    response = tenant.http.post(
        f"/v1/models/{model}/{task}", json={"inputs": inputs, "parameters": parameters}
    )
    return response.raise_for_status().json()


@pytest.fixture
def intent(tenant, classifiers):
    tenant.upload("intent", "bert", classifiers[0])


def test_classification(cli, intent, classifiers, base_paths):
    reference = Reference(base_paths["bert"], "text-classification", classifiers[0])
    (labels,) = cli.json("run", "text-classification", "intent", "my card", "--pair", "hello")
    expected = dict(
        zip(["NA", "007", "[bold]late[/bold]"], reference.classify("my card", "hello"), strict=True)
    )
    assert {item["label"]: item["score"] for item in labels} == pytest.approx(expected, abs=1e-4)
    rows = [
        line.split()
        for line in cli("run", "text-classification", "intent", "-", stdin="my card\n").ok.splitlines()
    ]
    assert sorted(float(score) for _, score in rows[2:]) == pytest.approx(
        sorted(reference.classify("my card")), abs=2e-4
    )
    assert {label for label, _ in rows[2:]} == expected.keys()


@pytest.mark.parametrize("text", ["the [MASK] went", "the [MASK] went to the <mask>"])
def test_fill_mask(cli, tenant, text):
    rows = [
        line.split()[:2] for line in cli("run", "fill-mask", "bert", text, "--top-k", 2).ok.splitlines()[2:]
    ]
    masks = answer(tenant, "bert", "fill-mask", text, top_k=2)
    masks = masks if "<mask>" in text else [masks]
    assert rows == [[str(number), item["token_str"]] for number, mask in enumerate(masks, 1) for item in mask]


def test_token_classification(cli, tenant, base_paths, tmp_path):
    tenant.upload(
        "tags", "bert", make_adapter(base_paths["bert"], tmp_path, "token-classification", labels=["A", "B"])
    )
    rows = [
        line.split() for line in cli("run", "token-classification", "tags", "Zoë met him").ok.splitlines()[2:]
    ]
    assert [(row[0], row[3], row[4]) for row in rows] == [
        ("Zoë", "0", "3"),
        ("met", "4", "7"),
        ("him", "8", "11"),
    ]


@pytest.mark.parametrize("chat", [False, True])
def test_generation_streams_the_greedy_text(cli, base_paths, chat):
    prompt = [{"role": "user", "content": "hello"}] if chat else "hello"
    expected = Reference(base_paths["llama"], "text-generation").generate(prompt, 6)
    shown = cli("run", "text-generation", "llama", "hello", "--max-new-tokens", 6, *["--chat"] * chat).ok
    assert shown.strip() == harmless(expected, keep="\n\t").strip()


def test_the_servers_refusal_is_one_line(cli):
    assert "top_kk" in cli("run", "fill-mask", "bert", "[MASK]", "-p", "top_kk=1").error
    assert "absent" in cli("run", "text-generation", "absent", "hello").error
    assert "absent" in cli("run", "text-generation", "absent", "hello", "--chat").error


def test_a_file_keeps_its_order_and_columns_and_reports_bad_rows(cli, tenant, intent, tmp_path):
    good = texts(150)
    rows = [[number, text, "=1+1"] for number, text in enumerate(good)]
    rows[40:40] = [["empty", "", "x"], ["long", "word " * 600, "x"]]
    source = write_csv(tmp_path / "in.csv", [["id", "Text", "score"], *rows], ";")
    command = ("run", "text-classification", "intent", "--file", source, "--out", tmp_path / "out.csv")
    outcome = cli(*command, "--batch-size", 7)
    assert "2 of 152 rows failed" in outcome.error
    assert "Row 42: 'Text' is empty" in outcome.err and "Row 43: " in outcome.err

    written = read_csv(tmp_path / "out.csv", ";")
    assert [(row["id"], row["Text"]) for row in written] == [(str(row[0]), row[1]) for row in rows]
    assert [row["id"] for row in written if row["error"]] == ["empty", "long"]
    answered = [row for row in written if not row["error"]]
    best = [labels[0] for labels in answer(tenant, "intent", "text-classification", good)]
    assert [row["predicted_label"] for row in answered] == [item["label"] for item in best]
    assert [float(row["score (5)"]) for row in answered] == pytest.approx(
        [item["score"] for item in best], abs=1e-4
    )
    assert {row["score"] for row in answered} == {"'=1+1"}
    assert "--overwrite" in cli(*command).error


def test_a_wrong_parameter_ends_the_run_and_writes_nothing(cli, intent, tmp_path):
    source = write_csv(tmp_path / "in.csv", [["text"], *([text] for text in texts(50))])
    outcome = cli(
        "run", "text-classification", "intent", "--file", source, "--out", tmp_path / "a.csv", "-p", "nope=1"
    )
    assert "nope" in outcome.error
    assert list(tmp_path.iterdir()) == [source]


def test_a_rate_limit_is_waited_out_and_one_version_answers_all(server, classifiers, tmp_path):
    limited = server.new_tenant()
    for adapter in classifiers:
        limited.upload("intent", "bert", adapter)
    cli = Cli(server.url, limited.key)
    cli.json("adapters", "route", "intent", "1=50", "2=50")
    server.admin.patch(
        f"/v1/tenants/{limited.name}", json={"limits": {"requests_per_second": 10}}
    ).raise_for_status()
    (source := tmp_path / "in.txt").write_text("my card\n" * 25)
    out = tmp_path / "out.xlsx"
    summary = cli.json(
        "run", "text-classification", "intent", "--file", source, "--out", out, "--batch-size", 1
    )
    assert summary["model"] in ("intent@1", "intent@2")
    scores = [row[2] for row in list(openpyxl.load_workbook(out).active.values)[1:]]
    assert scores == pytest.approx([scores[0]] * 25, abs=1e-4)
    wait_for(lambda: server.metric("requests_total", tenant=limited.name, status="rate_limited"))


def test_a_threshold_lists_every_label_above_it(cli, intent, tmp_path):
    (source := tmp_path / "in.txt").write_text("my card\n")
    row = cli.json("run", "text-classification", "intent", "--file", source, "--threshold", 0)
    assert sorted(row["predicted_label"]) == ["007", "NA", "[bold]late[/bold]"]


def test_prompts_and_conversations_in_a_file(cli, base_paths, tmp_path):
    reference = Reference(base_paths["llama"], "text-generation")
    prompts = texts(3)
    for column, inputs in (
        ("prompt", prompts),
        ("messages", [[{"role": "user", "content": p}] for p in prompts]),
    ):
        (source := tmp_path / "in.jsonl").write_text("\n".join(json.dumps({column: item}) for item in inputs))
        out = cli("run", "text-generation", "llama", "--file", source, "--max-new-tokens", 4, "--json").ok
        generated = [json.loads(line)["generated_text"].strip() for line in out.rstrip("\n").split("\n")]
        assert generated == [reference.generate(item, 4).strip() for item in inputs]

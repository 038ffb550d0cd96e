"""Gates, shadows, guards, usage and keys on real models, over REST and gRPC and through the commands."""

import csv
import io
from datetime import UTC, datetime, timedelta

import grpc
import openpyxl
import pytest
from google.protobuf import json_format
from safetensors.torch import load_file, save_file

from loramux.v1 import gates_pb2
from tests.api.rpcs import Rpcs
from tests.api.zoo import ADAPTERS, CHAT, LABELS, MASKED, TEXTS
from tests.cli.invoking import Cli
from tests.cli.test_run import texts, write_csv
from tests.support.server import wait_for

QUESTION = {"question": "Who went?", "context": TEXTS[1]}


def verdict(tenant, name):
    def ended():
        evaluation = tenant.http.get(f"/v1/adapters/{name}").json()["versions"][-1]["evaluation"]
        return evaluation["state"] != "running" and evaluation

    return wait_for(ended)


def twin_of(folder, destination, scale=1.0):
    """The same adapter in other bytes, or with `scale`, another."""
    destination.mkdir()
    for file in folder.iterdir():
        (destination / file.name).write_bytes(file.read_bytes())
    tensors = load_file(folder / "adapter_model.safetensors")
    tensors = {name: value * (-scale if "lora_" in name else 1) for name, value in tensors.items()}
    save_file(tensors, destination / "adapter_model.safetensors")
    return destination


def own_answer(zoo, name, inputs, parameters):
    """What the adapter says, in the form of `expected`."""
    task = ADAPTERS[name][1]
    if isinstance(inputs, list):
        chat = zoo.openai.chat.completions.create(model=name, messages=inputs, max_tokens=4, temperature=0)
        return chat.choices[0].message.content
    result = zoo.post(name, task, inputs, **parameters)
    return {
        "text-classification": lambda: result[0][0]["label"].upper(),  # Spelling does not matter.
        "token-classification": lambda: result,
        "fill-mask": lambda: result[0]["token_str"],
        "question-answering": lambda: result["answer"],
        "text-generation": lambda: result[0]["generated_text"],
        "summarization": lambda: result[0]["summary_text"],
    }[task]()


@pytest.mark.parametrize(
    ("name", "inputs", "metric", "wrong"),
    [
        ("intent", {"text": TEXTS[0], "text_pair": TEXTS[1]}, "accuracy", "other"),
        ("entities", TEXTS[1], "entity_f1", None),
        ("filler", MASKED, "accuracy", "no such word"),
        ("answerer", QUESTION, "exact_match", ["no", "such answer"]),
        ("writer", TEXTS[0], "exact_match", "no such text"),
        ("writer", CHAT, "exact_match", "no such text"),
        ("rewriter", TEXTS[0], "exact_match", "no such text"),
    ],
)
def test_each_task_is_scored_and_shadowed(zoo, tenant, tmp_path, name, inputs, metric, wrong):
    base, task, _ = ADAPTERS[name]
    parameters = {"max_new_tokens": 4} if name.endswith("writer") else {}
    right = own_answer(zoo, name, inputs, parameters)
    examples = [{"inputs": inputs, "expected": expected} for expected in (right, wrong or [])]
    tenant.upload(name, base, zoo.folders[name])
    gate = {"task": task, "examples": examples, "max_drop": 0, "parameters": parameters}
    tenant.http.put(f"/v1/adapters/{name}/gate", json=gate).raise_for_status()
    assert tenant.upload(name, base, twin_of(zoo.folders[name], tmp_path / "twin"))["traffic"] == {"1": 100}
    found, score = verdict(tenant, name), 0.5 if wrong else pytest.approx(2 / 3)
    assert [found[field] for field in ("state", "metric", "score", "live_score")] == [
        "passed",
        metric,
        score,
        score,
    ]

    rule = tenant.http.put(
        f"/v1/adapters/{name}/traffic", json={"shadow": {"version": 1, "percent": 100}}
    ).json()
    assert (rule["traffic"], rule["shadow"]) == ({"2": 100}, {"version": 1, "percent": 100})
    # Equal versions agree though they sample.
    sampled = parameters | ({"temperature": 1.5} if name == "writer" else {})
    body = {"inputs": TEXTS[0] if inputs is CHAT else inputs, "parameters": sampled}
    tenant.http.post(f"/v1/models/{name}/{task}", json=body).raise_for_status()
    path = f"/v1/adapters/{name}/versions/1/stats"
    wait_for(lambda: any(tenant.http.get(path).json()["shadow"].values()))
    assert tenant.http.get(path).json()["shadow"] == {"compared": 1, "agreed": 1, "dropped": 0}


def test_push_waits_for_the_verdict_that_eval_would_give(server, zoo, tenant, tmp_path):
    cli, folder = Cli(server.url, tenant.key), zoo.folders["intent"]
    labels = [best[0]["label"] for best in zoo.post("intent", "text-classification", texts(20))]
    rows = [["text", "label"], *zip(texts(20), labels, strict=True), ["=" + "word " * 600, labels[0]]]
    data = write_csv(tmp_path / "data.csv", rows)
    push = ("adapters", "push", "intent", folder, "--base", "bert")
    cli.json(*push)
    assert "has no gate" in cli("adapters", "gate", "intent").error
    cli.json("adapters", "gate", "intent", "--data", data, "--max-drop", 0.01)
    assert cli.json("adapters", "gate", "intent", "--data", data)["max_drop"] == 0.01

    failed = cli(*push, "--labels", ",".join(LABELS[1:] + LABELS[:1]))
    assert failed.status == 3
    assert "intent@2 failed its gate: accuracy 0.0000, against 0.9524" in failed.out  # One text is too long.
    assert "newly gets 20 examples wrong" in failed.out and "100% to version 1" in failed.out
    assert "say `force`" in cli("adapters", "route", "intent", 2).error

    cli.json("adapters", "gate", "intent", "-p", "truncation=true", "--max-drop", 1)
    pushed = cli.json("adapters", "push", "intent", twin_of(folder, tmp_path / "other", 9), "--base", "bert")
    scored = cli.json("eval", "intent@3", "--against", "intent@1", "--data", data, "-p", "truncation=true")
    assert (pushed["traffic"], pushed["evaluation"]["state"]) == ({"3": 100}, "passed")
    assert pushed["evaluation"]["score"] == scored["scores"]["accuracy"]
    assert pushed["evaluation"]["live_score"] == scored["against"]["scores"]["accuracy"]

    routed = cli(
        "adapters", "route", "intent", "1=90", "3=10", "--shadow", "2=5", "--max-error-rate", 0.05
    ).ok
    assert "Version 2 shadows 5%" in routed and "a guard sends 100% to version 1" in routed
    assert "intent@2 failed its gate" in cli("adapters", "show", "intent").ok
    assert "The guard on version 3 has ended" in cli("adapters", "route", "intent", 2, "--force").err
    assert [each["requests"] for each in cli.json("adapters", "stats", "intent")] == [21, 0, 21]
    assert "failed" in cli("adapters", "stats", "intent").ok
    assert cli("adapters", "gate", "intent", "--delete").ok
    assert tenant.http.get("/v1/adapters/intent").json()["gate"] is None


def test_over_grpc(server, zoo, channel, tenant, tmp_path):
    rpc = Rpcs(channel, tenant.key)
    tenant.upload("tags", "bert", zoo.folders["entities"])
    examples = [{"inputs": "Zoë met Ada", "expected": [{"label": "per", "start": 0, "end": 3}]}]
    gate = json_format.ParseDict(
        {"task": "token-classification", "examples": examples, "min_score": 1}, gates_pb2.Gate()
    )
    stored = rpc("SetGate", name="tags", gate=gate).gate
    assert stored == rpc("GetGate", name="tags").gate
    assert tenant.http.get("/v1/adapters/tags/gate").json()["examples"][0]["expected"] == [
        {"entity_group": "PER", "start": 0, "end": 3}
    ]
    tenant.upload("tags", "bert", twin_of(zoo.folders["entities"], tmp_path / "twin"))
    found = verdict(tenant, "tags")
    assert rpc("GetAdapter", name="tags").adapter.versions[1].evaluation.reason == found["reason"]

    rule = {"name": "tags", "weights": {1: 90, 2: 10}, "guard": {"max_latency_ratio": 2}}
    assert rpc.refusal("SetTraffic", **rule).code() == grpc.StatusCode.FAILED_PRECONDITION
    guard = rpc("SetTraffic", **rule, force=True).adapter.guard
    assert (guard.version, dict(guard.restores), guard.HasField("max_error_rate")) == (2, {1: 100}, False)
    rpc("DeleteGate", name="tags")
    assert rpc.refusal("GetGate", name="tags").code() == grpc.StatusCode.NOT_FOUND

    tokens = rpc("TagTokens", model="tags@1", texts=TEXTS).usage.prompt_tokens
    stats = rpc("GetVersionStats", name="tags", version=1)
    assert (stats.requests, stats.errors, stats.latency.p50 > 0) == (1, 0, True)
    first = rpc(
        "ListUsage", group_by=["version", "day"], start=datetime.now(UTC) - timedelta(hours=2), page_size=1
    )
    assert (first.items[0].version, first.items[0].prompt_tokens) == (1, tokens)
    [second] = rpc("ListUsage", group_by=["version", "day"], page_token=first.next_page_token).items
    assert (second.version, second.requests, second.compute_seconds > 0) == (2, 0, True)


def test_an_upload_says_what_traffic_is_and_heeds_if_match(zoo, tenant):
    tenant.upload("intent", "bert", zoo.folders["intent"])
    tagger = tenant.upload("intent", "bert", zoo.folders["entities"])
    assert tagger["traffic"] == {"1": 100}
    assert "does not serve text-classification" in tagger["notices"][-1]
    split = {"weights": {"1": 50, "2": 50}}
    assert tenant.http.put("/v1/adapters/intent/traffic", json=split).json()["code"] == "needs_force"
    seen = tenant.http.get("/v1/adapters/intent").headers["etag"]
    assert tenant.http.put("/v1/adapters/intent/traffic?force=true", json=split).is_success
    tenant.http.headers["if-match"] = seen
    assert tenant.try_upload("intent", "bert", zoo.folders["entailer"], activate=True).status_code == 412


def test_usage_and_keys(server, zoo, channel, tenant, tmp_path):
    admin = Cli(server.url, server.admin_key)
    made = admin.json("tenants", "keys", "create", tenant.name, "--name", "=ci", "--expires-at", "2999-01-01")
    assert (made["name"], made["expires_at"], made["last_used_at"]) == ("=ci", "2999-01-01T00:00:00Z", None)
    cli, http = Cli(server.url, made["key"]), server.client(made["key"])
    assert http.get("/v1/me").json() == {
        "tenant": tenant.name,
        "scopes": ["infer", "manage"],
        "key_id": made["id"],
        "key_name": "=ci",
    }
    size = cli.json("adapters", "push", "007", zoo.folders["writer"], "--base", "llama")["size_bytes"]
    assert f"=ci ({made['id']})" in cli("adapters", "history", "007").ok
    assert "=ci" in admin("tenants", "keys", "list", tenant.name).ok
    shown = Rpcs(channel, server.admin_key)("GetTenant", name=tenant.name).tenant
    assert (shown.adapter_count, shown.storage_bytes, shown.bases) == (1, size, ["llama"])

    counted = http.post("/v1/completions", json={"model": "007", "prompt": "Hi", "max_tokens": 3}).json()[
        "usage"
    ]
    assert http.post("/v1/models/007/text-generation", json={"inputs": 5}).status_code == 400
    [row] = http.get("/v1/usage", params={"group_by": ["adapter", "task"], "start": "2020-01-01"}).json()[
        "items"
    ]
    assert row.pop("compute_seconds") > 0
    assert row == {
        "adapter": "007",
        "task": "text-generation",
        "requests": 2,
        "errors": 1,
        "prompt_tokens": counted["prompt_tokens"],
        "generated_tokens": counted["completion_tokens"],
    }
    assert admin.json("usage", "--tenant", tenant.name) == cli.json("usage")
    assert cli.json("usage", "--end", "2020-01-01") == []
    assert "007" in cli("usage").ok
    [line] = csv.DictReader(io.StringIO(cli("usage", "--csv", "--group-by", "adapter,day").ok))
    assert (line["adapter"], line["requests"], line["day"][-10:]) == ("007", "2", "T00:00:00Z")
    cli("usage", "--out", tmp_path / "usage.xlsx")
    assert openpyxl.load_workbook(tmp_path / "usage.xlsx").active["C2"].value == "007"
    assert "`start`" in cli("usage", "--start", "yesterday").error

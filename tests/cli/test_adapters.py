import json
import shutil
import subprocess
import sys

import httpx
import pytest

from tests.cli.invoking import Cli
from tests.support.adapter_files import edit_config
from tests.support.hub import Hub
from tests.support.models import make_adapter
from tests.support.reference import Reference

TEXT = "where is my card ?"


def push(cli, source, *flags):
    return cli.json("adapters", "push", "intent", source, "--base", "bert", *flags)


def traffic(cli):
    return cli.json("adapters", "show", "intent")["traffic"]


def test_sentence_transformers_subfolders_go_up_and_come_down(cli, base_paths, tmp_path):
    folder = make_adapter(base_paths["bert"], tmp_path / "embedder", "feature-extraction")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 77}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    push(cli, folder)
    expected = (
        Reference(base_paths["bert"], "feature-extraction", folder).outputs(TEXT).last_hidden_state[0, 0]
    )
    assert cli.json("run", "feature-extraction", "intent", TEXT) == pytest.approx(expected.tolist(), abs=1e-4)
    assert {model["id"]: model["max_model_len"] for model in cli.json("models")}["intent"] == 77
    cli.json("adapters", "pull", "intent", "--out", tmp_path / "pulled")
    assert (tmp_path / "pulled/1_Pooling/config.json").read_text() == '{"pooling_mode_cls_token": true}'


def test_an_adapters_life(cli, classifiers):
    assert "Pushed intent@1" in cli("adapters", "push", "intent", classifiers[0], "--base", "bert").ok
    assert "already there" in cli("adapters", "push", "intent", classifiers[0], "--base", "bert").ok
    assert push(cli, classifiers[1], "--no-activate")["version"] == 2
    assert traffic(cli) == {"1": 100}

    assert "10% to version 2" in cli("adapters", "route", "intent", "1=90", "2=10%").ok
    assert "100" in cli("adapters", "route", "intent", "1=90").error
    cli.json("adapters", "route", "intent", "2")
    assert traffic(cli) == {"2": 100}
    assert cli.json("adapters", "rollback", "intent")["traffic"] == {"1": 90, "2": 10}
    assert "90% to version 1" in cli("adapters", "list").ok
    assert "NA, 007, [bold]late[/bold]" in cli("adapters", "show", "intent").ok

    changes = cli.json("adapters", "history", "intent")
    assert len(changes) >= 5
    assert cli.json("adapters", "history", "intent", "--limit", 2) == changes[:2]
    assert changes[0]["action"] in cli("adapters", "history", "intent").ok

    assert "traffic" in cli("adapters", "delete", "intent@2").error
    cli.json("adapters", "route", "intent", "1")
    assert cli("adapters", "delete", "intent@2").ok == "Deleted intent@2.\n"
    cli.json("adapters", "delete", "intent")
    assert cli.json("adapters", "list") == []


@pytest.mark.parametrize("form", ["folder", "zip", "gztar"])
def test_a_trainers_checkpoint_is_sent_without_its_extras(cli, classifiers, tmp_path, monkeypatch, form):
    checkpoint = shutil.copytree(classifiers[0], tmp_path / "run" / "checkpoint-500")
    (checkpoint / "optimizer.pt").write_bytes(bytes(100_000))
    source = (
        tmp_path / "run"
        if form == "folder"
        else shutil.make_archive(tmp_path / "packed", form, tmp_path, "run")
    )
    sent, send = [], httpx.Client.send

    def recording(client, request, **options):
        sent.append(request.read())
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", recording)
    digest = push(cli, source)["digest"]
    assert b"adapter_model.safetensors" in b"".join(sent)
    assert b"optimizer.pt" not in b"".join(sent)
    assert push(cli, classifiers[0])["digest"] == digest


def test_several_checkpoints_are_listed(cli, classifiers, tmp_path):
    for step, adapter in zip((500, 1000), classifiers, strict=True):
        shutil.copytree(adapter, tmp_path / f"checkpoint-{step}")
    assert (
        "'checkpoint-500', 'checkpoint-1000'"
        in cli("adapters", "push", "a", tmp_path, "--base", "bert").error
    )


def test_labels_task_and_notices(cli, classifiers, tmp_path):
    folder = shutil.copytree(classifiers[0], tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"task_type": None}))
    command = ("adapters", "push", "intent", folder, "--base", "bert")
    assert "task" in cli(*command).error
    unnamed = cli(*command, "--task", "text-classification")
    assert unnamed.ok and "Note: " in unnamed.err and "LABEL_0" in unnamed.err
    assert push(cli, folder, "--task", "text-classification", "--labels", "a,b,Zoë")["labels"] == [
        "a",
        "b",
        "Zoë",
    ]


def test_another_base_needs_its_flag(cli, classifiers, base_paths, tmp_path):
    folder = shutil.copytree(classifiers[0], tmp_path / "copy")
    edit_config(folder, base_model_name_or_path=f"acme/{base_paths['bert'].name}-instruct")
    assert "--allow-other-base" in cli("adapters", "push", "intent", folder, "--base", "bert").error
    assert push(cli, folder, "--allow-other-base")["version"] == 1


def test_pull_gives_a_folder_that_peft_loads(cli, classifiers, base_paths, tmp_path):
    push(cli, classifiers[0])
    push(cli, classifiers[1], "--no-activate")
    out = tmp_path / "pulled"

    def answer(folder):
        return Reference(base_paths["bert"], "text-classification", folder).classify(TEXT)

    assert cli.json("adapters", "pull", "intent", "--out", out)["version"] == 1
    assert answer(out) == answer(classifiers[0])
    assert "--overwrite" in cli("adapters", "pull", "intent@2", "--out", out).error
    cli.json("adapters", "pull", "intent@2", "--out", out, "--overwrite")
    assert answer(out) == answer(classifiers[1])
    assert json.loads((out / "config.json").read_text())["id2label"]["1"] == "007"


def test_a_hub_id_is_fetched_by_the_client(cli, server, tenant, classifiers, tmp_path):
    files = {f"v2/{path.name}": path.read_bytes() for path in classifiers[0].iterdir()}

    def run(source):
        command = [
            sys.executable,
            "-m",
            "loramux",
            "adapters",
            "push",
            "intent",
            source,
            "--base",
            "bert",
            "--json",
        ]
        command += ["--url", server.url, "--key", tenant.key]
        return subprocess.run(command, env=hub.env, cwd=tmp_path, capture_output=True, text=True)

    with Hub("acme/intent", files | {"v2/optimizer.pt": b"x"}, cache=tmp_path) as hub:
        pushed, missing = run("acme/intent/v2@main"), run("acme/absent")
    assert pushed.returncode == 0, pushed.stderr
    assert json.loads(pushed.stdout)["digest"] == push(cli, classifiers[0])["digest"]
    assert hub.fetched == files.keys() - {"v2/README.md"}
    assert missing.returncode == 1 and "neither a path here nor a Hub repository" in missing.stderr


def test_refusals_are_one_line(cli, server, classifiers, tmp_path):
    assert "--key or set LORAMUX_KEY" in Cli(server.url)("adapters", "list").error
    assert "key" in Cli(server.url, "wrong")("adapters", "push", "a", classifiers[0], "--base", "bert").error
    assert "absent" in cli("adapters", "push", "a", classifiers[0], "--base", "absent").error
    assert "is not there" in cli("adapters", "push", "a", tmp_path / "absent", "--base", "bert").error
    assert "[b]x" in cli("adapters", "show", "[b]x").error
    assert "not as loramux does" in cli("adapters", "list", "--url", server.metrics_url).error

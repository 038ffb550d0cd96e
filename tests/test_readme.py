"""The README's requests, as written, against what `loramux serve` starts when given nothing."""

import json
import re
import shutil
import subprocess
import sys
import warnings

import pytest

from loramux.config import DEFAULT_BASES
from loramux.engine.models.checkpoint import locate
from loramux.errors import StartupError
from tests.cli.invoking import Cli
from tests.cluster.services import find
from tests.support.server import ROOT, Server

README = (ROOT / "README.md").read_text()


def chatting_gpt2(folder):
    """GPT-2, shown two questions with their answers, and stopped at the end of a line."""
    shutil.copytree(locate("openai-community/gpt2").path, folder)
    shown = "Q: What is the capital of Italy?\nA: Rome\nQ: What is the capital of Japan?\nA: Tokyo\n"
    (folder / "chat_template.jinja").write_text(shown + "Q: {{ messages[-1].content }}\nA:")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 198}))
    return folder


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("default"), {}
    assert DEFAULT_BASES["smollm"] == "HuggingFaceTB/SmolLM2-135M-Instruct"  # A wrong name gets a 404 too.
    try:
        locate(DEFAULT_BASES["smollm"])
    except StartupError as error:  # Some mirrors of the Hub hold only the best-known models.
        if not re.search(r"\b40[34]\b", str(error.__context__)):
            raise
        warnings.warn(f"GPT-2 stands in for the default chat model. {error}", stacklevel=1)
        models = DEFAULT_BASES | {"smollm": chatting_gpt2(folder / "gpt2")}
        config = {"bases": {name: {"model": model} for name, model in models.items()}, "examples": True}
    with Server(folder, config, admin_key=None) as server:
        yield server


@pytest.fixture
def run(default_server):
    def run(program, text):
        text = text.replace("localhost:8000", f"127.0.0.1:{default_server.http_port}")
        text = text.replace("localhost:8001", default_server.grpc_target)
        return subprocess.run([program, "-c", text], capture_output=True, text=True, check=True).stdout

    return run


def test_the_curl_requests(run):
    find("curl", "httpx")
    labels, masks, entities = (json.loads(run("sh", line)) for line in re.findall("^curl .*", README, re.M))
    assert [label["label"] for label in labels[0]] == ["card_arrival"]
    assert masks[0][0]["token_str"] == "store"
    assert "gallon" in [candidate["token_str"] for candidate in masks[1]]
    assert [(entity["entity_group"], entity["word"]) for entity in entities] == [("LOC", "Argentina")]


def test_the_grpcurl_request(run):
    find("grpcurl", "grpc")
    [line] = re.findall("^grpcurl .*", README, re.M)
    answer = json.loads(run("sh", line))
    assert (answer["model"], answer["results"][0]["labels"][0]["label"]) == ("banking77@1", "card_arrival")


def test_the_python_request(run):
    [program] = re.findall("```python\n(.*?)```", README, re.S)
    assert "Paris" in run(sys.executable, program)


def test_the_commands_from_a_file_to_a_score(default_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, days in {"tickets": ("Monday", "Tuesday", "Friday"), "held-out": ("Sunday",)}.items():
        rows = [f"I lost my card on {day},card\nThe app crashed on {day},app\n" for day in days]
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(rows))
    train, push, score, gate = (line.split() for line in re.findall("^loramux (?!serve)(.*)", README, re.M))
    cli = Cli(default_server.url)
    assert cli(*train).ok and cli(*push).ok
    assert cli.json(*score)["scores"]["accuracy"] == 1
    assert cli(*gate).ok and cli(*push).ok


def test_every_link_in_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, target) for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 20
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []

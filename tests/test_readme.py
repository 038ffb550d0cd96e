"""The README's requests, as written, against what `loramux serve` starts when given nothing."""

import json
import re
import subprocess
import sys

import pytest

from tests.cluster.services import find
from tests.support.server import ROOT, Server

README = (ROOT / "README.md").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("default"), admin_key=None) as server:

        def run(program, text):
            text = text.replace("localhost:8000", f"127.0.0.1:{server.http_port}")
            text = text.replace("localhost:8001", server.grpc_target)
            return subprocess.run([program, "-c", text], capture_output=True, text=True, check=True).stdout

        yield run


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


def test_every_link_in_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, target) for page in pages for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 20
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []

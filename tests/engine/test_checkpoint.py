"""Fetching a base from the Hub."""

import json
import subprocess
import sys

import pytest

from tests.support.hub import COMMIT, Hub

NEEDED = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "config.json"]
NEEDED += ["1_Pooling/config.json", "tokenizer_config.json", "vocab.txt"]
UNNEEDED = ["README.md", "pytorch_model.bin", "onnx/config.json", "onnx/model.onnx"]
LOCATE = """
import json, sys
from loramux.engine.models.checkpoint import locate
from loramux.errors import StartupError
try:
    found = locate(*sys.argv[1:])
except StartupError as error:
    print(json.dumps(str(error)))
else:
    files = [path for path in found.path.rglob("*") if path.is_file()]
    print(json.dumps([found.commit, {str(path.relative_to(found.path)): path.read_text() for path in files}]))
"""
WHOLE = [COMMIT, {name: name for name in NEEDED}]


@pytest.fixture
def hub(tmp_path):
    with Hub("acme/base", {name: name.encode() for name in NEEDED + UNNEEDED}, cache=tmp_path) as hub:
        yield hub


def locate(hub, *arguments, **env):
    """The commit and its files, or the error's message."""
    command = [sys.executable, "-c", LOCATE, *arguments]
    return json.loads(subprocess.run(command, env=hub.env | env, stdout=subprocess.PIPE, check=True).stdout)


def test_only_what_is_needed_is_fetched_and_then_needs_no_network(hub):
    assert locate(hub, "acme/base") == WHOLE
    assert hub.fetched == set(NEEDED)
    assert locate(hub, "acme/base", HF_HUB_OFFLINE="1") == WHOLE
    assert locate(hub, "acme/base", COMMIT, HF_HUB_OFFLINE="1") == WHOLE


@pytest.mark.parametrize("name", ["vocab.txt", "model-00002-of-00002.safetensors"])
def test_an_interrupted_download_is_never_used_and_is_finished_later(hub, name):
    hub.withheld = {name}
    assert "could not be fetched from the Hub" in locate(hub, "acme/base")
    assert "could not be fetched from the Hub" in locate(hub, "acme/base", HF_HUB_OFFLINE="1")
    hub.withheld = set()
    assert locate(hub, "acme/base") == WHOLE


def test_an_adapter_and_an_unknown_name_are_told_apart(hub):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    assert locate(hub, "acme/base") == (
        "acme/base is not a transformers checkpoint: it needs config.json and weights."
        " It holds an adapter: upload it instead."
    )
    assert "neither a folder nor a Hub model" in locate(hub, "acme/absent")

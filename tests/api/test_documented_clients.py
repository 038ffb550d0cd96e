"""Runs each example in docs/clients.md, in a process that may reach nothing but loopback."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.chat_templates import CONCLUSION
from tests.support.models import make_adapter
from tests.support.server import ROOT

PAGE = (ROOT / "docs/clients.md").read_text()
# They pin other releases of protobuf than the server's, so they get an environment of their own.
HEAVY = ["langchain-openai==1.8.11", "litellm==1.115.1", "tritonclient[http,grpc]==2.75.0"]
OFFLINE = {
    **{
        f"LITELLM_LOCAL_{table}": "True"
        for table in (
            "MODEL_COST_MAP",
            "ANTHROPIC_BETA_HEADERS",
            "AUTOROUTER_PRESETS",
            "BLOG_POSTS",
            "POLICY_TEMPLATES",
        )
    },
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "no_proxy": "*",
}
LOOPBACK_ONLY = """
import os, sys
def guard(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print("It looked up", arguments[0], file=sys.stderr)
        os._exit(1)
sys.addaudithook(guard)
"""
PRINTED = {
    "OpenAI": [CONCLUSION],
    "Hugging Face": ["LABEL", "1.0"],
    "LangChain": ["{'city': 'paris'}", "<class 'bool'>", "8"],
    "LiteLLM": ['{"city": "paris"}', "64", "2"],
    "tritonclient": ["LABEL (1,)"] * 2,
}


@pytest.fixture(scope="module")
def owner(server, zoo, agent_folder, base_paths, tmp_path_factory):
    tenant = server.new_tenant()
    tenant.upload("agent", "llama", agent_folder)
    tenant.upload(
        "ranker", "bert", make_adapter(base_paths["bert"], tmp_path_factory.mktemp("ranker"), labels=1)
    )
    for name in ("embedder", "intent"):
        tenant.upload(name, "bert", zoo.folders[name])
    return tenant


@pytest.fixture(scope="module")
def heavy_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *HEAVY], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize(
    "title",
    [*list(PRINTED)[:2], *(pytest.param(title, marks=pytest.mark.large) for title in list(PRINTED)[2:])],
)
def test_an_example(server, zoo, owner, title, request):
    python = (
        request.getfixturevalue("heavy_python")
        if request.node.get_closest_marker("large")
        else sys.executable
    )
    code = re.search(rf"## {title}\n\n```python\n(.*?)```", PAGE, re.DOTALL)[1].replace("KEY", owner.key)
    code = code.replace("localhost:8000", f"127.0.0.1:{server.http_port}").replace(
        "localhost:8001", server.grpc_target
    )
    done = subprocess.run(
        [python, "-c", LOOPBACK_ONLY + code], env=os.environ | OFFLINE, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    label = zoo.expected_labels("My card has not arrived.")[0]["label"]
    assert done.stdout.splitlines() == [line.replace("LABEL", label) for line in PRINTED[title]]


def test_every_example_is_run():
    assert re.findall(r"## (.*)\n\n```python", PAGE) == list(PRINTED)
    assert PAGE.count("```python") == len(PRINTED)

"""The examples, a freshly generated client, curl and grpcurl."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.api.zoo import MASKED, PROMPT, TEXTS, close_to, fields_of

ROOT = Path(__file__).parents[2]
MODELS = ["--filler", "filler", "--classifier", "intent", "--tagger", "entities", "--writer", "writer"]


def run(*command: object, **environment: str) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, env=os.environ | environment, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.fixture(scope="module")
def example_output(zoo) -> str:
    entities = zoo.post("entities", "token-classification", "Ada Lovelace lived in London.")
    return (
        f"Mask: {zoo.expected_masks('Paris is the [MASK] of France.')[0][0]['token_str']}\n"
        f"Label: {zoo.expected_labels('My card has not arrived.')[0]['label']}\n"
        f"Entities: {[(entity['word'], entity['entity_group']) for entity in entities]}\n"
        f"Text:{zoo.expected_generation('Once upon a time', 20).text}\n"
    )


def test_the_rest_example(server, zoo, example_output):
    command = [sys.executable, "examples/rest_client.py", "--url", server.url, *MODELS]
    assert run(*command, LORAMUX_KEY=zoo.tenant.key) == example_output


def test_the_grpc_example_on_stubs_generated_as_the_readme_says(server, zoo, example_output, tmp_path):
    protos = [path.relative_to(ROOT) for path in ROOT.glob("protos/loramux/v1/*.proto")]
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    run(sys.executable, "-m", "grpc_tools.protoc", "-I", "protos", *outputs, *protos)
    (tmp_path / "loramux" / "__init__.py").touch()  # so that it hides the installed package
    command = [sys.executable, "examples/grpc_client.py", "--address", server.grpc_target, *MODELS]
    assert run(*command, LORAMUX_KEY=zoo.tenant.key, PYTHONPATH=str(tmp_path)) == example_output


def test_health_and_reflection_need_no_key(channel):
    status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert {f"loramux.v1.{name}Service" for name in ("Inference", "Adapter", "Tenant")} < set(services)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(server, zoo, tenant):
    curl = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", "-H", f"Authorization: Bearer {tenant.key}"]
    files = [f"-Ffiles=@{path}" for path in zoo.folders["intent"].iterdir()]
    assert json.loads(run(*curl, *files, f"{server.url}/v1/adapters/a/versions?base=bert"))["version"] == 1
    answer = run(
        *curl, "-d", json.dumps({"inputs": TEXTS[0]}), f"{server.url}/v1/models/a/text-classification"
    )
    assert json.loads(answer) == close_to([zoo.expected_labels(TEXTS[0])])


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_runs_the_four_tasks_by_reflection(server, zoo):
    def result(rpc: str, **fields: object) -> dict:
        options = ["-plaintext", "-emit-defaults", "-H", f"authorization: Bearer {zoo.tenant.key}"]
        method = f"loramux.v1.InferenceService/{rpc}"
        return json.loads(run("grpcurl", *options, "-d", json.dumps(fields), server.grpc_target, method))[
            "results"
        ][0]

    candidates = result("FillMask", model="filler", texts=[MASKED])["masks"][0]["candidates"]
    assert [each["token"] for each in candidates] == [each["token"] for each in zoo.expected_masks(MASKED)[0]]
    assert result("Classify", model="intent", texts=TEXTS)["labels"] == close_to(
        zoo.expected_labels(TEXTS[0])
    )
    tags = zoo.expected_tags(TEXTS[1])
    options = {"aggregation_strategy": "AGGREGATION_STRATEGY_NONE", "ignore_labels": {}}
    assert fields_of(
        result("TagTokens", model="entities", texts=TEXTS[1:2], **options)["entities"], tags
    ) == close_to(tags)
    assert (
        result("Generate", model="writer", prompt=PROMPT, max_new_tokens=5)["text"]
        == zoo.expected_generation(PROMPT, 5).text
    )

"""The JavaScript client, generated and run by the commands in examples/README.md."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.cluster.services import find
from tests.support.models import make_adapter
from tests.support.server import ROOT


def test_the_readmes_commands_make_a_client_that_answers_as_rest_does(server, tenant, base_paths, tmp_path):
    find("npm", "grpc_tools")
    for name, task in {"banking77": "text-classification", "entities": "token-classification"}.items():
        tenant.upload(name, "bert", make_adapter(base_paths["bert"], tmp_path / name, task))
    for folder in ("examples/node", "protos"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("node_modules", "generated")
        )
    [commands] = re.findall(
        r"```sh\n(cd examples/node.*?)\n```", (ROOT / "examples/README.md").read_text(), re.DOTALL
    )
    environment = os.environ | {
        "LORAMUX_KEY": tenant.key,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "npm_config_loglevel": "error",
        "npm_config_audit": "false",
        "npm_config_prefer_offline": "true",
        "npm_config_update_notifier": "false",
    }
    commands = commands.replace("localhost:8001", f"{server.grpc_target} --writer llama")
    done = subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

    def rest(model, task, text, **parameters):
        body = {"inputs": text, "parameters": parameters}
        return tenant.http.post(f"/v1/models/{model}/{task}", json=body).raise_for_status().json()

    entities = rest("entities", "token-classification", "Ada Lovelace lived in London.")
    spans = [[entity["word"], entity["entity_group"]] for entity in entities]
    assert done.stdout.decode().endswith(
        f"Mask: {rest('bert', 'fill-mask', 'Paris is the [MASK] of France.')[0]['token_str']}\n"
        f"Label: {rest('banking77', 'text-classification', 'My card has not arrived.')[0][0]['label']}\n"
        f"Entities: {json.dumps(spans, separators=(',', ':'))}\n"
        f"Text:{rest('llama', 'text-generation', 'Once upon a time', max_new_tokens=20)[0]['generated_text']}\n"
    )

"""The `adapters` library. It needs an older transformers than ours, so it has an environment of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.adapterhub.answers import items_for, tokenizer_of, tokens_of

VERSION = "1.3.0"
ENVIRONMENT = Path.home() / ".cache" / "loramux-tests" / f"adapters-{VERSION}"


def job(base, folder, task, **more):
    tokenizer = tokenizer_of(base)
    inputs = [dict(tokens_of(tokenizer, item)) for item in items_for(task, tokenizer)]
    common = {"base": str(base), "folder": str(folder), "mask_id": tokenizer.mask_token_id}
    return common | {"task": task, "inputs": inputs} | more


def run(jobs):
    """By name, as `in_library.py` describes. The first call installs the library."""
    python, variables = ENVIRONMENT / "bin" / "python", os.environ | {"PYTHONPATH": ""}
    if not (ENVIRONMENT / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        packages = [f"torch=={torch.__version__.partition('+')[0]}", f"adapters=={VERSION}"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, env=variables)
        (ENVIRONMENT / "installed").touch()
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "jobs.json"), Path(scratch, "results.json")
        asked.write_text(json.dumps(jobs))
        script = Path(__file__).with_name("in_library.py")
        subprocess.run([python, script, asked, answered], check=True, env=variables)
        return json.loads(answered.read_text())

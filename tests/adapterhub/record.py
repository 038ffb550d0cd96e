"""`python -m tests.adapterhub.record` has the `adapters` library make some cases, and records their files and answers.

The record holds each folder's JSON files and its tensors' names and shapes. `seeded.values` gives their values again.
"""

import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.adapterhub import library
from tests.adapterhub.answers import Asked
from tests.adapterhub.cases import CASES, RECORDED
from tests.adapterhub.seeded import values
from tests.support import models

RECORD = Path(__file__).parents[1] / "fixtures" / "adapterhub.json"


def seeded_base(family, folder):
    """A tiny base whose weights do not depend on how a version of transformers initializes them."""
    models.tiny_base(family, folder)
    model = models.FAMILIES[family][0].from_pretrained(folder)
    for name, parameter in model.named_parameters():
        # An untied head keeps the rows of zeros that stop it writing invalid UTF-8.
        parameter.data = values(name, parameter.shape) * (parameter != 0 if name == "lm_head.weight" else 1)
    model.save_pretrained(folder)
    return Path(folder)


def record(scratch, names):
    """The library's own folders are left in `scratch`, by case."""
    base = functools.cache(lambda family: seeded_base(family, scratch / family / "base"))
    jobs = {name: library.job(base(name.split("/")[0]), scratch / name, **CASES[name]) for name in names}
    results = library.run(jobs)
    for name, result in results.items():
        result["files"] = {
            file.name: json.loads(file.read_text()) for file in sorted((scratch / name).glob("*.json"))
        }
    return results


@functools.cache
def recorded():
    return json.loads(RECORD.read_text())


def restore(name, folder):
    """Writes a case's folder as the library saved it."""
    folder.mkdir(parents=True)
    for file, content in recorded()[name]["files"].items():
        (folder / file).write_text(json.dumps(content))
    for file, described in recorded()[name]["tensors"].items():
        tensors = {
            key: values(seed[0] if seed else f"trained.{key}", shape)
            for key, (shape, *seed) in described.items()
        }
        (torch.save if file.endswith(".bin") else save_file)(tensors, folder / file)
    return folder


def asked(engine, name, folder):
    """A recorded case, uploaded to an engine on its seeded base."""
    return Asked(engine, CASES[name]["task"], restore(name, folder / name), recorded()[name]["answers"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        rounded = json.loads(
            json.dumps(record(Path(name), RECORDED)), parse_float=lambda text: round(float(text), 6)
        )
    lines = (f'"{case}":{json.dumps(result, separators=(",", ":"))}' for case, result in rounded.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")

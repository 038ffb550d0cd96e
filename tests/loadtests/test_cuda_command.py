"""`make test-cuda` on the CPU, with none of the packages that a bare GPU machine lacks."""

import os
import subprocess
import sys

import pytest

from loadtests.cuda import __main__ as command
from tests.support.server import ROOT

ABSENT = ("ray", "fastapi", "pydantic", "grpc", "sqlalchemy", "orjson", "llguidance", "bitsandbytes")


def run(folder, *arguments):
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT!r}))")
    finished = subprocess.run(
        [sys.executable, "-m", "loadtests.cuda", "--device", "cpu", "--out", folder, *arguments],
        cwd=ROOT, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(folder)},
    )  # fmt: skip
    table = (folder / "cuda.md").read_text()
    assert table == finished.stdout
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return finished, {(part, check): verdict for part, check, _, _, verdict in rows}


def test_a_part_that_fails_hides_no_other(tmp_path):
    parts = ["tiny-bert/none", "tiny-bert/peft", "tiny-bert/auto", "tiny-llama/peft", "tiny-llama/auto"]
    finished, verdicts = run(tmp_path, "--parts", *parts)
    assert finished.returncode == 1
    assert verdicts.pop(("tiny-bert/none", "error")) == "FAILED"  # It ran before its checkpoint was written.
    assert set(verdicts.values()) <= {"", "right", "met", "missed"}, finished.stdout + finished.stderr
    for part, aims in (("tiny-bert/auto", 2), ("tiny-llama/auto", 3)):
        assert verdicts[part, "parity with PEFT"] == "right"
        assert sum(v in ("met", "missed") for (name, _), v in verdicts.items() if name == part) == aims


@pytest.mark.large
def test_the_tensor_parallel_part_checks_its_answers(tmp_path):
    finished, verdicts = run(tmp_path, "--parts", "tiny-llama/peft", "tiny-llama/split")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert verdicts["tiny-llama/split", "parity with PEFT"] == "right"


def test_parts_past_the_time_limit_are_reported(tmp_path):
    finished, verdicts = run(tmp_path, "--seconds", "0.3", "--shapes", "tiny-llama")
    assert finished.returncode == 1
    assert set(verdicts.values()) == {"OUT OF TIME"}
    parts = [part for stage in command.list_stages(["tiny-llama"]) for part in stage if "nf4" not in part]
    assert [part for part, _ in verdicts] == parts

import subprocess
import sys

from tests.support.server import ROOT

ABSENT = (
    "ray",
    "fastapi",
    "pydantic",
    "grpc",
    "sqlalchemy",
    "orjson",
    "llguidance",
    "pytest",
    "bitsandbytes",
)


def test_it_runs_with_only_torch_transformers_and_peft():
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT!r}));"
        "runpy.run_module('loadtests.cuda', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "--device", "cpu", "--shapes", "tiny", "--repeats", "1"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("| right (") == 3

"""A tenant's chat template. Jinja's sandbox stops it from reaching Python, but not from looping or from
filling memory, so it runs in a child process that can be killed."""

import json
import select
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from loramux.errors import InvalidInput

CPU_SECONDS = 2.0
_WALL_SECONDS = 60.0
_idle: list["subprocess.Popen[bytes]"] = []  # They end when this process does, on reading end of file.


@dataclass(frozen=True)
class SandboxedTemplate:
    source: str
    special_tokens: dict[str, str]

    def __call__(self, messages: list[dict[str, str]]) -> str:
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        answer = _ask(json.dumps([self.source, variables | self.special_tokens]))
        if "error" in answer:
            raise InvalidInput(f"The adapter's chat template failed: {answer['error']}")
        return answer["text"]


def _ask(question: str) -> dict[str, str]:
    worker = _worker()
    assert worker.stdin and worker.stdout
    process = psutil.Process(worker.pid)
    cpu_limit, wall_limit = sum(process.cpu_times()[:2]) + CPU_SECONDS, time.monotonic() + _WALL_SECONDS
    worker.stdin.write(question.encode() + b"\n")
    worker.stdin.flush()
    while sum(process.cpu_times()[:2]) < cpu_limit and time.monotonic() < wall_limit:
        if select.select([worker.stdout], [], [], 0.1)[0]:
            if not (line := worker.stdout.readline()):
                break
            _idle.append(worker)
            return dict(json.loads(line))
    worker.kill()
    worker.communicate()
    return {"error": f"it ran for more than {CPU_SECONDS:g} seconds, or out of memory"}


def _worker() -> "subprocess.Popen[bytes]":
    try:
        while (worker := _idle.pop()).poll() is not None:
            worker.communicate()
    except IndexError:
        script = Path(__file__).with_name("template_worker.py")
        worker = subprocess.Popen(
            [sys.executable, "-P", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PYTHONPATH": ":".join(filter(None, sys.path))},  # and none of the server's secrets
        )
        assert worker.stdout
        worker.stdout.readline()
    return worker

"""A child process for a tenant's work that could loop or fill memory, and that only killing can stop."""

import json
import select
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from loramux.text.abandonment import is_abandoned, stop_if_abandoned

_WALL_SECONDS = 60.0
_POLL_SECONDS = 0.02
_idle: list["subprocess.Popen[bytes]"] = []  # They end when this process does, on reading end of file.


class Failed(Exception):
    """The message says why, in a few words."""


def run(cpu_seconds: float, function: str, *arguments: Any) -> str:
    """Calls one of `sandbox_worker.FUNCTIONS`."""
    worker = _worker()
    assert worker.stdin and worker.stdout
    process = psutil.Process(worker.pid)
    cpu_limit, wall_limit = sum(process.cpu_times()[:2]) + cpu_seconds, time.monotonic() + _WALL_SECONDS
    worker.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
    worker.stdin.flush()
    while not select.select([worker.stdout], [], [], _POLL_SECONDS)[0]:
        if is_abandoned() or sum(process.cpu_times()[:2]) > cpu_limit or time.monotonic() > wall_limit:
            break
    else:
        if line := worker.stdout.readline():
            _idle.append(worker)
            answer = json.loads(line)
            if "error" in answer:
                raise Failed(answer["error"])
            return answer["text"]
    worker.kill()
    worker.communicate()
    stop_if_abandoned()
    raise Failed(f"it ran for more than {cpu_seconds:g} seconds, or out of memory")


def _worker() -> "subprocess.Popen[bytes]":
    try:
        while (worker := _idle.pop()).poll() is not None:
            worker.communicate()
    except IndexError:
        script = Path(__file__).with_name("sandbox_worker.py")
        worker = subprocess.Popen(
            [sys.executable, "-P", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PYTHONPATH": ":".join(filter(None, sys.path))},  # and none of the server's secrets
        )
        assert worker.stdout
        worker.stdout.readline()
    return worker

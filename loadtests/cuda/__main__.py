"""Holds the engine against PEFT on a GPU, and times both. Exits with 1 if a part is wrong, fails or is cut off.

The 7B shape needs about 20 GB of disk and 40 GB of GPU memory. NF4 is tested if bitsandbytes is installed.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loadtests.cuda import report
from loadtests.cuda.shapes import SHAPES


def list_parts(shapes: list[str]) -> list[str]:
    """The most telling first, in case time runs out. An engine's part needs its shape's `peft` part."""
    parts = ["machine", "kernels"] + [f"{shape}/{way}" for shape in shapes for way in ("peft", "auto")]
    # On a GPU, `auto` is int8 for these decoders and none for an encoder.
    parts += [f"{shape}/{'none' if SHAPES[shape].generates else 'int8'}" for shape in shapes]
    parts.append("host")
    if importlib.util.find_spec("bitsandbytes"):
        decoders = [shape for shape in shapes if SHAPES[shape].generates]
        parts += [f"{shape}/{way}" for shape in decoders for way in ("peft-nf4", "nf4")]
    return parts


def start_worker() -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "loadtests.cuda.part"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment, process_group=0)


def stop(worker: subprocess.Popen[str]) -> None:
    if worker.poll() is None:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def run_part(worker: subprocess.Popen[str], arguments: list[str], seconds: float) -> report.Result | None:
    """What went wrong, if the part could not report that itself."""
    try:
        worker.communicate(json.dumps(arguments) + "\n", timeout=seconds)
    except subprocess.TimeoutExpired:
        return report.Result("time", f"stopped after {seconds:.0f} s", verdict="OUT OF TIME")
    finally:
        stop(worker)
    if worker.returncode:
        return report.Result("error", f"exit status {worker.returncode}", verdict="FAILED")
    return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtests.cuda", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=["bert-base", "1b", "7b"])
    parser.add_argument("--parts", nargs="+", help="such as 1b/peft 1b/int8; the default is all")
    parser.add_argument("--seconds", type=float, default=460, help="for all parts; one gets at most a third")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for cuda.md")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests this command"
    )
    parser.add_argument("--kernels", default="auto")
    given = parser.parse_args()

    given.out.mkdir(parents=True, exist_ok=True)
    file = given.out / "cuda.md"
    file.write_text("")
    report.write(file, report.HEAD)
    deadline = time.monotonic() + given.seconds
    with tempfile.TemporaryDirectory() as work:
        upcoming = start_worker()  # It imports while the part before it runs.
        try:
            for name in given.parts or list_parts(given.shapes):
                seconds = min(deadline - time.monotonic(), given.seconds / 3)
                fault = report.Result("time", "not started", verdict="OUT OF TIME")
                if seconds > 0:
                    worker, upcoming = upcoming, start_worker()
                    fault = run_part(worker, [name, str(file), work, given.device, given.kernels], seconds)
                if fault:
                    report.write_result(file, name, fault)
        finally:
            stop(upcoming)
    return int(report.has_faults(file))


if __name__ == "__main__":
    sys.exit(main())

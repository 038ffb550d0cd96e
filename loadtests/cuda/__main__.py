"""Holds the engine against PEFT on a GPU, and times both. Exits with 1 if a part is wrong, fails or is cut off.

The 7B shape needs about 20 GB of disk and 40 GB of GPU memory. NF4 is tested if bitsandbytes is installed, and
tensor parallelism if there are two cards.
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


def list_stages(shapes: list[str]) -> list[list[str]]:
    """A stage's parts run together, which only those that time nothing do. The most telling come first, in case time
    runs out. An engine's part needs its shape's `peft` part."""
    untimed = ["machine", "kernels", *(f"{shape}/files" for shape in shapes)]
    parts = [f"{shape}/{way}" for shape in shapes for way in ("peft", "auto")]
    decoders = [shape for shape in shapes if SHAPES[shape].generates]
    parts += [f"{shape}/split" for shape in decoders]
    # On a GPU, `auto` is int8 for these decoders and none for an encoder.
    parts += [f"{shape}/{'none' if SHAPES[shape].generates else 'int8'}" for shape in shapes]
    parts.append("host")
    if importlib.util.find_spec("bitsandbytes"):
        parts += [f"{shape}/{way}" for shape in decoders for way in ("peft-nf4", "nf4")]
    return [untimed, *([part] for part in parts)]


def start_worker() -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "loadtests.cuda.part"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment, process_group=0)


def stop(worker: subprocess.Popen[str]) -> None:
    if worker.poll() is None:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def finish(worker: subprocess.Popen[str], deadline: float) -> report.Result | None:
    """What went wrong, if the part could not report that itself."""
    try:
        status = worker.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        stop(worker)
        return report.Result("time", "stopped", verdict="OUT OF TIME")
    return report.Result("error", f"exit status {status}", verdict="FAILED") if status else None


def run_stages(stages: list[list[str]], seconds: float, file: Path, arguments: list[str]) -> None:
    end = time.monotonic() + seconds
    workers = [start_worker()]  # The last is a spare, which imports while the others run.
    try:
        for stage in stages:
            if (now := time.monotonic()) >= end:
                for name in stage:
                    report.write_result(
                        file, name, report.Result("time", "not started", verdict="OUT OF TIME")
                    )
                continue
            for name in stage:
                with workers[-1].stdin as pipe:
                    print(json.dumps([name, str(file), *arguments]), file=pipe)
                workers.append(start_worker())
            for name, worker in zip(stage, workers[-1 - len(stage) :], strict=False):
                if fault := finish(worker, min(end, now + seconds / 3)):
                    report.write_result(file, name, fault)
    finally:
        for worker in workers:
            stop(worker)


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
    stages = [[part] for part in given.parts] if given.parts else list_stages(given.shapes)
    with tempfile.TemporaryDirectory() as work:
        run_stages(stages, given.seconds, file, [work, given.device, given.kernels])
    return int(report.has_faults(file))


if __name__ == "__main__":
    sys.exit(main())

"""Runs one part, in a process of its own: a lost CUDA context or a hang then costs only that part.

It imports first, and begins when its arguments arrive on standard input as a line of JSON.
"""

import importlib.util
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from loadtests import host_step
from loadtests.cuda import checkpoints, measures, reference, report
from loadtests.cuda.shapes import SHAPES


def run(name: str, work: Path, device: str, kernels: str) -> Iterator[report.Result]:
    if name == "machine":
        yield from _describe_machine(device)
        return
    if name == "kernels":
        yield _run_tests(device)
        return
    if name == "host":
        for way, seconds in host_step.measure().items():
            check, met = f"a step of {host_step.SEQUENCES} sequences, {way}", seconds < host_step.AIM_SECONDS
            yield report.against_aim(check, f"{seconds * 1e3:.2f} ms", "under 0.5 ms", met)
        return
    shape_name, way = name.split("/")
    shape, folder = SHAPES[shape_name], work / shape_name
    if way == "files":
        checkpoints.save_once(shape, folder, device)
    elif way.startswith("peft"):
        yield from reference.measure(shape, folder, device, nf4=way == "peft-nf4")
    elif way == "split" and device == "cuda" and torch.cuda.device_count() < 2:
        yield report.Result("tensor parallelism", "needs two cards")
    elif way == "split":
        settings = {"quantization": "auto", "kernels": kernels, "tensor_parallel": 2}
        yield from measures.measure(shape, folder, device, False, **settings)
    else:
        yield from measures.measure(shape, folder, device, way == "auto", quantization=way, kernels=kernels)


def _describe_machine(device: str) -> Iterator[report.Result]:
    yield report.Result("device", torch.cuda.get_device_name() if device == "cuda" else "CPU")
    loaded = filter(None, map(sys.modules.get, ("torch", "triton", "transformers", "peft", "bitsandbytes")))
    yield report.Result("software", ", ".join(f"{module.__name__} {module.__version__}" for module in loaded))


def _run_tests(device: str) -> report.Result:
    """The Triton back end's own tests: each kernel, and every adapter method on tiny models."""
    if not importlib.util.find_spec("pytest"):
        return report.Result("tests", "pytest is not installed")
    files = [f"tests/engine/gpu/test_{name}.py" for name in ("kernels", "engine")]
    # Most of their time goes to compiling, which many cores share.
    cores = ["-n", str(min(8, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *cores, *files]
    environment = os.environ | {"TRITON_TEST_DEVICE": device, "OMP_NUM_THREADS": "1"}
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        print(finished.stdout, file=sys.stderr)
    summary = finished.stdout.strip().rpartition("\n")[2]
    return report.Result("tests", summary, verdict="FAILED" if finished.returncode else "right")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, file, work, device, kernels = json.loads(sys.stdin.readline())
    try:
        for result in run(name, Path(work), device, kernels):
            report.write_result(Path(file), name, result)
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}"[:300]
        report.write_result(Path(file), name, report.Result("error", reason, verdict="FAILED"))


if __name__ == "__main__":
    main()

"""Runs one part, in a process of its own: a lost CUDA context or a hang then costs only that part.

It imports first, and begins when its arguments arrive on standard input as a line of JSON.
"""

import json
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from loadtests.cuda import measures, reference, report
from loadtests.cuda.shapes import SHAPES


def run(name: str, work: Path, device: str, kernels: str) -> Iterator[report.Result]:
    if name == "machine":
        yield from _describe_machine(device)
        return
    shape_name, way = name.split("/")
    shape, folder = SHAPES[shape_name], work / shape_name
    if way.startswith("peft"):
        yield from reference.measure(shape, folder, device, nf4=way == "peft-nf4")
    else:
        yield from measures.measure(shape, folder, device, way == "auto", quantization=way, kernels=kernels)


def _describe_machine(device: str) -> Iterator[report.Result]:
    yield report.Result("device", torch.cuda.get_device_name() if device == "cuda" else "CPU")
    loaded = filter(None, map(sys.modules.get, ("torch", "triton", "transformers", "peft", "bitsandbytes")))
    yield report.Result("software", ", ".join(f"{module.__name__} {module.__version__}" for module in loaded))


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

"""What the machine is, and how fast it can multiply matrices and read memory."""

import os
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from time import perf_counter
from typing import Any

import psutil
import torch

FEATURES = ("avx2", "avx512_f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "dot", "i8mm", "bf16")
LIBRARIES = ("loramux", "torch", "transformers", "peft", "ray")
# (rows, inputs, outputs): BERT's own products, and one that is as square as kernels like.
SHAPES = ((1024, 768, 768), (1024, 768, 3072), (1024, 3072, 768), (2048, 2048, 2048))
STREAMED_BYTES = 2**30  # far more than a cache holds


def physical_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def describe() -> str:
    capabilities = torch.cpu.get_capabilities()
    features = ", ".join(name for name in FEATURES if capabilities.get(name))
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return (
        f"{capabilities['cpu_name']} ({platform.machine()}: {features}), {physical_cores()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB. Python {platform.python_version()}, {libraries}."
    )


def _fp32_kernels(rows: int, inputs: int, outputs: int) -> list[Callable[[], Any]]:
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    kernels: list[Callable[[], Any]] = [partial(torch.mm, x, weight.T, out=torch.empty(rows, outputs))]
    if torch.backends.mkldnn.is_available():  # on AMD processors oneDNN can be twice as fast as MKL
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        kernels.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
    return kernels


def _int8_kernels(rows: int, inputs: int, outputs: int) -> list[Callable[[], Any]]:
    x = torch.randint(0, 127, (rows, inputs), dtype=torch.int8)
    weight = torch.randint(-63, 63, (outputs, inputs), dtype=torch.int8)
    kernels: list[Callable[[], Any]] = []
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # without it, this is a scalar loop
        kernels.append(partial(torch._int_mm, x, weight.T))
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.onednn.qlinear_prepack(weight, [rows, inputs])
        scales, zeros = torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
        operands = (x.to(torch.uint8), 1.0, 0, packed, scales, zeros, None)
        kernels.append(
            partial(torch.ops.onednn.qlinear_pointwise, *operands, 1.0, 0, torch.float32, "none", [], "")
        )
    return kernels


def _fastest_call(kernel: Callable[[], Any], calls: int = 6) -> float:
    times = []
    for _ in range(calls):
        started = perf_counter()
        kernel()
        times.append(perf_counter() - started)
    return min(times)


def matmul_peaks() -> dict[str, float]:
    """Operations a second, by type: the fastest call of any of torch's kernels on any shape, on all cores."""
    peaks = {}
    for kind, kernels in (("int8", _int8_kernels), ("fp32", _fp32_kernels)):
        rates = [2 * m * k * n / _fastest_call(kernel) for m, k, n in SHAPES for kernel in kernels(m, k, n)]
        if rates:
            peaks[kind] = max(rates)
    return peaks


def read_bandwidth() -> float:
    """Bytes a second: the fastest of torch's kernels that read a large buffer once, on all cores."""
    matrix = torch.ones(STREAMED_BYTES // 4 // 1024, 1024)
    flat, vector = matrix.flatten(), torch.ones(1024)
    kernels = (flat.sum, flat.max, partial(torch.dot, *flat.chunk(2)), partial(torch.mv, matrix, vector))
    return STREAMED_BYTES / min(map(_fastest_call, kernels))

"""Compiles every variant of the Triton kernels with no driver: `compile_kernels.py CAPABILITY...`.

It calls the engine's own launchers on real models' sizes.
For each variant it prints the card, the kernel and its shared memory in bytes.
"""

import itertools
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import BatchFormat, batch_of_texts
from loramux.engine.kernels.stack import Activation, NormWeights
from loramux.engine.kernels.triton import TritonKernels, pointwise
from loramux.engine.lora.table import Run
from loramux.engine.transfer import Inputs

CPU = torch.device("cpu")


def launch_all(kernels, dtype):
    def empty(*shape):
        return torch.zeros(shape, dtype=dtype)

    for size, paged in itertools.product((64, 128, 256, 512), (True, False)):
        kv_cache = KvCache((1, 8, size), 8, 16, CPU, dtype) if paged else None
        prefill = batch_of_texts([[0] * 99], BatchFormat(16 * paged))
        for batch in (prefill, prefill.last_tokens())[: 1 + paged]:
            q, k, v = empty(len(batch.token_ids), 48, size).split([32, 8, 8], dim=1)
            kernels.attention(batch, kv_cache)(0, q, k, v, 0.1, 0)
    terms = kernels.terms([Run(0, 4, None)])
    terms.add(0, empty(4, 4096), empty(4, 4096))
    for size in (128, 4096):
        terms.normalize(NormWeights(0, empty(size), None, 1e-5, False), empty(4, size))
    pointwise.activate(empty(4, 4096), Activation.SILU, gated=True)
    matrix = kernels.int8_matrix(empty(256, 4096), None, None)
    for rows in (1, 64, 1000):
        with mock.patch("torch.nn.functional.linear"):
            matrix(empty(rows, 4096))


def compile_only():
    """From now on a launch only compiles. Returns a mock of the current device, whose number is its capability."""
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", driver.get_current_device(), 32))
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def launch(kernel, *args, **options):
        compiled = run(kernel, *args, **options | {"warmup": True})
        if compiled.hash not in seen and compiled.asm["cubin"]:
            seen.add(compiled.hash)
            print(compiled.metadata.target.arch, kernel.__name__, compiled.metadata.shared, flush=True)

    triton.JITFunction.run = launch
    return driver.get_current_device


def main(capabilities):
    current_device = compile_only()
    for capability in capabilities:
        current_device.return_value = capability
        for dtype in (torch.bfloat16, torch.float16, torch.float32)[capability < 80 :]:
            launch_all(TritonKernels(Inputs(CPU), 512, 132, None), dtype)


if __name__ == "__main__":
    main(map(int, sys.argv[1:]))

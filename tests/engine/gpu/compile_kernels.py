"""Compiles every variant of the Triton kernels with no driver: `compile_kernels.py [--grouped] CAPABILITY...`.

It calls the engine's own launchers on real models' sizes. The product of pre-quantized weights has over a hundred
variants. `--grouped` compiles those and nothing else; otherwise it is the one with the largest blocks, for 4 bits.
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
from loramux.engine.quant.grouped import Code, GroupedWeight
from loramux.engine.transfer import Inputs

CPU = torch.device("cpu")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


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


def launch_grouped(kernels, dtype, code, scales_dtype, group_size, row_counts):
    codes = torch.zeros((256, 4096), dtype=torch.uint8)
    zeros = codes[:, ::group_size]
    weight = GroupedWeight.pack(code, codes, zeros, zeros.to(scales_dtype), group_size, None).to(CPU)
    for rows in row_counts:
        with mock.patch("torch.nn.functional.linear"):
            kernels.grouped_matrix(weight, None)(torch.zeros((rows, 4096), dtype=dtype))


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


def main(capabilities, grouped):
    current_device = compile_only()
    for capability in capabilities:
        current_device.return_value = capability
        kernels, dtypes = TritonKernels(Inputs(CPU), 512, 132, None), DTYPES[capability < 80 :]
        if grouped:
            for variant in itertools.product(dtypes, Code, DTYPES, (32, 128)):
                launch_grouped(kernels, *variant, (1, 64, 1000))
            continue
        for dtype in dtypes:
            launch_all(TritonKernels(Inputs(CPU), 512, 132, None), dtype)
        launch_grouped(kernels, dtypes[0], Code.INT4, torch.float16, 128, (64, 1000))


if __name__ == "__main__":
    main(map(int, filter(str.isdigit, sys.argv[1:])), "--grouped" in sys.argv)

"""The interpreter accepts kernels that the compiler does not, and knows nothing of a card's limits."""

import os
import subprocess
import sys
from collections import defaultdict

import pytest

from loramux.engine.kernels import triton as back_end
from tests.support.server import ROOT

# KiB of shared memory that one block may have, by compute capability, from NVIDIA's CUDA programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 89: 99, 90: 227}


def run_compiler(cache, module, *arguments):
    """The kernels that were compiled, by card."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", f"tests.engine.gpu.{module}", *arguments]
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    compiled = defaultdict(set)
    for card, kernel, shared in map(str.split, finished.stdout.splitlines()):
        compiled[int(card)].add(kernel)
        assert int(shared) <= SHARED_MEMORY[int(card)] << 10, (card, kernel)
    return compiled


@pytest.mark.large
def test_what_engines_of_odd_sizes_launch_compiles(tmp_path):
    assert run_compiler(tmp_path, "compile_engines")[90] >= {
        "_attend",
        "_expand",
        "_multiply",
        "_join_splits",
    }


@pytest.mark.large
@pytest.mark.parametrize("card", SHARED_MEMORY)
def test_every_variant_for_pre_quantized_weights_compiles(tmp_path, card):
    compiled = run_compiler(tmp_path, "compile_kernels", "--grouped", str(card))
    assert compiled == {card: {"_multiply_groups", "_widen_groups"}}


# Each card takes over a minute. Of those since Ampere, sm_89 has the least shared memory.
@pytest.mark.timeout(900)
@pytest.mark.parametrize("cards", [(89,), pytest.param((75, 80, 90), marks=pytest.mark.large)])
def test_every_variant_compiles_within_the_cards_shared_memory(tmp_path, cards):
    compiled = run_compiler(tmp_path, "compile_kernels", *map(str, cards))
    modules = (back_end.attention, back_end.grouped, back_end.int8, back_end.lora, back_end.pointwise)
    kernels = {
        name
        for one in modules
        for name, value in vars(one).items()
        if name[0] == "_" and hasattr(value, "fn")
    }
    assert compiled == dict.fromkeys(cards, kernels)

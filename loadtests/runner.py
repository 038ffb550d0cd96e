"""Runs the chosen scenarios, one system at a time, so that no system shares the machine with another."""

import os
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from time import perf_counter
from typing import Any

import torch

from loadtests import hardware, peft_models, report
from loadtests.adapters import BERT, T5
from loadtests.bench import Bench, say
from loadtests.options import Options
from loadtests.results import LORAMUX, Results
from loadtests.scenarios import SCENARIOS, mixing, routing
from loadtests.scenarios.base import Scenario
from loadtests.systems import c_translate2, llama_cpp, loramux, onnx_runtime, open_vino, ray_serve
from loadtests.systems.base import System
from loadtests.systems.peft import Peft
from loadtests.tiny_bert import tiny_classifiers

ADAPTER_TABLE_BYTES = 10_000  # at most, on these bases


def base_settings(bench: Bench, server: str, base: str) -> dict[str, Any]:
    """`base` is "bert", "decoder", "t5" or a tiny BERT's name, with any quantization it must have after a hyphen."""
    name, _, quantization = base.partition("-")
    models = {"bert": BERT, "decoder": bench.options.decoder, "t5": T5}
    model = models.get(name) or tiny_classifiers(bench.materials.store).model
    settings: dict[str, Any] = {"model": model} | ({"quantization": quantization} if quantization else {})
    if server == "small-cache":
        materials, tenth = bench.materials, bench.options.many_adapters // 10
        room, family = (tenth, materials.classifiers) if base == "bert" else (mixing.ROOM, materials.writers)
        settings["adapter_cache_bytes"] = room * (family.tensor_bytes + ADAPTER_TABLE_BYTES)
    if server == "fleet":
        settings |= routing.base_settings(base, tiny_classifiers(bench.materials.store))
    return settings


@asynccontextmanager
async def start_peft(name: str) -> AsyncIterator[System]:
    tuned = name == "peft-tuned"
    yield Peft(name, peft_models.fastest_dtype() if tuned else torch.float32, sort_by_length=tuned)
    peft_models.load_base.cache_clear()


@asynccontextmanager
async def kept_apart(starting: AbstractAsyncContextManager[System]) -> AsyncIterator[System]:
    """The load generator gets one core to itself, and the server inherits all the others."""
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        raise RuntimeError("Keeping the load generator apart takes two cores.")
    try:
        os.sched_setaffinity(0, cores - {max(cores)})
        async with starting as system:
            os.sched_setaffinity(0, {max(cores)})
            yield system
    finally:
        os.sched_setaffinity(0, cores)


def start_peer(bench: Bench, name: str) -> AbstractAsyncContextManager[System]:
    options, materials = bench.options, bench.materials
    match name:
        case "ray-serve":
            return ray_serve.start(options, materials.classifiers)
        case "llama.cpp":
            return llama_cpp.start(options, materials.writers)
        case "llama.cpp-merged":
            return llama_cpp.start_merged(options)
        case "onnxruntime":
            return onnx_runtime.start(options, materials.classifiers)
        case "openvino":
            return open_vino.start(options, materials)
        case "ctranslate2":
            return c_translate2.start(options, materials.translators)
    return start_peft(name)


@contextmanager
def step(bench: Bench, name: str) -> Iterator[None]:
    """A step that fails is recorded, and the run goes on. The report is rewritten after each."""
    say(name)
    started = perf_counter()
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        bench.results.failures.append(f"{name}: {type(error).__name__}: {error}")
    bench.results.step_seconds[name] = round(perf_counter() - started, 1)
    report.write(bench.options, bench.results)


async def run_on(
    bench: Bench, name: str, starting: AbstractAsyncContextManager[System], scenarios: list[Scenario]
) -> None:
    with step(bench, name):
        async with starting as system:
            for scenario in scenarios:
                with step(bench, f"{name}: {scenario.name}"):
                    await scenario.measure(bench, system)
                    if system.name == LORAMUX:
                        bench.results.finished.append(scenario.name)


async def run(options: Options) -> Results:
    bench = Bench(options, Results(hardware.describe()))
    chosen = [scenario for name, scenario in SCENARIOS.items() if name in options.scenarios]
    if "matmul-peak" in options.scenarios:
        bench.results.figures["matmul-peak"] = hardware.matmul_peaks()
    if "bandwidth" in options.scenarios:
        bench.results.figures["bandwidth"] = {"peak": hardware.read_bandwidth()}
    for peer in options.peers:
        if scenarios := [scenario for scenario in chosen if peer in scenario.peers]:
            await run_on(bench, peer, start_peer(bench, peer), scenarios)
    for server in dict.fromkeys(scenario.server for scenario in chosen if not options.peers_only):
        scenarios = [scenario for scenario in chosen if scenario.server == server]
        bases = {
            base: base_settings(bench, server, base) for scenario in scenarios for base in scenario.bases
        }
        starting = loramux.start(options, server, bases, idle=server == "idle")
        await run_on(
            bench, f"loramux ({server})", kept_apart(starting) if server == "apart" else starting, scenarios
        )
    return bench.results

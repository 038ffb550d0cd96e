"""Memory: of weights, of resident adapters, over many requests, and at ten times the usual load."""

import asyncio
import itertools
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from loadtests import arrivals
from loadtests.adapters import BERT, checkpoint
from loadtests.bench import Bench
from loadtests.results import Results, Row, Target, spoiled_by
from loadtests.scenarios.base import Scenario
from loadtests.scenarios.many_adapters import resident_adapters
from loadtests.stats import fitted_growth
from loadtests.systems.loramux import Tenant
from loadtests.tiny_bert import tiny_classifiers
from loadtests.workloads import Case

MIB = 2**20
WEIGHT_SHARES = {"int8": 0.45, "nf4": 0.35}
SOAK_PARTS = 20  # memory is read after each; the first is warm-up
FLAT = 0.01  # of the server's memory


def fp32_bytes(model: str, head: str) -> int:
    config = transformers.AutoConfig.from_pretrained(checkpoint(model))
    with torch.device("meta"):
        shell = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return 4 * sum(parameter.numel() for parameter in shell.parameters())  # tied weights count once


async def measure_weights(bench: Bench, tenant: Tenant) -> None:
    models = (("bert", BERT, "MaskedLM"), ("decoder", bench.options.decoder, "CausalLM"))
    bench.results.figures["weights"] = {
        Path(model).name: {"fp32": fp32_bytes(model, head)}
        | {kind: tenant.get(f"/v1/models/{base}-{kind}")["weight_bytes"] for kind in WEIGHT_SHARES}
        for base, model, head in models
    }


def weight_rows(results: Results) -> list[Row]:
    return [
        Row(
            f"Weights of {model}, {kind}",
            f"at most {share:.0%} of fp32's",
            f"{sizes[kind] / MIB:,.0f} against {sizes['fp32'] / MIB:,.0f} MiB",
            sizes[kind] / sizes["fp32"],
            Target("at most", share),
            "{:.1%}",
        )
        for model, sizes in results.figures["weights"].items()
        for kind, share in WEIGHT_SHARES.items()
    ]


async def start_afresh(tenant: Tenant, bench: Bench, adapters: int) -> None:
    """An upload's trial load leaves its mark on the engine's memory, so uploads are followed by a restart."""
    tenant.upload_family(bench.materials.classifiers, adapters)
    if tenant.server.uploads:
        await tenant.server.restart()


async def measure_resident_adapters(bench: Bench, tenant: Tenant) -> None:
    many = bench.options.many_adapters
    few = min(32, many // 2)
    await start_afresh(tenant, bench, many)
    await bench.ready(tenant, Case(adapters=few))
    before = tenant.process.memory_bytes()
    await bench.ready(tenant, Case(adapters=many))
    bench.results.figures["adapter-memory"] = {
        "added": many - few,
        "bytes_each": (tenant.process.memory_bytes() - before) / (many - few),
        "tensor_bytes": bench.materials.classifiers.tensor_bytes,
        "all_resident": await resident_adapters(tenant) >= many,
    }


def resident_adapter_rows(results: Results) -> list[Row]:
    figures = results.figures["adapter-memory"]
    row = Row(
        f"A resident adapter, mean of {figures['added']:,}",
        "at most 1.2× its tensors",
        f"{figures['bytes_each'] / MIB:.2f} against {figures['tensor_bytes'] / MIB:.2f} MiB",
        figures["bytes_each"] / figures["tensor_bytes"],
        Target("at most", 1.2),
        spoiled="" if figures["all_resident"] else "some were evicted",
    )
    return [row]


async def measure_soak(bench: Bench, tenant: Tenant) -> None:
    case = Case()
    workload = await bench.ready(tenant, case, tiny_classifiers(bench.materials.store))
    part = max(bench.options.soak_requests // SOAK_PARTS, 1)
    runs, memory = [], []
    for _ in range(SOAK_PARTS + 1):
        runs.append(await bench.timed(tenant, arrivals.closed_loop(workload.send, case.in_flight, 60, part)))
        memory.append(tenant.process.memory_bytes())
    bench.record("soak", tenant, runs[1:], case)
    sent = itertools.accumulate((len(run.samples) for run in runs[1:]), initial=0)
    bench.results.figures["soak"] = {"requests": list(sent), "bytes": memory}


def soak_rows(results: Results) -> list[Row]:
    requests, memory = results.figures["soak"]["requests"], results.figures["soak"]["bytes"]
    growth = fitted_growth(requests, memory)
    row = Row(
        f"Memory over {requests[-1]:,} requests, on a two-layer BERT",
        f"flat: a trend within {FLAT:.0%}",
        f"{growth / MIB:+,.1f} MiB on {memory[0] / MIB:,.0f} MiB",
        growth / memory[0],
        Target("at most", FLAT),
        "{:+.2%}",
        spoiled_by(results.find("soak")),
    )
    return [row]


USUAL = Case()
# Memory that the allocator keeps hides a later case's need, so the case that needs most comes last.
TENFOLD = {
    "usual": USUAL,
    "text length": replace(USUAL, length="tenfold"),
    "batch (requests in flight)": replace(USUAL, in_flight=10 * USUAL.in_flight),
    "adapters": replace(USUAL, adapters=10 * USUAL.adapters),
}


async def measure_growth(bench: Bench, tenant: Tenant) -> None:
    await start_afresh(tenant, bench, TENFOLD["adapters"].adapters)
    peaks = {}
    for name, case in TENFOLD.items():
        workload = await bench.ready(tenant, case)
        await workload.run(bench.options.warm_up if case is USUAL else 0)
        load = asyncio.create_task(bench.timed(tenant, workload.run(bench.options.seconds)))
        peaks[name] = 0
        while not load.done():
            await asyncio.wait([load], timeout=0.2)
            peaks[name] = max(peaks[name], tenant.process.memory_bytes())
        bench.record(f"growth/{name}", tenant, [load.result()], case)
    bench.results.figures["growth"] = peaks


def growth_rows(results: Results) -> list[Row]:
    peaks, rows = results.figures["growth"], []
    for name in list(TENFOLD)[1:]:
        grown, usual = results.find(f"growth/{name}"), results.find("growth/usual")
        assert grown and usual
        times = [1000 / summary.requests_per_second for summary in (grown, usual)]
        work, spoiled = f"Ten times the {name}", spoiled_by(grown, usual)
        time = f"{times[0]:,.2f} against {times[1]:,.2f} ms"
        memory = f"{peaks[name] / MIB:,.0f} against {peaks['usual'] / MIB:,.0f} MiB"
        rows.append(Row(work, "time a request", time, times[0] / times[1], spoiled=spoiled))
        rows.append(Row(work, "peak memory", memory, peaks[name] / peaks["usual"], spoiled=spoiled))
    return rows


WEIGHTS = Scenario(
    name="weights",
    about="memory of int8 and NF4 weights",
    measure=measure_weights,
    rows=weight_rows,
    server="weights",
    bases=tuple(f"{base}-{kind}" for base in ("bert", "decoder") for kind in WEIGHT_SHARES),
)
RESIDENT_ADAPTERS = Scenario(
    name="adapter-memory",
    about="memory of a resident adapter",
    measure=measure_resident_adapters,
    rows=resident_adapter_rows,
)
SOAK = Scenario(
    name="soak",
    about="memory over 100,000 requests",
    measure=measure_soak,
    rows=soak_rows,
    server="small-cache",
    bases=("tiny",),
)
GROWTH = Scenario(
    name="growth",
    about="time and memory at ten times the text length, batch and adapters",
    measure=measure_growth,
    rows=growth_rows,
    server="growth",
)

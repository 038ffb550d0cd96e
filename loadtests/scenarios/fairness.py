"""Tenants in competition: a flood against a quiet tenant, and weights of 3 and 1."""

import asyncio
from dataclasses import replace
from time import perf_counter

from loadtests import arrivals
from loadtests.bench import Bench
from loadtests.results import Results, Row, Target, compare
from loadtests.scenarios.base import Scenario
from loadtests.stats import Run, Sample
from loadtests.systems.loramux import Tenant
from loadtests.workloads import Case, Workload

# Several steps' worth, so that this tenant always has work waiting.
SATURATING = Case(adapters=1, in_flight=256)
FLOODS = {
    "classification": replace(SATURATING, in_flight=512),
    "generation": Case(task="generate", adapters=1, in_flight=128, new_tokens=16),  # twice what runs at once
}
SETTLE_SECONDS = 1.0  # for queues to fill, before anything is counted


def window(bench: Bench) -> tuple[float, float]:
    """When answers count, in seconds after the load starts. They come a step at a time, so it is long."""
    return SETTLE_SECONDS, SETTLE_SECONDS + bench.options.seconds * bench.options.repeats


async def flood_alone(flood: Workload, seconds: float) -> Run:
    return await arrivals.closed_loop(flood.send, flood.case.in_flight, SETTLE_SECONDS + seconds)


async def flood_beside(flood: Workload, quiet: Workload, seconds: float) -> tuple[Run, Run]:
    """The flooder's run and the quiet tenant's.

    The quiet tenant sends from the flood's first request to its last answer, so the flooder's whole rate bears it.
    Its own answers count only if they met full queues, and its errors always do.
    """
    start = perf_counter() + SETTLE_SECONDS
    flooding, samples = asyncio.create_task(flood_alone(flood, seconds)), []
    while not flooding.done() and len(samples) < arrivals.MAX_REQUESTS:
        samples.append(sample := Sample(perf_counter()))
        await arrivals.finish(
            [asyncio.create_task(arrivals.attempt(quiet.send, sample))], arrivals.PATIENCE_SECONDS
        )
    flood_run = await flooding
    quiet.judge()
    counted = [s for s in samples if s.outcome != "ok" or (s.finished > start and s.due < start + seconds)]
    return flood_run, Run(counted[0].due if counted else start, counted)


async def measure_flood(bench: Bench, tenant: Tenant) -> None:
    """The loads take turns in each repeat, so that a machine's drift touches them alike."""
    quiet_tenant, seconds = tenant.server.tenant("quiet"), bench.options.seconds
    for task, case in FLOODS.items():
        flood = await bench.ready(tenant, case)
        quiet = await bench.ready(quiet_tenant, replace(case, in_flight=1))
        repeats = []
        for _ in range(bench.options.repeats):
            idle, alone = await quiet.run(seconds / 2), await flood_alone(flood, seconds)
            repeats.append((idle, alone, *await flood_beside(flood, quiet, seconds)))
            flood.judge()
        loads = {"idle": quiet.case, "alone": case, "flooder": case, "quiet": quiet.case}
        for (name, load), runs in zip(loads.items(), zip(*repeats, strict=True), strict=True):
            bench.record(f"flood/{task}/{name}", tenant, runs, load)


def flood_rows(results: Results) -> list[Row]:
    rows = []
    for task, case in FLOODS.items():
        waiting = compare(
            f"A quiet tenant's median {task}, while another keeps {case.in_flight} in flight",
            "no errors, at most 3× idle",
            Target("at most", 3),
            "ms",
            results.find(f"flood/{task}/quiet"),
            results.find(f"flood/{task}/idle"),
        )
        flooding = compare(
            f"The flooding tenant's rate of {task}, beside the quiet one",
            "90% of its rate alone",
            Target("at least", 0.9),
            "requests/s",
            results.find(f"flood/{task}/flooder"),
            results.find(f"flood/{task}/alone"),
        )
        rows += [waiting, replace(flooding, ratio_format="{:.0%}")]
    return rows


def tokens_between(run: Run, start: float, end: float) -> int:
    return sum(sample.prompt_tokens for sample in run.answered_between(start, end))


async def measure_weights(bench: Bench, tenant: Tenant) -> None:
    start, end = window(bench)
    loads = [
        await bench.ready(tenant.server.tenant(f"weight-{weight}", weight), SATURATING) for weight in (3, 1)
    ]
    runs = await asyncio.gather(*(load.run(end) for load in loads))
    summaries = [
        bench.record(f"shares/{n}", tenant, [run], SATURATING) for n, run in zip((3, 1), runs, strict=True)
    ]
    bench.results.figures["shares"] = {
        "tokens": [tokens_between(run, start, end) for run in runs],
        "errors": sum(summary.errors for summary in summaries),
    }


def weight_rows(results: Results) -> list[Row]:
    (heavy, light), errors = results.figures["shares"]["tokens"], results.figures["shares"]["errors"]
    row = Row(
        "Two saturating tenants of weight 3 and 1",
        "tokens within 10% of 3:1",
        f"{heavy:,} against {light:,} tokens",
        abs(heavy / max(light, 1) / 3 - 1),
        Target("at most", 0.1),
        "{:.1%} off",
        f"{errors} wrong, failed or refused" if errors else "",
    )
    return [row]


FLOOD = Scenario(
    name="flood",
    about="a quiet tenant's latency while another floods",
    measure=measure_flood,
    rows=flood_rows,
    bases=("bert", "decoder"),
)
SHARES = Scenario(name="shares", about="tenants of weight 3 and 1", measure=measure_weights, rows=weight_rows)

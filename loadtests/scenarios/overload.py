"""Five times the server's capacity: how soon it refuses, whether its memory grows, and who is still served."""

import asyncio
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter

from loadtests.bench import Bench
from loadtests.results import Results, Row, Target
from loadtests.scenarios.base import Scenario
from loadtests.scenarios.fairness import SATURATING, window
from loadtests.stats import Run, fitted_growth, percentiles, summarize
from loadtests.systems.base import Protocol
from loadtests.systems.loramux import Tenant
from loadtests.workloads import Case

OVERLOAD = 5
LEAD_SECONDS = 0.1  # by which requests are made ready; they still leave when due
MEMORY_SAMPLES = 10  # in each flood
# With more in flight, batches are fuller and the rate may be higher. The peak is the better of the two.
PEAKS = {"usual": Case(), "deep": Case(in_flight=SATURATING.in_flight)}


async def memory_growth(tenant: Tenant, start: float, end: float) -> float:
    """Bytes by which the server grows between these seconds from now, on a line fitted through samples."""
    times, sizes = [], []
    await asyncio.sleep(start)
    for _ in range(MEMORY_SAMPLES):
        times.append(perf_counter())
        sizes.append(tenant.process.memory_bytes())
        await asyncio.sleep((end - start) / MEMORY_SAMPLES)
    return fitted_growth(times, sizes)


async def measure(name: str, protocol: Protocol, bench: Bench, tenant: Tenant) -> None:
    """The peak is measured again before each flood, so that a machine's drift touches them alike."""
    start, end = window(bench)
    lead = LEAD_SECONDS if protocol == "rest" else 0.0
    cases = {load: replace(case, protocol=protocol) for load, case in PEAKS.items()}
    loads = {load: await bench.ready(tenant, case) for load, case in cases.items()}
    runs: dict[str, list[Run]] = {load: [] for load in loads}
    quiet = await bench.ready(tenant.server.tenant("quiet"), Case(adapters=1, in_flight=1, protocol=protocol))
    repeats = []
    for _ in range(bench.options.repeats):
        for load, workload in loads.items():
            runs[load].append(await bench.timed(tenant, workload.run(bench.options.seconds)))
        peak = max(summarize(own).requests_per_second for own in runs.values())
        flood = await bench.ready(tenant, Case(rate=OVERLOAD * peak, protocol=protocol))
        flooding = bench.timed(tenant, flood.run(end, lead))
        repeats.append(await asyncio.gather(flooding, quiet.run(end), memory_growth(tenant, start, end)))
    floods, quiet_runs, growths = zip(*repeats, strict=True)
    peaks = [bench.record(f"{name}/{load}", tenant, runs[load], case) for load, case in cases.items()]
    summary = bench.record(f"{name}/flood", tenant, floods, flood.case)
    bench.record(f"{name}/quiet", tenant, quiet_runs, quiet.case)
    refused = [sample for run in floods for sample in run.samples if sample.outcome == "refused"]
    latency = percentiles([sample.finished - sample.due for sample in refused])
    bench.results.figures[name] = {
        "peak": peak,
        "completed": median(len(run.answered_between(start, end)) for run in floods) / (end - start),
        "refused_share": len(refused) / sum(len(run.samples) for run in floods),
        "refusal_ms": [latency.p50, latency.p99] if latency else [0.0, 0.0],
        "growth_mib": [growth / 2**20 for growth in growths],  # by repeat
        "faults": summary.faults + sum(each.errors for each in peaks),
    }


def rows(name: str, where: str, results: Results) -> list[Row]:
    figures, quiet = results.figures[name], results.find(f"{name}/quiet")
    assert quiet is not None
    void = "" if figures["refused_share"] else "nothing was refused, so the queue never filled"
    void = f"{figures['faults']} wrong or failed" if figures["faults"] else void
    (p50, p99), growths = figures["refusal_ms"], figures["growth_mib"]
    quiet_median = f", median {quiet.latency.p50:,.1f} ms" if quiet.latency else ""
    load = f"{OVERLOAD}× capacity, {where}"
    return [
        Row(
            f"{load}: time to a refusal ({figures['refused_share']:.0%} refused)",
            "–",
            f"median {p50:,.1f} ms, 99th percentile {p99:,.1f} ms",
            p99,
            ratio_format="{:,.0f} ms",
            spoiled=void,
        ),
        Row(
            f"{load}: the server's memory growth during a flood",
            "–",
            ", ".join(f"{growth:+.1f}" for growth in growths) + " MiB, by repeat",
            median(growths),
            ratio_format="{:+.1f} MiB",
            spoiled=void,
        ),
        Row(
            f"{load}: a quiet tenant",
            "no errors",
            f"{sum(quiet.outcomes.values()):,} requests{quiet_median}",
            quiet.errors,
            Target("at most", 0),
            "{:,.0f} errors",
            void,
        ),
        Row(
            f"{load}: share of the peak rate completed",
            "–",
            f"{figures['completed']:,.1f} against {figures['peak']:,.1f} requests/s",
            figures["completed"] / figures["peak"],
            ratio_format="{:.0%}",
            spoiled=void,
        ),
    ]


def scenario(name: str, where: str, server: str, protocol: Protocol = "rest") -> Scenario:
    return Scenario(
        name=name,
        about=f"five times capacity, {where}",
        measure=partial(measure, name, protocol),
        rows=partial(rows, name, where),
        server=server,
    )


SHARED_CORES = scenario("overload", "sent from the server's cores", "main")
APART = scenario("overload-apart", "sent from a core of their own", "apart")
GRPC = scenario("overload-grpc", "over gRPC, sent from a core of their own", "apart", "grpc")

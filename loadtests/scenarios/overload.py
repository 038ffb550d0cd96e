"""How much work is still completed when five times as much arrives."""

from dataclasses import replace
from functools import partial
from statistics import median

from loadtests.bench import Bench
from loadtests.results import Results, Row, Target
from loadtests.scenarios.base import Scenario
from loadtests.scenarios.fairness import SATURATING, window
from loadtests.stats import Run, summarize
from loadtests.systems.base import Protocol
from loadtests.systems.loramux import Tenant
from loadtests.workloads import Case

OVERLOAD = 5
LEAD_SECONDS = 0.1  # by which requests are made ready; they still leave when due
# With more in flight, batches are fuller and the rate may be higher. The peak is the better of the two.
PEAKS = {"usual": Case(), "deep": Case(in_flight=SATURATING.in_flight)}


async def measure(name: str, protocol: Protocol, bench: Bench, tenant: Tenant) -> None:
    """The peak is measured again before each flood, so that a machine's drift touches them alike."""
    tenant.server.http.close()  # Connections that carried other tenants would pass for a proxy's.
    start, end = window(bench)
    lead = LEAD_SECONDS if protocol == "rest" else 0.0
    cases = {load: replace(case, protocol=protocol) for load, case in PEAKS.items()}
    loads = {load: await bench.ready(tenant, case) for load, case in cases.items()}
    runs: dict[str, list[Run]] = {load: [] for load in loads}
    floods: list[Run] = []
    for _ in range(bench.options.repeats):
        for load, workload in loads.items():
            runs[load].append(await bench.timed(tenant, workload.run(bench.options.seconds)))
        peak = max(summarize(own).requests_per_second for own in runs.values())
        flood = await bench.ready(tenant, Case(rate=OVERLOAD * peak, protocol=protocol))
        floods.append(await bench.timed(tenant, flood.run(end, lead)))
    peaks = [bench.record(f"{name}/{load}", tenant, runs[load], case) for load, case in cases.items()]
    summary = bench.record(f"{name}/flood", tenant, floods, flood.case)
    bench.results.figures[name] = {
        "peak": peak,
        "completed": median(len(run.answered_between(start, end)) for run in floods) / (end - start),
        "refused_share": summary.outcomes.get("refused", 0) / sum(len(run.samples) for run in floods),
        "faults": summary.faults + sum(each.errors for each in peaks),
    }


def rows(name: str, where: str, results: Results) -> list[Row]:
    figures = results.figures[name]
    void = "" if figures["refused_share"] else "nothing was refused, so the queue never filled"
    row = Row(
        f"Poisson arrivals at {OVERLOAD}× capacity, {where} ({figures['refused_share']:.0%} refused with 429)",
        "90% of the peak rate completed",
        f"{figures['completed']:,.1f} against {figures['peak']:,.1f} requests/s",
        figures["completed"] / figures["peak"],
        Target("at least", 0.9),
        "{:.0%}",
        f"{figures['faults']} wrong or failed" if figures["faults"] else void,
    )
    return [row]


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

"""What the gateway and the transport cost, with an engine that does nothing."""

import itertools

from loadtests import arrivals
from loadtests.bench import Bench
from loadtests.results import Results, Row, Target, spoiled_by
from loadtests.scenarios.base import Scenario
from loadtests.stats import Run, Sample
from loadtests.systems.base import Protocol
from loadtests.systems.idle_engine import LABEL
from loadtests.systems.loramux import Tenant

CONNECTIONS = 32
ADAPTERS = 32


async def measure_protocol(bench: Bench, tenant: Tenant, protocol: Protocol) -> list[Run]:
    classifier = await tenant.classifier(bench.materials.classifiers, ADAPTERS, protocol)
    calls = itertools.cycle([classifier(n % ADAPTERS, text) for n, text in enumerate(bench.materials.texts)])

    async def send(sample: Sample) -> None:
        if (label := await next(calls)()) != LABEL:
            sample.outcome, sample.error = "wrong", f"The idle engine gave {label}."

    await arrivals.closed_loop(send, CONNECTIONS, bench.options.warm_up)
    return [
        await bench.timed(tenant, arrivals.closed_loop(send, CONNECTIONS, bench.options.seconds))
        for _ in range(bench.options.repeats)
    ]


async def measure(bench: Bench, tenant: Tenant) -> None:
    for protocol in ("rest", "grpc"):
        bench.record(f"transport/{protocol}", tenant, await measure_protocol(bench, tenant, protocol))


def rows(results: Results) -> list[Row]:
    return [
        Row(
            f"Gateway and transport, an engine that does nothing, {CONNECTIONS} in flight, {protocol}",
            "under 1 ms of CPU a request",
            f"{summary.server_cpu_ms:.2f} ms at {summary.requests_per_second:,.0f} requests/s",
            summary.server_cpu_ms,
            Target("at most", 1),
            spoiled=spoiled_by(summary),
        )
        for protocol in ("REST", "gRPC")
        if (summary := results.find(f"transport/{protocol.lower()}"))
    ]


TRANSPORT = Scenario(
    name="transport",
    about="CPU a request, with an engine that does nothing",
    measure=measure,
    rows=rows,
    server="idle",
)

"""How throughput holds as adapters multiply, with room for all of them and with room for a tenth."""

import asyncio
from dataclasses import replace

from loadtests.bench import Bench
from loadtests.results import LORAMUX, Results, Row, Target, compare
from loadtests.scenarios.base import Scenario
from loadtests.systems.base import System
from loadtests.systems.loramux import Tenant
from loadtests.workloads import Case

# PEFT takes longer to load each adapter than the one before, so the peers' curves stop early.
PEER_COUNTS = (1, 10, 100)
GAUGE_SECONDS = 2.5  # for an engine's gauges to reach the metrics page


async def resident_adapters(tenant: Tenant) -> int:
    await asyncio.sleep(GAUGE_SECONDS)
    return round(tenant.server.gauge("loramux_adapters_resident", "bert"))


async def measure_resident(bench: Bench, system: System) -> None:
    many = bench.options.many_adapters
    between = [count for count in PEER_COUNTS if 1 < count < many]
    if not isinstance(system, Tenant):
        await bench.measure(system, {f"adapters/{n}": Case(adapters=n) for n in (1, *between)}, repeats=1)
        return
    await bench.measure(system, {f"adapters/{n}": Case(adapters=n) for n in between}, repeats=1)
    await bench.measure(system, {f"adapters/{n}": Case(adapters=n) for n in (1, many)})
    bench.results.figures["adapters"] = {"adapters": many, "resident": await resident_adapters(system)}


def resident_rows(results: Results) -> list[Row]:
    figures = results.figures["adapters"]
    row = compare(
        f"{figures['adapters']:,} adapters, uniform, all resident",
        "90% of the one-adapter rate",
        Target("at least", 0.9),
        "requests/s",
        results.find(f"adapters/{figures['adapters']}", LORAMUX),
        results.find("adapters/1", LORAMUX),
    )
    short = f"only {figures['resident']} were resident" if figures["resident"] < figures["adapters"] else ""
    return [replace(row, ratio_format="{:.0%}", spoiled=row.spoiled or short)]


async def measure_zipf(bench: Bench, tenant: Tenant) -> None:
    many = bench.options.many_adapters
    await bench.measure(
        tenant, {"zipf/1": Case(adapters=1), "zipf/many": Case(adapters=many, popularity="zipf")}
    )
    bench.results.figures["zipf"] = {"adapters": many, "resident": await resident_adapters(tenant)}


def zipf_rows(results: Results) -> list[Row]:
    figures = results.figures["zipf"]
    room = figures["adapters"] // 10
    row = compare(
        f"{figures['adapters']:,} adapters, Zipf, room for {room} ({figures['resident']} resident)",
        "75% of the one-adapter rate",
        Target("at least", 0.75),
        "requests/s",
        results.find("zipf/many"),
        results.find("zipf/1"),
    )
    roomy = "the cache held more than it should" if figures["resident"] > room else ""
    return [replace(row, ratio_format="{:.0%}", spoiled=row.spoiled or roomy)]


RESIDENT = Scenario(
    name="adapters",
    about="throughput against the number of adapters, all resident",
    measure=measure_resident,
    rows=resident_rows,
    peers=("peft-tuned", "ray-serve"),
)
ZIPF = Scenario(
    name="zipf",
    about="Zipf popularity, with room for a tenth of the adapters",
    measure=measure_zipf,
    rows=zipf_rows,
    server="small-cache",
)

"""How often a request finds its adapter loaded, on three replicas that together have just room for all.

For random routing, three bases of one replica each hold the same adapters, and the client picks a base by chance.
"""

import asyncio
import random
from typing import Any

from loadtests.adapters import Classifiers
from loadtests.bench import Bench
from loadtests.results import Results, Row, Target, spoiled_by
from loadtests.scenarios.base import Scenario
from loadtests.scenarios.many_adapters import GAUGE_SECONDS
from loadtests.systems.loramux import Tenant
from loadtests.tiny_bert import tiny_classifiers
from loadtests.workloads import Case, Classification

REPLICAS, ROOM, ADAPTERS, IN_FLIGHT = 3, 40, 100, 32
BASES = {"routed": ("fleet",), "random": tuple(f"single{n}" for n in range(REPLICAS))}
POPULARITIES = ("uniform", "zipf")


def base_settings(base: str, family: Classifiers) -> dict[str, Any]:
    return {
        "replicas": REPLICAS if base in BASES["routed"] else 1,
        "adapter_cache_bytes": (ROOM + 1) * family.tensor_bytes,  # The adapters' tables take the one more.
        "threads": 1,
    }


async def total(tenant: Tenant, name: str, way: str) -> float:
    await asyncio.sleep(GAUGE_SECONDS)
    return sum(tenant.server.gauge(f"loramux_{name}", base) for base in BASES[way])


async def prepare(bench: Bench, tenant: Tenant, way: str, case: Case) -> Classification:
    tiny, chance = tiny_classifiers(bench.materials.store), random.Random(0)
    families = [Classifiers(tiny.store, base, base, tiny.model, tiny.original) for base in BASES[way]]
    classifiers = [await tenant.classifier(family, case.adapters, "rest") for family in families]
    return Classification(case, lambda *asked: chance.choice(classifiers)(*asked), tiny, bench.materials)


async def measure(bench: Bench, tenant: Tenant) -> None:
    options, figures = bench.options, bench.results.figures.setdefault("routing", {})
    hot = await prepare(bench, tenant, "routed", Case(adapters=1, in_flight=IN_FLIGHT))
    bench.record("routing/hot", tenant, [await bench.timed(tenant, hot.run(options.seconds))])
    figures["hot"] = await total(tenant, "adapters_resident", "routed")
    for way in BASES:
        for popularity in POPULARITIES:
            case = Case(adapters=ADAPTERS, popularity=popularity, in_flight=IN_FLIGHT)
            workload = await prepare(bench, tenant, way, case)
            await workload.run(2 * options.seconds)  # Until the caches are full.
            before = await total(tenant, "cold_requests_total", way)
            runs = [await bench.timed(tenant, workload.run(options.seconds)) for _ in range(options.repeats)]
            cold = await total(tenant, "cold_requests_total", way) - before
            bench.record(f"routing/{way}/{popularity}", tenant, runs, case)
            figures[f"{way}/{popularity}"] = 1 - cold / sum(len(run.samples) for run in runs)
        figures[f"{way}/resident"] = await total(tenant, "adapters_resident", way)


def rows(results: Results) -> list[Row]:
    figures = results.figures["routing"]
    most = max(figures[f"{way}/resident"] for way in BASES)
    roomy = "the caches held more than they should" if most > REPLICAS * ROOM else ""
    found = [
        Row(
            f"Requests that find their adapter loaded: {REPLICAS} replicas, each with room for {ROOM} of {ADAPTERS}, "
            f"{popularity}",
            "90%",
            f"{figures[f'routed/{popularity}']:.1%}, against {figures[f'random/{popularity}']:.1%} routed at random",
            figures[f"routed/{popularity}"],
            Target("at least", 0.9),
            "{:.0%}",
            spoiled_by(*(results.find(f"routing/{way}/{popularity}") for way in BASES)) or roomy,
        )
        for popularity in POPULARITIES
    ]
    hot = Row(
        f"Replicas that one hot adapter uses, {IN_FLIGHT} in flight",
        f"all {REPLICAS}",
        f"{figures['hot']:.0f}",
        figures["hot"],
        Target("at least", REPLICAS),
        "{:.0f}",
        spoiled_by(results.find("routing/hot")),
    )
    return [*found, hot]


ROUTING = Scenario(
    name="routing",
    about="requests that find their adapter loaded, on three replicas",
    measure=measure,
    rows=rows,
    server="fleet",
    bases=(*BASES["routed"], *BASES["random"]),
)

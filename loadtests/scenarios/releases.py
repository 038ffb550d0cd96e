"""What gates and shadows cost the live traffic, and whether a gate holds under load."""

import asyncio
import json
from collections import Counter
from dataclasses import replace
from time import perf_counter
from typing import Any

from loadtests.bench import Bench
from loadtests.datasets import read_banking77
from loadtests.results import Results, Row, Target, compare
from loadtests.scenarios.base import Scenario
from loadtests.scenarios.classification import capacity
from loadtests.systems.loramux import Tenant, parsed
from loadtests.workloads import Case

EXAMPLES = 300
CALLERS = 16
SHADOWED = Case(adapters=4)


def change(tenant: Tenant, method: str, path: str, **options: Any) -> Any:
    response = tenant.server.control.request(
        method, f"/v1/adapters/{path}", headers=tenant.headers, **options
    )
    return None if method == "DELETE" else parsed(response)


def push(tenant: Tenant, name: str, files: dict[str, bytes], **query: Any) -> int:
    parts = [("files", item) for item in files.items()]
    return change(tenant, "POST", f"{name}/versions", files=parts, params={"base": "bert", **query})[
        "version"
    ]


async def measure_gate(bench: Bench, tenant: Tenant) -> None:
    """The example adapter is live. A copy with shuffled labels is pushed, then one that only rotates its factors."""
    family, questions = bench.materials.classifiers, read_banking77(bench.options.banking77)
    original = {path.name: path.read_bytes() for path in family.original.iterdir()}
    change(tenant, "DELETE", "gated")
    push(tenant, "gated", original)
    chosen = questions[:: len(questions) // EXAMPLES][:EXAMPLES]
    examples = [{"inputs": each.text, "expected": each.label} for each in chosen]
    change(
        tenant,
        "PUT",
        "gated/gate",
        json={"task": "text-classification", "examples": examples, "max_drop": 0.01},
    )

    async def call() -> None:
        while True:
            await tenant.post("/v1/models/gated/text-classification", {"inputs": chosen[0].text})

    callers = [asyncio.create_task(call()) for _ in range(CALLERS)]
    # The first disguise keeps the labels in place. The second moves them along with the head's rows.
    shuffled, equal = family.files(0), family.files(0)
    names = {str(row): family.labels[index] for row, index in enumerate(family.original_rows(0).values())}
    equal["config.json"] = json.dumps({"id2label": names}).encode()
    figures = bench.results.figures["gate"] = {}
    for kind, files in (("shuffled", shuffled), ("equal", equal)):
        number, began = await asyncio.to_thread(push, tenant, "gated", files), perf_counter()
        while (verdict := tenant.get("/v1/adapters/gated")["versions"][-1]["evaluation"])[
            "state"
        ] == "running":
            await asyncio.sleep(0.25)
        seconds = perf_counter() - began
        await asyncio.sleep(1)
        answered = tenant.get(f"/v1/adapters/gated/versions/{number}/stats")["requests"]
        figures[kind] = {name: verdict[name] for name in ("state", "score", "live_score")}
        figures[kind] |= {"seconds": seconds, "answered": answered}
    for caller in callers:
        if caller.done():
            caller.result()
        caller.cancel()


def gate_rows(results: Results) -> list[Row]:
    rows = []
    for kind, target, state in (("shuffled", "never answers", "failed"), ("equal", "goes live", "passed")):
        found = results.figures["gate"][kind]
        measured = (
            f"{found['state']} in {found['seconds']:.0f} s, {found['score']:.3f} against {found['live_score']:.3f}; "
            f"answered {found['answered']:,}"
        )
        right = found["state"] == state and bool(found["answered"]) == (state == "passed")
        work = f"A gate of {EXAMPLES} examples, {CALLERS} in flight: the {kind} copy"
        rows.append(Row(work, target, measured, float(right), Target("at least", 1), ratio_format=""))
    return rows


async def measure_shadow(bench: Bench, tenant: Tenant) -> None:
    family = bench.materials.classifiers
    cases = {"full": SHADOWED, "half": replace(SHADOWED, rate=await capacity(bench, tenant) / 2)}
    loads = {name: await bench.ready(tenant, case) for name, case in cases.items()}
    names = [family.name(index) for index in range(SHADOWED.adapters)]
    shadows = {
        name: push(tenant, name, family.files(100 + index), activate=False)
        for index, name in enumerate(names)
    }

    def counts() -> Counter[str]:
        stats = (
            tenant.get(f"/v1/adapters/{name}/versions/{number}/stats") for name, number in shadows.items()
        )
        return sum((Counter(each["shadow"]) for each in stats), Counter())

    for name, load in loads.items():
        await load.run(2)  # The engine judges its load by the last second or two.
        runs, before = {"with": [], "without": []}, counts()
        for _ in range(2 * bench.options.repeats):
            for way in runs:
                for adapter, number in shadows.items():
                    shadow = {"version": number, "percent": 100} if way == "with" else None
                    change(tenant, "PUT", f"{adapter}/traffic", json={"weights": {1: 100}, "shadow": shadow})
                runs[way].append(await bench.timed(tenant, load.run(bench.options.seconds)))
        for way in runs:
            bench.record(f"shadow/{name}/{way}", tenant, runs[way], cases[name])
        added = counts() - before
        bench.results.figures[f"shadow/{name}"] = added["compared"] / (added["compared"] + added["dropped"])


def shadow_rows(results: Results) -> list[Row]:
    half, full = (results.figures[f"shadow/{name}"] for name in ("half", "full"))
    return [
        compare(
            f"100% shadow at half of capacity ({half:.0%} copied), median",
            "up by less than the work added",
            Target("at most", 1 + half),
            "ms",
            *(results.find(f"shadow/half/{way}") for way in ("with", "without")),
        ),
        compare(
            f"100% shadow at full capacity ({full:.0%} copied)",
            "95% of the rate without",
            Target("at least", 0.95),
            "requests/s",
            *(results.find(f"shadow/full/{way}") for way in ("with", "without")),
        ),
    ]


GATE = Scenario(
    name="gate", about="a bad and a good copy meet a gate, under load", measure=measure_gate, rows=gate_rows
)
SHADOW = Scenario(name="shadow", about="what shadow traffic costs", measure=measure_shadow, rows=shadow_rows)

"""What one adapter costs its neighbours: by its method, and by the room that it takes."""

import asyncio

import numpy as np
import torch

from loadtests import arrivals
from loadtests.adapters import Tensors, Writers
from loadtests.bench import Bench
from loadtests.peft_models import load_base
from loadtests.results import Results, Row, Target, compare
from loadtests.scenarios.base import Scenario
from loadtests.systems.loramux import Tenant
from loadtests.workloads import Case

STREAMS = Case(
    task="generate", adapters=16, in_flight=16, new_tokens=65
)  # not `generate`'s case, nor its prompts
ROOM = 4  # adapters
CROWD = Case(task="generate", adapters=30, in_flight=16, new_tokens=128)
QUIET = Case(task="generate", adapters=1, in_flight=1, new_tokens=4)


class WithOneDora(Writers):
    """Other random adapters, the first of which is a DoRA."""

    prefix = "with-dora"

    def tensors(self, index: int) -> Tensors:
        tensors = super().tensors(index + 1000)
        for name in () if index else self._layers:
            weight = load_base(self.model, self.head, torch.float32).get_submodule(name).weight
            tensors[f"base_model.model.{name}.lora_magnitude_vector"] = np.linalg.norm(weight.numpy(), axis=1)
        return tensors

    def configs(self, index: int) -> dict[str, dict[str, object]]:
        return {name: config | {"use_dora": not index} for name, config in super().configs(index).items()}


async def measure_dora(bench: Bench, tenant: Tenant) -> None:
    families = {
        "lora": bench.materials.writers,
        "dora": WithOneDora(bench.materials.store, bench.options.decoder),
    }
    loads = {name: await bench.ready(tenant, STREAMS, family) for name, family in families.items()}
    runs = {name: [] for name in loads}
    for _ in range(bench.options.repeats):
        for name, load in loads.items():
            runs[name].append(await bench.timed(tenant, load.run(bench.options.seconds)))
            load.judge()
    for name in loads:
        bench.record(f"one-dora/{name}", tenant, runs[name], STREAMS)


def dora_rows(results: Results) -> list[Row]:
    found = results.find("one-dora/dora"), results.find("one-dora/lora")
    work = "15 LoRA streams and one DoRA stream"
    return [compare(work, "90% of 16 LoRA streams", Target("at least", 0.9), "tokens/s", *found)]


async def measure_crowding(bench: Bench, tenant: Tenant) -> None:
    seconds = bench.options.seconds * bench.options.repeats
    crowd, quiet = await bench.ready(tenant, CROWD), await bench.ready(tenant.server.tenant("quiet"), QUIET)
    bench.record("crowding/idle", tenant, [await quiet.run(seconds / 3)], QUIET)
    crowding = asyncio.create_task(arrivals.closed_loop(crowd.send, CROWD.in_flight, 1 + seconds))
    await asyncio.sleep(1)
    quiet_run, crowd_run = await quiet.run(seconds), await crowding
    crowd.judge()  # The quiet tenant's answers are too short for a mean to say anything.
    bench.record("crowding/quiet", tenant, [quiet_run], QUIET)
    bench.record("crowding/crowd", tenant, [crowd_run], CROWD)


def crowding_rows(results: Results) -> list[Row]:
    found = results.find("crowding/quiet"), results.find("crowding/idle")
    work = f"A quiet tenant's median generation, while another uses {CROWD.adapters} adapters with room for {ROOM}"
    return [compare(work, "no errors, at most 20× idle", Target("at most", 20), "ms", *found)]


ONE_DORA = Scenario(
    name="one-dora",
    about="a DoRA stream among LoRA streams",
    measure=measure_dora,
    rows=dora_rows,
    bases=("decoder",),
)
CROWDING = Scenario(
    name="crowding",
    about="a quiet tenant's latency while another fills the adapter cache",
    measure=measure_crowding,
    rows=crowding_rows,
    server="small-cache",
    bases=("decoder",),
)

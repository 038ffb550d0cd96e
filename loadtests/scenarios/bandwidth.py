"""How near one stream comes to the memory's speed, which bounds it: each step reads every matrix."""

import asyncio

import numpy as np
import torch
import transformers

from loadtests.adapters import checkpoint
from loadtests.bench import Bench
from loadtests.results import Results, Row, spoiled_by
from loadtests.scenarios.base import Scenario
from loadtests.systems.loramux import Tenant
from loadtests.workloads import Case

# The share errs low: this leaves out the scales, and that NF4 keeps the head unquantized.
BYTES_A_WEIGHT = {"none": 4, "int8": 1, "nf4": 0.5}


def matrix_weights(model: str) -> int:
    """Of the linear layers and the head. A token reads only one row of the embeddings."""
    config = transformers.AutoConfig.from_pretrained(checkpoint(model))
    with torch.device("meta"):
        shell = transformers.AutoModelForCausalLM.from_config(config)
    return sum(layer.weight.numel() for layer in shell.modules() if isinstance(layer, torch.nn.Linear))


async def measure(bench: Bench, tenant: Tenant) -> None:
    async def counts() -> np.ndarray:
        await asyncio.sleep(2.5)  # An engine reports about once a second.
        names = ("loramux_accepted_draft_tokens_sum", "loramux_inter_token_latency_seconds_count")
        return np.array([tenant.server.gauge(name, "decoder") for name in names])

    before = await counts()
    await bench.measure(tenant, {"bandwidth": Case(task="generate", adapters=1, in_flight=1, new_tokens=63)})
    drafted, tokens = await counts() - before
    bench.results.figures["bandwidth"]["drafted"] = drafted / tokens
    size = BYTES_A_WEIGHT[tenant.get("/v1/models/decoder")["quantization"]]
    bench.results.figures["bandwidth"]["bytes_a_step"] = size * matrix_weights(bench.options.decoder)


def rows(results: Results) -> list[Row]:
    figures, stream = results.figures["bandwidth"], results.find("bandwidth")
    assert stream
    reached = figures["bytes_a_step"] * stream.generated_tokens_per_second * (1 - figures["drafted"])
    row = Row(
        f"The base's weights read by one stream, {figures['bytes_a_step'] / 1e6:,.0f} MB a step "
        f"({figures['drafted']:.0%} of its tokens came from drafts)",
        "against the memory's read bandwidth",
        f"{reached / 1e9:,.1f} against {figures['peak'] / 1e9:,.1f} GB/s",
        reached / figures["peak"],
        ratio_format="{:.0%}",
        spoiled=spoiled_by(stream),
    )
    return [row]


BANDWIDTH = Scenario(
    name="bandwidth",
    about="the share of the machine's memory bandwidth that one stream reaches",
    measure=measure,
    rows=rows,
    bases=("decoder",),
)

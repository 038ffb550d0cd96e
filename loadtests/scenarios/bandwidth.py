"""How near one stream comes to the memory's speed, which bounds it: each token reads every matrix."""

import torch
import transformers

from loadtests.adapters import checkpoint
from loadtests.bench import Bench
from loadtests.results import Results, Row, spoiled_by
from loadtests.scenarios.base import Scenario
from loadtests.scenarios.generation import measure_one_stream
from loadtests.systems.loramux import Tenant

# The share errs low: this leaves out the scales, and that NF4 keeps the head unquantized.
BYTES_A_WEIGHT = {"none": 4, "int8": 1, "nf4": 0.5}


def matrix_weights(model: str) -> int:
    """Of the linear layers and the head. A token reads only one row of the embeddings."""
    config = transformers.AutoConfig.from_pretrained(checkpoint(model))
    with torch.device("meta"):
        shell = transformers.AutoModelForCausalLM.from_config(config)
    return sum(layer.weight.numel() for layer in shell.modules() if isinstance(layer, torch.nn.Linear))


async def measure(bench: Bench, tenant: Tenant) -> None:
    if bench.results.find("generate-one") is None:
        await measure_one_stream(bench, tenant)
    size = BYTES_A_WEIGHT[tenant.get("/v1/models/decoder")["quantization"]]
    bench.results.figures["bandwidth"]["bytes_a_token"] = size * matrix_weights(bench.options.decoder)


def rows(results: Results) -> list[Row]:
    figures, stream = results.figures["bandwidth"], results.find("generate-one")
    assert stream
    reached = figures["bytes_a_token"] * stream.generated_tokens_per_second
    row = Row(
        f"The base's weights read by one stream, {figures['bytes_a_token'] / 1e6:,.0f} MB a token",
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

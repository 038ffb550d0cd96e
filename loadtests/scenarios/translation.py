"""An encoder-decoder with many adapters."""

from loadtests.bench import Bench
from loadtests.results import Results, Row, Target, compare
from loadtests.scenarios.base import PEFT_PEERS, Scenario
from loadtests.systems.base import System
from loadtests.workloads import Case


async def measure(bench: Bench, system: System) -> None:
    await bench.measure(
        system, {"translate": Case(task="translate", adapters=16, in_flight=64, new_tokens=24)}
    )


def rows(results: Results) -> list[Row]:
    work, ours = "t5-small, 64 streams, 16 adapters, 32 tokens in, 24 out", results.find("translate")
    targets = [(peer, f"2× {peer}, adapter by adapter", 2) for peer in PEFT_PEERS]
    return [
        compare(work, text, Target("at least", times), "tokens/s", ours, results.find("translate", peer))
        for peer, text, times in [*targets, ("ctranslate2", "1× ctranslate2", 1)]
    ]


TRANSLATION = Scenario(
    name="translate",
    about="64 translations on 16 adapters of T5",
    measure=measure,
    rows=rows,
    bases=("t5",),
    peers=(*PEFT_PEERS, "ctranslate2"),
)

"""A system that is fast and wrong must not meet a target."""

import asyncio
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from loadtests import arrivals
from loadtests.adapters import BERT, EXAMPLES, Classifiers
from loadtests.materials import Question
from loadtests.results import LORAMUX, Figure, Measurement, Results, Target, against_fastest, compare
from loadtests.scenarios import SCENARIOS
from loadtests.scenarios.base import EXTRA_PEERS
from loadtests.stats import Run, Sample, Summary, summarize
from loadtests.systems.peft import Batcher
from loadtests.workloads import Case, Classification


def summary_of(right: int, wrong: int = 0) -> Summary:
    return summarize([Run(0, [Sample(0, 1)] * right + [Sample(0, 1, "wrong")] * wrong)])


@pytest.mark.parametrize(
    ("ours", "peer", "verdict"),
    [
        (summary_of(30), summary_of(10), "met"),
        (summary_of(29), summary_of(10), "missed"),
        (summary_of(30), None, "not measured"),
        (summary_of(90, wrong=1), summary_of(10), "void: 1 wrong, failed or refused"),
        (summary_of(90), summary_of(10, wrong=2), "void: 2 wrong, failed or refused"),
    ],
)
def test_verdicts(ours: Summary, peer: Summary | None, verdict: str) -> None:
    assert compare("work", "3×", Target("at least", 3), "requests/s", ours, peer).verdict == verdict


def taking(seconds: float, outcome: Any = "ok") -> Summary:
    return summarize([Run(0, [Sample(0, seconds), Sample(0, seconds, outcome)])])


@pytest.mark.parametrize("figure", ["requests/s", "ms"])
@pytest.mark.parametrize(
    ("first", "second", "ratio", "verdict"),
    [
        (taking(3), taking(4), 3, "met"),
        (taking(4), taking(1.5), 1.5, "missed"),
        (taking(4), None, None, "not measured"),
        (taking(3), taking(9, "wrong"), 3, "met"),
    ],
)
def test_the_faster_peer_sets_the_verdict(
    figure: Figure, first: Summary, second: Summary | None, ratio: float | None, verdict: str
) -> None:
    row = against_fastest("work", 2, figure, taking(1), [("first", first), ("second", second)])
    assert (row.ratio, row.verdict) == (pytest.approx(ratio), verdict)


def test_a_wrong_answer_of_the_faster_peer_voids_the_row() -> None:
    row = against_fastest("work", 2, "ms", taking(1), [("first", taking(3, "wrong")), ("second", taking(9))])
    assert row.verdict == "void: 1 wrong, failed or refused"


@pytest.mark.parametrize(("misrouted_by", "least_wrong", "most_wrong"), [(0, 0, 0), (1, 180, 200)])
def test_another_adapters_label_is_wrong(
    tmp_path: Path, misrouted_by: int, least_wrong: int, most_wrong: int
) -> None:
    family = Classifiers(tmp_path, "intent", "bert", BERT, EXAMPLES / "banking77")
    materials: Any = SimpleNamespace(
        questions=lambda *_: [Question(str(n), 3, frozenset({n})) for n in range(77)]
    )

    async def answer(adapter: int, text: str) -> str:
        return next(label for label, row in family.original_rows(adapter).items() if row == int(text))

    workload = Classification(
        Case(), lambda adapter, text: partial(answer, adapter + misrouted_by, text), family, materials
    )
    run = asyncio.run(arrivals.closed_loop(workload.send, 4, seconds=60, requests=200))
    assert least_wrong <= summarize([run]).outcomes.get("wrong", 0) <= most_wrong


def test_peft_is_given_full_batches() -> None:
    sizes = []

    def answer(batch: list[int]) -> list[int]:
        sizes.append(len(batch))
        return batch

    async def main() -> None:
        batcher = Batcher(answer, length=None)
        await arrivals.closed_loop(lambda _: batcher.submit(0), in_flight=64, seconds=60, requests=320)

    asyncio.run(main())
    assert sizes == [32] * 10


@pytest.mark.parametrize(
    "name",
    ["classify", "classify-one", "classify-long", "generate", "generate-one", "generate-repeat", "translate"],
)
def test_a_scenario_sets_a_target_against_each_of_its_merged_peers(name: str) -> None:
    def summary(seconds: float) -> Summary:
        return summarize([Run(0, [Sample(0, seconds, token_times=[seconds], repeated_tokens=1)])])

    scenario = SCENARIOS[name]
    loads = ["classify/rest", "classify/grpc"] if name == "classify" else [name]
    peers = set(scenario.peers) & {*EXTRA_PEERS, "llama.cpp-merged"}
    results = Results("", [Measurement(load, LORAMUX, None, summary(1)) for load in loads])
    results.measurements += [Measurement(loads[0], peer, None, summary(4)) for peer in peers]
    measured = [(row.ratio, row.verdict) for row in scenario.rows(results) if row.ratio]
    assert measured == [(pytest.approx(4), "met")] * len(loads)

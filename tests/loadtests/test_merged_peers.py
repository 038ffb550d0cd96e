"""A merged peer is measured at its best, and its answers are checked like any other's."""

import asyncio
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from loadtests import arrivals
from loadtests.adapters import BERT, EXAMPLES, Classifiers
from loadtests.bench import Bench
from loadtests.materials import Question
from loadtests.merging import MERGED_ADAPTER, converted
from loadtests.results import Results
from loadtests.stats import Run, Sample, summarize
from loadtests.systems.base import Setting
from loadtests.systems.merged_bert import Inputs, MergedBert
from loadtests.workloads import Case, Classification


@pytest.mark.parametrize(("served", "wrong"), [(MERGED_ADAPTER, False), (MERGED_ADAPTER + 1, True)])
def test_labels_are_checked_against_the_merged_adapter(tmp_path: Path, served: int, wrong: bool) -> None:
    family = Classifiers(tmp_path, "intent", "bert", BERT, EXAMPLES / "banking77")
    materials: Any = SimpleNamespace(
        questions=lambda *_: [Question(str(n), 3, frozenset({n})) for n in range(77)]
    )

    async def answer(text: str) -> str:
        return next(label for label, row in family.original_rows(served).items() if row == int(text))

    workload = Classification(Case(), lambda _, text: partial(answer, text), family, materials, merged=True)
    run = asyncio.run(arrivals.closed_loop(workload.send, 4, seconds=60, requests=200))
    count = summarize([run]).outcomes.get("wrong", 0)
    assert count > 180 if wrong else count == 0


def test_batches_are_sorted_by_length_and_answers_come_in_the_order_asked() -> None:
    shapes = []

    def runtime(batches: list[Inputs]) -> list[np.ndarray]:
        shapes.extend(batch["input_ids"].shape for batch in batches)
        return [np.eye(10)[batch["attention_mask"].sum(1)] for batch in batches]

    peer = MergedBert("peer", {"latency": runtime})
    peer.setting = Setting("latency", 2)
    lengths = [2, 9, 1, 8, 3]
    assert peer.best_rows([[5] * length for length in lengths]) == lengths
    assert shapes == [(2, 9), (2, 3), (1, 1)]


def test_the_fastest_setting_is_kept(tmp_path: Path) -> None:
    peer, best = MergedBert("peer", {}), Setting("throughput", 8)

    async def run(_: float) -> Run:
        return Run(0, [Sample(0, 1)] * (20 if peer.setting == best else 10))

    options: Any = SimpleNamespace(seconds=1, warm_up=0, decoder="none", work_folder=lambda _: tmp_path)
    workload: Any = SimpleNamespace(case=Case(), run=run, forget=lambda: None)
    asyncio.run(Bench(options, Results("")).tune(peer, "load", workload))
    assert peer.setting == best


def test_a_conversion_is_kept_only_if_it_finishes(tmp_path: Path) -> None:
    def convert(content: str, folder: Path, _: Path) -> None:
        (folder / "model").write_text(content)
        if content == "half":
            raise RuntimeError

    with pytest.raises(RuntimeError):
        converted(tmp_path / "kept", partial(convert, "half"))
    for content in ("whole", "again"):
        assert (converted(tmp_path / "kept", partial(convert, content)) / "model").read_text() == "whole"


@pytest.mark.large
def test_the_command_turns_telemetry_off_and_imports_no_runtime() -> None:
    check = """
import os, sys
names = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI")
for name in names:
    os.environ.pop(name, None)
sys.modules.update(dict.fromkeys(["onnxruntime", "openvino", "nncf", "ctranslate2"]))  # importing one fails
import loadtests.__main__
assert [os.environ[name] for name in names] == ["1"] * 3
"""
    subprocess.run([sys.executable, "-c", check], check=True, cwd=Path(__file__).parents[2])

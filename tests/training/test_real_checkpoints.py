"""Training on real checkpoints. BENCHMARK_DATA names a folder that holds banking77/{train,test}.csv."""

import csv
import os
from pathlib import Path

import pytest

from tests.cli.invoking import Cli
from tests.support.server import Server
from tests.training.samples import train, write_rows

pytestmark = [pytest.mark.large, pytest.mark.timeout(1200)]

DISTILBERT = "distilbert/distilbert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTENTS = {
    "card_arrival",
    "card_linking",
    "exchange_rate",
    "card_payment_wrong_exchange_rate",
    "extra_charge_on_statement",
    "pending_cash_withdrawal",
}


def six_intents(part, folder):
    if "BENCHMARK_DATA" not in os.environ:
        pytest.skip("BENCHMARK_DATA is not set")
    with Path(os.environ["BENCHMARK_DATA"], "banking77", f"{part}.csv").open(
        encoding="utf-8", newline=""
    ) as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in INTENTS]
    return write_rows(folder / f"{part}.jsonl", rows)


def serving(folder, model, quantization):
    return Server(folder / "server", {"bases": {"base": {"model": model}}, "quantization": quantization})


def pushed(server, folder):
    cli = Cli(server.url, server.new_tenant().key)
    cli.json("adapters", "push", "mine", folder / "adapter", "--base", "base")
    return cli


def test_six_intents_trained_in_nf4_serve_at_90_percent(tmp_path):
    train(
        "text-classification",
        DISTILBERT,
        tmp_path,
        "--quantization",
        "nf4",
        data=six_intents("train", tmp_path),
    )
    with serving(tmp_path, DISTILBERT, "nf4") as server:
        report = pushed(server, tmp_path).json("eval", "mine", "--data", six_intents("test", tmp_path))
    assert report["examples"] == 240
    assert report["scores"]["accuracy"] >= 0.9


def test_a_chat_model_learns_an_answer_and_to_stop(tmp_path):
    def orders(numbers):
        turns = ((f"Where is order {n}?", f"Order {n} ships Monday.") for n in numbers)
        return [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in turns
        ]

    data = write_rows(tmp_path / "train.jsonl", orders(range(10, 26)))
    train("chat", SMOLLM, tmp_path, "--epochs", 3, "--batch-size", 2, data=data)
    unseen = write_rows(tmp_path / "test.jsonl", orders([37, 85]))
    with serving(tmp_path, SMOLLM, "auto") as server:
        command = ("eval", "mine", "--against", "base", "--data", unseen, "-p", "max_new_tokens=20")
        report = pushed(server, tmp_path).json(*command)
    assert (report["against"]["scores"]["exact_match"], report["scores"]["exact_match"]) == (0, 1)

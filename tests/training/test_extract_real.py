"""Extraction from published fine-tunes. `-s` prints the figures.

BENCHMARK_DATA names a folder that holds uner-ewt/{dev,test}.iob2. The command sees only texts of the first file,
and the served adapter is measured on the second's.
"""

import os
from collections import Counter
from pathlib import Path

import pytest

from loramux.datafiles.inputs import read_inputs
from loramux.datafiles.rows import ReadOptions
from tests.cli.invoking import Cli
from tests.support.engines import LocalEngine
from tests.support.reference import Reference
from tests.training.samples import write_rows

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]


def texts_of():
    """The first file's, and those that only the second has."""
    if "BENCHMARK_DATA" not in os.environ:
        pytest.skip("BENCHMARK_DATA is not set")
    files = (Path(os.environ["BENCHMARK_DATA"], "uner-ewt", f"{name}.iob2") for name in ("dev", "test"))
    task = "token-classification"
    first, second = ({one.text: None for one in read_inputs(file, task, ReadOptions())} for file in files)
    return list(first), [text for text in second if text not in first]


def extract(model, base, texts, folder, *flags):
    data = write_rows(folder / "texts.jsonl", [{"text": text} for text in texts])
    report = Cli().json("extract", model, "--base", base, "--out", folder, "--data", data, *flags)
    print(f"{len(texts)} texts")
    ranks = sorted(report.pop("ranks").values())
    print(report, f"ranks {ranks[0]} to {ranks[-1]}, median {ranks[len(ranks) // 2]}")
    assert report["bytes"] <= report["model_bytes"] / 4


def served(base, folder, quantization, task, texts, **options):
    with LocalEngine(base, quantization=quantization) as engine:
        digest = engine.upload(folder)
        for start in range(0, len(texts), 64):
            yield from engine.start(task, *texts[start : start + 64], digest=digest, **options).done().results


def agreement(name, pairs):
    same = sum(expected == actual for expected, actual in pairs)
    print(f"{name}: {same} of {len(pairs)}, {same / len(pairs):.2%}")
    return same / len(pairs)


def test_a_sentiment_classifier(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    base, task = "distilbert/distilbert-base-uncased", "text-classification"
    given, unseen = texts_of()
    extract(model, base, given, tmp_path, "--rank", 256)
    texts = unseen
    original = Reference(model, task)
    expected = [original.model.config.id2label[int(original.outputs(text).logits.argmax())] for text in texts]
    print(Counter(expected))
    shares = []
    for quantization in ("none", "int8"):
        actual = [labels[0]["label"] for labels in served(base, tmp_path, quantization, task, texts)]
        shares.append(agreement(quantization, list(zip(expected, actual, strict=True))))
    assert min(shares) >= 0.99


def test_an_entity_tagger(tmp_path):
    model, base, task = "dslim/bert-base-NER", "google-bert/bert-base-cased", "token-classification"
    given, unseen = texts_of()
    extract(model, base, given[::2], tmp_path, "--rank", 128)
    texts = unseen[::3]
    original = Reference(model, task)
    ids = [id for text in texts for id in original.token_probabilities(text)[1:-1].argmax(-1).tolist()]
    expected = [original.model.config.id2label[id] for id in ids]
    shares = []
    for quantization in ("none", "int8"):
        results = served(
            base, tmp_path, quantization, task, texts, aggregation_strategy="none", ignore_labels=[]
        )
        pairs = list(zip(expected, (token["entity"] for tokens in results for token in tokens), strict=True))
        shares.append(agreement(f"{quantization}, all tokens", pairs))
        agreement(f"{quantization}, tagged tokens", [pair for pair in pairs if pair != ("O", "O")])
    assert min(shares) >= 0.99

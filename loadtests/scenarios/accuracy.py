"""What quantization costs, through the running server, against transformers and PEFT in float32."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from loadtests import answers, references
from loadtests.adapters import EXAMPLES, adapter_files
from loadtests.bench import Bench
from loadtests.datasets import read_banking77, read_iob2
from loadtests.peft_models import load_tokenizer
from loadtests.results import Results, Row, Target
from loadtests.scenarios.base import Scenario
from loadtests.systems.loramux import Tenant

TEXTS_A_REQUEST = 128
PASSAGES, PASSAGE_TOKENS = 8, 512

Item = TypeVar("Item")


def spread(items: Sequence[Item], most: int | None) -> list[Item]:
    """At most `most` items, evenly spaced, because the files are sorted by label or by source."""
    return list(items[:: max(len(items) // most, 1)][:most] if most else items)


async def ask_example(tenant: Tenant, name: str, task: str, texts: list[str], **parameters: Any) -> list[Any]:
    tenant.upload(name, "bert", partial(adapter_files, EXAMPLES / name))
    results = []
    for start in range(0, len(texts), TEXTS_A_REQUEST):
        body = {"inputs": texts[start : start + TEXTS_A_REQUEST], "parameters": parameters}
        results += (await tenant.post(f"/v1/models/{name}/{task}", body)).json()
    return results


async def check_banking77(bench: Bench, tenant: Tenant) -> dict[str, float]:
    items = spread(read_banking77(bench.options.banking77), bench.options.accuracy_texts)
    texts, truth = [item.text for item in items], [item.label for item in items]
    family = bench.materials.classifiers
    rows = references.probabilities(bench.materials.references, family, texts).argmax(axis=1)
    expected = [family.labels[row] for row in rows]
    results = await ask_example(tenant, "banking77", "text-classification", texts, top_k=1)
    served = [labels[0]["label"] for labels in results]
    return {
        "count": len(texts),
        "served": answers.agreement(served, truth),
        "fp32": answers.agreement(expected, truth),
        "same": answers.agreement(served, expected),
    }


async def check_entities(bench: Bench, tenant: Tenant) -> dict[str, float]:
    sentences = spread(read_iob2(bench.options.universal_ner), bench.options.accuracy_texts)
    texts, truth = [sentence.text for sentence in sentences], [sentence.entities for sentence in sentences]
    results = await ask_example(
        tenant, "entities", "token-classification", texts, aggregation_strategy="first"
    )
    served = [{(item["entity_group"], item["start"], item["end"]) for item in found} for found in results]
    return {
        "count": len(texts),
        "served": answers.entity_f1(served, truth),
        "fp32": answers.entity_f1(references.entities(bench.materials.references, texts), truth),
    }


async def check_perplexity(bench: Bench, tenant: Tenant) -> dict[str, float]:
    text = " ".join(sentence.text for sentence in read_iob2(bench.options.universal_ner))
    ids = load_tokenizer(bench.options.decoder)(text, verbose=False).input_ids
    starts = spread(range(0, len(ids) - PASSAGE_TOKENS, PASSAGE_TOKENS), PASSAGES)
    passages = [ids[start : start + PASSAGE_TOKENS] for start in starts]
    served = []
    for passage in passages:
        body = {"model": "decoder", "prompt": passage, "max_tokens": 0, "echo": True, "logprobs": 0}
        [choice] = (await tenant.post("/v1/completions", body)).json()["choices"]
        served += choice["logprobs"]["token_logprobs"][1:]
    expected = references.logprobs(bench.materials.references, bench.options.decoder, passages)
    if len(served) != len(expected):
        raise RuntimeError(f"{len(served)} log probabilities came, not {len(expected)}.")
    return {"count": len(served), "served": answers.perplexity(served), "fp32": answers.perplexity(expected)}


async def measure(bench: Bench, tenant: Tenant) -> None:
    bench.results.figures["accuracy"] = {
        "quantization": {
            base: tenant.get(f"/v1/models/{base}")["quantization"] for base in ("bert", "decoder")
        },
        "decoder": Path(bench.options.decoder).name,
        "banking77": await check_banking77(bench, tenant),
        "entities": await check_entities(bench, tenant),
        "perplexity": await check_perplexity(bench, tenant),
    }


def score_row(work: str, scores: dict[str, float]) -> Row:
    measured = f"{100 * scores['served']:.2f} against {100 * scores['fp32']:.2f}"
    gap = 100 * abs(scores["served"] - scores["fp32"])
    return Row(work, "within 1 point of fp32", measured, gap, Target("at most", 1), "{:.2f} points off")


def rows(results: Results) -> list[Row]:
    figures = results.figures["accuracy"]
    bert, decoder = figures["quantization"]["bert"], figures["quantization"]["decoder"]
    intents, entities, perplexity = figures["banking77"], figures["entities"], figures["perplexity"]
    return [
        score_row(f"Banking77 accuracy, {intents['count']:,} questions, {bert}", intents),
        Row(
            f"Banking77 labels, {bert}",
            "97% the same as fp32's",
            f"{round(intents['same'] * intents['count']):,} of {intents['count']:,}",
            intents["same"],
            Target("at least", 0.97),
            "{:.1%}",
        ),
        score_row(f"Universal NER F1, {entities['count']:,} sentences, {bert}", entities),
        Row(
            f"Perplexity of {figures['decoder']}, {perplexity['count']:,} tokens, {decoder}",
            "within 2% of fp32",
            f"{perplexity['served']:.2f} against {perplexity['fp32']:.2f}",
            abs(perplexity["served"] / perplexity["fp32"] - 1),
            Target("at most", 0.02),
            "{:.2%} off",
        ),
    ]


ACCURACY = Scenario(
    name="accuracy",
    about="Banking77, Universal NER and perplexity against fp32",
    measure=measure,
    rows=rows,
    bases=("bert", "decoder"),
)

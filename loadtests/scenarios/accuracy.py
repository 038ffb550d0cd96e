"""What quantization costs, through the running server, against transformers and PEFT in float32."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from sacrebleu.metrics import CHRF

from loadtests import answers, references
from loadtests.adapters import EXAMPLES, adapter_files
from loadtests.bench import Bench
from loadtests.datasets import read_banking77, read_iob2
from loadtests.peft_models import load_tokenizer
from loadtests.results import Results, Row, Target
from loadtests.scenarios.base import Scenario
from loadtests.systems.loramux import Tenant

BASES = ("bert", "decoder", "t5")
TEXTS_A_REQUEST = 128
PASSAGES, PASSAGE_TOKENS = 8, 512
SENTENCES, SENTENCE_WORDS, TRANSLATION_TOKENS = 200, range(8, 26), 64
ALTERNATIVES = 20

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


async def translate(tenant: Tenant, prompt: str) -> list[tuple[int, dict[int, float]]]:
    """Each token of the greedy translation, with the likeliest tokens' log probabilities."""
    parameters = {"max_new_tokens": TRANSLATION_TOKENS, "details": True, "top_n_tokens": ALTERNATIVES}
    body = {"inputs": prompt, "parameters": parameters}
    [generation] = (await tenant.post("/v1/models/t5/text-generation", body)).json()
    details = generation["details"]
    return [
        (token["id"], {other["id"]: other["logprob"] for other in likeliest})
        for token, likeliest in zip(details["tokens"], details["top_tokens"], strict=True)
    ]


async def check_translations(bench: Bench, tenant: Tenant) -> dict[str, float]:
    """The API cannot score a given translation, so each is scored as far as the served one follows it."""
    family = bench.materials.translators
    tokenizer = load_tokenizer(family.model)
    texts = [s.text for s in read_iob2(bench.options.universal_ner) if len(s.text.split()) in SENTENCE_WORDS]
    texts = spread(texts, min(SENTENCES, bench.options.accuracy_texts or SENTENCES))
    prompts = [family.prompt(text, tokenizer) for text in texts]
    expected = references.translations(bench.materials.references, family.model, prompts, TRANSLATION_TOKENS)
    served = await asyncio.gather(*(translate(tenant, prompt) for prompt in prompts))
    scores = []  # (served, fp32's) for each token
    for reference, steps in zip(expected, served, strict=True):
        scores += zip(
            answers.reference_logprobs(reference["tokens"], steps), reference["logprobs"], strict=False
        )
    decode = partial(tokenizer.batch_decode, skip_special_tokens=True)
    ours = decode([[token for token, _ in steps] for steps in served])
    theirs = decode([reference["tokens"] for reference in expected])
    return {
        "count": len(texts),
        "tokens": sum(len(reference["tokens"]) for reference in expected),
        "scored": len(scores),
        "served": fmean(value for value, _ in scores),
        "fp32": fmean(value for _, value in scores),
        "same": answers.agreement(ours, theirs),
        "chrf": CHRF().corpus_score(ours, [theirs]).score,
    }


async def measure(bench: Bench, tenant: Tenant) -> None:
    bench.results.figures["accuracy"] = {
        "quantization": {base: tenant.get(f"/v1/models/{base}")["quantization"] for base in BASES},
        "decoder": Path(bench.options.decoder).name,
        "banking77": await check_banking77(bench, tenant),
        "entities": await check_entities(bench, tenant),
        "perplexity": await check_perplexity(bench, tenant),
        "translations": await check_translations(bench, tenant),
    }


def score_row(work: str, scores: dict[str, float]) -> Row:
    measured = f"{100 * scores['served']:.2f} against {100 * scores['fp32']:.2f}"
    gap = 100 * abs(scores["served"] - scores["fp32"])
    return Row(work, "within 1 point of fp32", measured, gap, Target("at most", 1), "{:.2f} points off")


def translation_rows(quantization: str, scores: dict[str, float]) -> list[Row]:
    return [
        Row(
            f"t5-small's log-likelihood of fp32's translations, {scores['scored']:,} of {scores['tokens']:,} tokens, "
            f"{quantization}",
            "within 1% of fp32",
            f"{scores['served']:.4f} against {scores['fp32']:.4f} nats a token",
            abs(scores["served"] / scores["fp32"] - 1),
            Target("at most", 0.01),
            "{:.2%} off",
        ),
        Row(
            f"t5-small's chrF against fp32's translations, {scores['count']:,} sentences, {quantization}",
            "within 1% of 100",
            f"{scores['chrf']:.2f}; {scores['same']:.0%} the same",
            1 - scores["chrf"] / 100,
            Target("at most", 0.01),
            "{:.2%} off",
        ),
    ]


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
        *translation_rows(figures["quantization"]["t5"], figures["translations"]),
    ]


ACCURACY = Scenario(
    name="accuracy",
    about="Banking77, Universal NER, perplexity and translations against fp32",
    measure=measure,
    rows=rows,
    bases=BASES,
)

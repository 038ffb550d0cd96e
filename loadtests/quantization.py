"""What each quantization costs in accuracy, by family: `python -m loadtests.quantization --data FOLDER`."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from loadtests import answers
from loadtests.datasets import read_iob2
from loadtests.local_engine import LocalEngine

QUANTIZATIONS = ("none", "int8", "nf4")
TOPICS = ["travel", "food", "politics", "money"]

# Asks an engine, and gives answers. Then scores those answers, given the unquantized ones.
Measure = tuple[str, Callable[[LocalEngine, list[str]], Any], Callable[[Any, Any], str]]


def masked_words(engine: LocalEngine, texts: list[str]) -> list[tuple[str, str]]:
    """The guess and the truth for one word of each text."""
    draw, masked, truth = random.Random(0), [], []
    for words in map(str.split, texts):
        place = draw.choice([at for at, word in enumerate(words) if word.isalpha()])
        masked.append(" ".join([*words[:place], "[MASK]", *words[place + 1 :]]))
        truth.append(words[place].lower())
    results = engine.start("fill-mask", *masked, top_k=1).done().results
    return [
        (masks[0][0]["token_str"].strip().lower(), word) for masks, word in zip(results, truth, strict=True)
    ]


def prompt_logprobs(engine: LocalEngine, texts: list[str]) -> list[float]:
    passages = [" ".join(texts[start : start + 25]) for start in range(0, len(texts) // 2, 25)]
    results = (
        engine.start("text-generation", *passages, max_new_tokens=0, prompt_logprobs=True).done().results
    )
    return [token.logprob for (generation,) in results for token in generation.prompt[1:]]


def embeddings(engine: LocalEngine, texts: list[str]) -> np.ndarray:
    return np.array(engine.start("feature-extraction", *texts, normalize=True).done().results)


def translations(engine: LocalEngine, texts: list[str]) -> list[str]:
    results = engine.start("translation", *texts[:100], num_beams=1, max_new_tokens=64).done().results
    return [generation.text for (generation,) in results]


def topics(engine: LocalEngine, texts: list[str]) -> list[str]:
    results = engine.start("zero-shot-classification", *texts[:25], candidate_labels=TOPICS).done().results
    return [labels[0]["label"] for labels in results]


def share_the_same(ours: list[str], unquantized: list[str]) -> str:
    return f"{answers.agreement(ours, unquantized):.0%}"


MASKED: Measure = (
    "masked words right",
    masked_words,
    lambda pairs, _: f"{np.mean([a == b for a, b in pairs]):.1%}",
)
PERPLEXITY: Measure = ("perplexity", prompt_logprobs, lambda values, _: f"{answers.perplexity(values):.1f}")
COSINE: Measure = ("cosine to unquantized", embeddings, lambda a, b: f"{(a * b).sum(1).mean():.4f}")
TRANSLATION: Measure = ("translations unchanged", translations, share_the_same)
MEASURES: dict[str, Measure] = {
    "google-bert/bert-base-uncased": MASKED,
    "distilbert/distilbert-base-uncased": MASKED,
    "FacebookAI/roberta-base": MASKED,
    "FacebookAI/xlm-roberta-base": MASKED,
    "albert/albert-base-v2": MASKED,
    "answerdotai/ModernBERT-base": MASKED,
    "sentence-transformers/all-MiniLM-L6-v2": COSINE,
    "sentence-transformers/all-mpnet-base-v2": COSINE,
    "openai-community/gpt2": PERPLEXITY,
    "HuggingFaceTB/SmolLM2-135M-Instruct": PERPLEXITY,
    "google-t5/t5-small": TRANSLATION,
    "google/flan-t5-small": TRANSLATION,
    "facebook/bart-large-mnli": ("zero-shot labels unchanged", topics, share_the_same),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtests.quantization", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(MEASURES)}")
    parser.add_argument("--data", type=Path, required=True, help="holds uner-ewt/test.iob2")
    parser.add_argument("--threads", type=int, help="default: every core")
    given = parser.parse_args()
    if unknown := set(given.models) - MEASURES.keys():
        parser.error(f"there is no measure for {min(unknown)}.")
    sentences = [sentence.text for sentence in read_iob2(given.data / "uner-ewt" / "test.iob2")]
    texts = [t for t in sentences if 8 <= len(t.split()) <= 25 and sum(map(str.isalpha, t.split())) > 4][:200]
    print(f"| checkpoint | measure | {' | '.join(QUANTIZATIONS)} |\n|{' --- |' * 5}")
    for model in given.models or MEASURES:
        name, ask, score = MEASURES[model]
        results = []
        for quantization in QUANTIZATIONS:
            with LocalEngine(model, quantization=quantization, threads=given.threads) as engine:
                results.append(ask(engine, texts))
        print(
            f"| {model} | {name} | {' | '.join(score(result, results[0]) for result in results)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

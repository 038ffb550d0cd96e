"""Whether an answer is right, allowing for quantization and for nothing else."""

import math
from collections.abc import Sequence

import numpy as np

Entity = tuple[str, int, int]  # kind, start, end

# Quantization swaps labels that were close. Another adapter's answer is almost never this likely.
LEAST_SHARE_OF_BEST = 0.02
# Greedy texts part for good at the first near tie, so each token is judged given the tokens before it.
MOST_MEAN_REGRET = 0.12  # nats a token; another adapter's text scores about 0.3
REPEATED_RUN = 4  # tokens; shorter runs recur by chance


def plausible_labels(probabilities: np.ndarray) -> frozenset[int]:
    """The labels that may come first, given the reference's probabilities [labels]."""
    return frozenset(np.flatnonzero(probabilities >= LEAST_SHARE_OF_BEST * probabilities.max()).tolist())


def mean_regret(logits: np.ndarray, tokens: Sequence[int]) -> float:
    """How much less likely the tokens are than the reference's choices. `logits`: [tokens, vocabulary]."""
    return float((logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]).mean())


def repeated_tokens(prompt: Sequence[int], tokens: Sequence[int]) -> int:
    """How many of the tokens lie in a run that the prompt has too."""
    known = {tuple(prompt[at : at + REPEATED_RUN]) for at in range(len(prompt) - REPEATED_RUN + 1)}
    starts = [at for at in range(len(tokens)) if tuple(tokens[at : at + REPEATED_RUN]) in known]
    return len({at + offset for at in starts for offset in range(REPEATED_RUN)})


def reference_logprobs(
    reference: Sequence[int], steps: Sequence[tuple[int, dict[int, float]]]
) -> list[float]:
    """What a greedy text gave the reference's tokens, up to and including the first that it did not choose.

    A step is the chosen token, and the likeliest tokens' log probabilities. Later steps follow another text.
    """
    values = []
    for expected, (chosen, likeliest) in zip(reference, steps, strict=False):
        if expected not in likeliest:
            raise ValueError(f"The reference's token {expected} is not among the {len(likeliest)} likeliest.")
        values.append(likeliest[expected])
        if chosen != expected:
            break
    return values


def agreement(first: Sequence[str], second: Sequence[str]) -> float:
    return sum(a == b for a, b in zip(first, second, strict=True)) / len(first)


def entity_f1(found: Sequence[set[Entity]], expected: Sequence[set[Entity]]) -> float:
    """Micro-averaged over sentences. An entity counts only if its kind and both ends match."""
    matches = sum(len(a & b) for a, b in zip(found, expected, strict=True))
    return 2 * matches / (sum(map(len, found)) + sum(map(len, expected)))


def perplexity(logprobs: Sequence[float]) -> float:
    return math.exp(-sum(logprobs) / len(logprobs))

"""The bound on work in the engine. It is checked before tokenizing, so that refusing costs almost nothing."""

import json
from typing import Any

from loramux.errors import Overloaded
from loramux.jobs import Job
from loramux.parameters import generation_of, texts_of

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_ANSWER = 64


def estimate_tokens(job: Job) -> int:
    """Parameters that are processed once for each input, such as `targets`, count too."""
    parameters, generation = job.parameters, generation_of(job.parameters)
    beside = sum(len(getattr(parameters, name, None) or ()) for name in ("targets", "ignore_labels"))
    if generation and generation.json_schema:
        beside += len(json.dumps(generation.json_schema)) // _CHARACTERS_PER_TOKEN
    tokens = sum(_tokens(item) + 2 for item in job.inputs)
    if generation:
        tokens += _TOKENS_PER_ANSWER * len(job.inputs)
        tokens *= generation.num_beams or generation.num_return_sequences
    return tokens * max(1, len(getattr(parameters, "candidate_labels", ()))) + beside * len(job.inputs)


def _tokens(item: Any) -> int:
    return len(item) if isinstance(item, list) else sum(map(len, texts_of(item))) // _CHARACTERS_PER_TOKEN


class Admission:
    """Once the engine is full, it refuses the tenants that hold more than their share, and only those."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self._total = max_tokens, 0
        self._held: dict[str, int] = {}
        self._weights: dict[str, float] = {}

    def enter(self, job: Job, tokens: int) -> None:
        held = self._held.get(job.tenant, 0)
        # A tenant's only request gets in, however large.
        if held and self._total + tokens > self._max_tokens:
            share = self._max_tokens * job.weight / sum(self._weights.values())
            if held + tokens > share:
                raise Overloaded(
                    "The model's queue is full. Send fewer requests at once, and try again shortly."
                )
        self._held[job.tenant], self._weights[job.tenant] = held + tokens, job.weight
        self._total += tokens

    def leave(self, job: Job, tokens: int) -> None:
        self._total -= tokens
        self._held[job.tenant] -= tokens
        if not self._held[job.tenant]:
            del self._held[job.tenant], self._weights[job.tenant]

"""The bound on work in the engine. It is checked before tokenizing, so that refusing costs almost nothing."""

from typing import Any

from loramux.errors import Overloaded
from loramux.jobs import Job
from loramux.parameters import generation_of

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_ANSWER = 64


def estimate_tokens(job: Job) -> int:
    tokens = sum(_characters(item) // _CHARACTERS_PER_TOKEN + 2 for item in job.inputs)
    if generation := generation_of(job.parameters):
        sequences = generation.num_beams or generation.num_return_sequences
        return (tokens + _TOKENS_PER_ANSWER * len(job.inputs)) * sequences
    return tokens * max(1, len(getattr(job.parameters, "candidate_labels", ())))


def _characters(item: Any) -> int:
    if isinstance(item, str):
        return len(item)
    if isinstance(item, list | dict):
        return sum(map(_characters, item.values() if isinstance(item, dict) else item))
    fields = getattr(item, "__slots__", None)
    return sum(_characters(getattr(item, name)) for name in fields) if fields else _CHARACTERS_PER_TOKEN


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

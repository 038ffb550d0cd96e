"""The bound on work in the engine. It is checked before tokenizing, so that refusing costs almost nothing."""

from loramux.errors import Overloaded
from loramux.jobs import Job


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

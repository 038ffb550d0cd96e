"""How a version's requests went: counts that gateways add together."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

_BUCKETS_PER_DOUBLING = 8  # so a bucket is 9% wide
# A trial begins again once it has this many requests, so that a good past cannot hide a bad present.
_FULL_CANARY, _FULL_LIVE = 1000, 100


@dataclass(slots=True)
class Tally:
    requests: int = 0
    errors: int = 0  # that were not the caller's fault
    # As a shadow:
    compared: int = 0  # inputs
    agreed: int = 0
    dropped: int = 0  # requests
    latency: Counter[int] = field(default_factory=Counter)  # successful requests, by bucket

    @classmethod
    def read(cls, stored: dict[str, Any] | None) -> Self:
        if not stored:
            return cls()
        latency = Counter({int(bucket): count for bucket, count in stored["latency"].items()})
        return replace(cls(**stored), latency=latency)

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    def add(self, other: "Tally") -> Self:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        return self

    def observe(self, seconds: float) -> None:
        self.latency[round(math.log2(max(seconds, 1e-6)) * _BUCKETS_PER_DOUBLING)] += 1

    def quantile(self, share: float) -> float | None:
        """Seconds, to within 5%."""
        rest = share * self.latency.total()
        for bucket, count in sorted(self.latency.items()):
            if (rest := rest - count) <= 0:
                return 2 ** (bucket / _BUCKETS_PER_DOUBLING)
        return None


@dataclass(slots=True)
class Trial:
    """The recent requests to a guarded name. Those that were the caller's mistake are left out."""

    guard_id: int
    canary: Tally = field(default_factory=Tally)
    live: Tally = field(default_factory=Tally)  # all the other versions

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["guard_id"], Tally.read(stored["canary"]), Tally.read(stored["live"]))

    def stored(self) -> dict[str, Any]:
        return {"guard_id": self.guard_id, "canary": self.canary.stored(), "live": self.live.stored()}

    def followed_by(self, later: "Trial") -> "Trial":
        full = self.canary.requests >= _FULL_CANARY and not 0 < self.live.requests < _FULL_LIVE
        if full or self.guard_id != later.guard_id:
            return later
        return Trial(self.guard_id, self.canary.add(later.canary), self.live.add(later.live))

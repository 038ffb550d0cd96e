"""Whether the engine has time for work that no caller waits for."""

import math
from collections.abc import Mapping

from loramux.jobs import Background

# An engine is busy once callers' work fills this much of its steps, on average over time. Below that, more rows are
# cheap, though it may never be idle.
_BUSY = 0.5
_RECENT_SECONDS = 1.0
# What each kind may take of a busy engine's time. Under constant load a gate still ends, and a shadow still samples.
_SHARES: dict[Background, float] = {"gate": 0.2, "shadow": 0.02}


class SpareTime:
    def __init__(self) -> None:
        self._load = 0.0
        self._owed = dict.fromkeys(_SHARES, 0.0)  # seconds taken beyond the share

    def allows(self, kind: Background) -> bool:
        return self._load < _BUSY or self._owed[kind] == 0

    def record(self, seconds: float, fullness: float, spent: Mapping[Background | None, float]) -> None:
        """A step or a wait, with the seconds of it that went to each kind. None is callers' work."""
        kept = math.exp(-seconds / _RECENT_SECONDS)
        self._load = self._load * kept + fullness * (1 - kept)
        for kind, share in _SHARES.items():
            taken = spent.get(kind, 0.0) if self._load >= _BUSY else 0.0
            self._owed[kind] = max(self._owed[kind] + taken - share * seconds, 0.0)

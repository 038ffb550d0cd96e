"""Whether the engine has time for work that no caller waits for."""

import math
from collections.abc import Mapping

from loramux.jobs import Background

_BUSY = 0.8  # the share of recent time in callers' steps from which the engine counts as busy
_RECENT_SECONDS = 1.0
# What each kind may take of a busy engine's time. Under constant load a gate still ends, and a shadow still samples.
_SHARES: dict[Background, float] = {"gate": 0.2, "shadow": 0.02}


class SpareTime:
    def __init__(self) -> None:
        self._load = 0.0
        self._owed = dict.fromkeys(_SHARES, 0.0)  # seconds taken beyond the share

    def allows(self, kind: Background) -> bool:
        return self._load < _BUSY or self._owed[kind] == 0

    def record(self, seconds: float, spent: Mapping[Background | None, float]) -> None:
        """A step or a wait, with the seconds of it that went to each kind. None is callers' work."""
        kept = math.exp(-seconds / _RECENT_SECONDS)
        self._load = self._load * kept + (None in spent) * (1 - kept)
        for kind, share in _SHARES.items():
            taken = spent.get(kind, 0.0) if self._load >= _BUSY else 0.0
            self._owed[kind] = max(self._owed[kind] + taken - share * seconds, 0.0)

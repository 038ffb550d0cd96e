"""Observations for histograms, held until someone takes them."""

import threading
from collections import defaultdict

_MAX_HELD = 100_000  # for each histogram, in case nobody does


class Observations:
    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._lock = threading.Lock()

    def add(self, histogram: str, value: float) -> None:
        self.extend(histogram, [value])

    def extend(self, histogram: str, more: list[float]) -> None:
        if more:
            with self._lock:
                if len(values := self._values[histogram]) < _MAX_HELD:
                    values += more

    def take(self) -> dict[str, list[float]]:
        with self._lock:
            taken, self._values = self._values, defaultdict(list)
        return dict(taken)

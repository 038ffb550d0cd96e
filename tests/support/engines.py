"""An engine in the test's own process."""

import contextlib
import queue
import time

from loadtests import local_engine


class LocalEngine(local_engine.LocalEngine):
    def __init__(self, model, **settings):
        super().__init__(model, **{"quantization": "none", "threads": 1, "device": "cpu"} | settings)

    @contextlib.contextmanager
    def paused(self):
        """Jobs started meanwhile are all planned before the next step, so they share it."""
        known = set(self.engine._requests)
        gate, entered = queue.SimpleQueue(), queue.SimpleQueue()
        self.engine._post(lambda: (entered.put(None), gate.get(timeout=120)))
        entered.get(timeout=120)
        try:
            yield
            limit = time.monotonic() + 60
            while time.monotonic() < limit and self.engine._inbox.qsize() < len(
                self.engine._requests.keys() - known
            ):
                time.sleep(0.005)
        finally:
            gate.put(None)

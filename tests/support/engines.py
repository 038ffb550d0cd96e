"""An engine in the test's own process."""

import contextlib
import queue
import time

from loadtests import local_engine


class LocalEngine(local_engine.LocalEngine):
    def __init__(self, model, **settings):
        super().__init__(model, **{"quantization": "none", "threads": 1, "device": "cpu"} | settings)

    @property
    def base(self):
        return self.engine._planner._base

    def load(self, digest):
        """The adapter in the form that runs."""
        return self.engine._adapter_loader.load(("a", digest))

    def make_resident(self, digests):
        """So that no job's first step waits for a load. A job with no inputs loads its adapter, and is refused."""
        cache, owners = self.engine._cache, [("a", digest) for digest in digests]
        for call in [self.start("attention", digest=digest) for _, digest in owners]:
            call.next_event()
        for owner in owners:
            nbytes = cache._specs[owner].nbytes
            self.engine._post(lambda o=owner, n=nbytes: (cache.pool.pin(o, n), cache.pool.unpin(o)))
        wait_until(lambda: all(getattr(cache.pool.reservations.get(o), "loaded", False) for o in owners))

    @contextlib.contextmanager
    def paused(self):
        """Jobs started meanwhile are all planned before the next step, so they share it."""
        engine, planned = self.engine, set()
        known, report = set(engine._requests), engine._planned
        engine._planned = lambda request, error: (report(request, error), planned.add(request.job.id))
        gate, entered = queue.SimpleQueue(), queue.SimpleQueue()
        engine._post(lambda: (entered.put(None), gate.get(timeout=120)))
        entered.get(timeout=120)
        try:
            yield
            wait_until(lambda: planned >= engine._requests.keys() - known, 60)
        finally:
            del engine._planned
            gate.put(None)


def wait_until(condition, seconds=30):
    limit = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.005)

"""Threads that tenants share by weight."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Tenant:
    weight: float
    served: float  # seconds on a thread, divided by its weight
    queue: deque[Callable[[], None]] = field(default_factory=deque)
    running: int = 0


class FairPool:
    """The tenant that has had the least time goes next. Idle time earns no credit.

    None has more than `most_each` threads at once, so work that hangs holds up only its own tenant.
    """

    def __init__(self, threads: int, most_each: int, name: str, initializer: Callable[[], None]) -> None:
        self._most_each = most_each
        self._tenants: dict[str, _Tenant] = {}
        self._clock = 0.0
        self._changed = threading.Condition()
        self._closed = False
        for number in range(threads):
            threading.Thread(
                target=self._work, args=(initializer,), name=f"{name}-{number}", daemon=True
            ).start()

    def submit(self, name: str, work: Callable[[], None], weight: float = 1.0) -> None:
        with self._changed:
            tenant = self._tenants.setdefault(name, _Tenant(weight, self._clock))
            tenant.weight = weight
            if not (tenant.queue or tenant.running):
                tenant.served = max(tenant.served, self._clock)
            tenant.queue.append(work)
            if tenant.running < self._most_each:
                self._changed.notify()

    def close(self) -> None:
        """Drops the work that has not begun."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self, initializer: Callable[[], None]) -> None:
        initializer()
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._next() is not None)
            tenant = self._next()
            if self._closed or tenant is None:
                return False
            work = tenant.queue.popleft()
            tenant.running += 1
            self._clock = max(self._clock, tenant.served)
            if self._next():
                self._changed.notify()
        started = time.monotonic()
        try:
            work()
        except Exception:
            if not self._closed:
                logger.exception("Background work failed.")
        with self._changed:
            tenant.running -= 1
            tenant.served += (time.monotonic() - started) / tenant.weight
            self._forget_idle()
        return True

    def _next(self) -> _Tenant | None:
        waiting = (t for t in self._tenants.values() if t.queue and t.running < self._most_each)
        return min(waiting, key=lambda tenant: tenant.served, default=None)

    def _forget_idle(self) -> None:
        """An idle tenant is kept while it has used more than the busy ones, so that pausing cannot reset its count."""
        busy = {name for name, tenant in self._tenants.items() if tenant.queue or tenant.running}
        self._tenants = {
            name: tenant
            for name, tenant in self._tenants.items()
            if name in busy or (busy and tenant.served > self._clock)
        }

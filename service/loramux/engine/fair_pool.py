"""Threads that tenants take turns on."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable

logger = logging.getLogger(__name__)


class FairPool:
    """No tenant has all the threads at once, so work that hangs holds up only its own tenant."""

    def __init__(self, threads: int, name: str, initializer: Callable[[], None]) -> None:
        self._most_each = threads - 1
        self._queues: dict[str, deque[Callable[[], None]]] = {}  # in the order of their turns
        self._running: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._closed = False
        for number in range(threads):
            threading.Thread(
                target=self._work, args=(initializer,), name=f"{name}-{number}", daemon=True
            ).start()

    def submit(self, tenant: str, work: Callable[[], None]) -> None:
        with self._changed:
            self._queues.setdefault(tenant, deque()).append(work)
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
            queue = self._queues.pop(tenant)
            work = queue.popleft()
            if queue:
                self._queues[tenant] = queue
            self._running[tenant] += 1
        try:
            work()
        except Exception:
            if not self._closed:
                logger.exception("Background work failed.")
        with self._changed:
            self._running -= Counter([tenant])
            self._changed.notify()
        return True

    def _next(self) -> str | None:
        return next((tenant for tenant in self._queues if self._running[tenant] < self._most_each), None)

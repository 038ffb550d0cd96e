"""Where a request's text is worked on: tokenizing, templates and schemas before its steps, and its answer after.

A tenant uses one thread at a time. So it can take at most one core from the steps, and cannot block another tenant.
"""

import functools
import math
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from loramux.engine.fair_pool import FairPool
from loramux.engine.sequence import Request
from loramux.text.abandonment import has_ended, stop_if_abandoned

T = TypeVar("T")
Work = Generator[None, None, T]  # yields at each point where it can be paused or cancelled

_THREADS = 8
_TURN_SECONDS = 0.02


class TextStage:
    def __init__(self, initializer: Callable[[], None]) -> None:
        self._pool = FairPool(_THREADS, 1, "loramux-text", initializer)

    def run(
        self, request: Request, work: Work[T], then: Callable[[T | Exception], None], quick: bool
    ) -> None:
        """Calls `then` once, even if the request has ended. `quick` work runs on the calling thread."""
        if quick:
            self._take_turn(request, work, then, math.inf)
        else:
            turn = functools.partial(self._take_turn, request, work, then, _TURN_SECONDS)
            self._pool.submit(request.job.tenant, turn, request.job.weight)

    def close(self) -> None:
        self._pool.close()

    def _take_turn(
        self, request: Request, work: Work[T], then: Callable[[T | Exception], None], seconds: float
    ) -> None:
        until, before = time.monotonic() + seconds, has_ended.set(lambda: request.ended or request.cancelled)
        try:
            while True:
                stop_if_abandoned()
                next(work)
                if time.monotonic() > until:
                    self.run(request, work, then, quick=False)
                    return
        except StopIteration as end:
            then(end.value)
        except Exception as error:
            then(error)
        finally:
            has_ended.reset(before)

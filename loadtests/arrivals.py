"""When requests are sent, and to which adapter. Every loop here is bounded in time and in count."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Literal

import numpy as np

from loadtests.stats import Run, Sample

MAX_REQUESTS = 200_000  # of one run
MAX_IN_FLIGHT = 8192  # of Poisson arrivals; one that finds this many unanswered counts as failed
PATIENCE_SECONDS = 90.0  # for answers, after the last request was due
TICK_SECONDS = 0.001  # of uvloop's timers, which round a shorter wait down to none

Popularity = Literal["uniform", "zipf"]
# Sends the workload's next request and fills in the sample. It raises if no answer came.
Send = Callable[[Sample], Awaitable[None]]
# When the running send's request is to leave, if it was started ahead of time. Only `HttpClient` heeds it.
LEAVE_AT: ContextVar[float] = ContextVar("leave_at", default=0.0)


class Refused(Exception):
    """The server shed this request on purpose."""


def choose_adapters(count: int, adapters: int, popularity: Popularity, seed: int) -> list[int]:
    """An adapter's index for each request. Under Zipf, adapter k is asked for in proportion to 1/(k+1)."""
    weights = 1 / np.arange(1, adapters + 1) if popularity == "zipf" else np.ones(adapters)
    return np.random.default_rng(seed).choice(adapters, count, p=weights / weights.sum()).tolist()


def poisson_times(rate: float, seconds: float, seed: int) -> list[float]:
    """Arrival times in [0, seconds): given their number, a Poisson process's times are uniform."""
    generator = np.random.default_rng(seed)
    count = int(np.clip(generator.poisson(rate * seconds), 1, MAX_REQUESTS))
    return np.sort(generator.uniform(0, seconds, count)).tolist()


async def attempt(send: Send, sample: Sample) -> None:
    try:
        await send(sample)
    except Refused as error:
        sample.outcome, sample.error = "refused", str(error)
    except Exception as error:
        sample.outcome, sample.error = "failed", f"{type(error).__name__}: {error}"
    except asyncio.CancelledError:
        sample.outcome, sample.error = "failed", "No answer in time."
        raise
    finally:
        sample.finished = perf_counter()


async def finish(tasks: list[asyncio.Task[None]], seconds: float) -> None:
    """Waits for the tasks, and cancels those that outlast `seconds`."""
    if not tasks:
        return
    try:
        await asyncio.wait(tasks, timeout=seconds)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def closed_loop(send: Send, in_flight: int, seconds: float, requests: int = MAX_REQUESTS) -> Run:
    """Each caller sends again as soon as it is answered, until the time or the requests run out."""
    run = Run(perf_counter(), [])

    async def call() -> None:
        while len(run.samples) < requests and (now := perf_counter()) < run.started + seconds:
            run.samples.append(sample := Sample(now))
            await attempt(send, sample)

    await finish([asyncio.create_task(call()) for _ in range(in_flight)], seconds + PATIENCE_SECONDS)
    return run


async def waves(send: Send, in_flight: int, seconds: float) -> Run:
    """A closed loop in step: all callers send together, so that a static batch is always full."""
    run = Run(perf_counter(), [])
    while len(run.samples) < MAX_REQUESTS and (now := perf_counter()) < run.started + seconds:
        wave = [Sample(now) for _ in range(in_flight)]
        run.samples += wave
        await finish([asyncio.create_task(attempt(send, sample)) for sample in wave], PATIENCE_SECONDS)
    return run


async def open_loop(send: Send, times: list[float], lead: float = 0.0) -> Run:
    """Sends at the given times, whether or not earlier requests were answered.

    With a `lead`, sends start in groups, up to that many seconds early, and must heed `LEAVE_AT`. It saves CPU time:
    all that then runs at each arrival, from cold caches, is one write.
    """
    run = Run(perf_counter(), [])
    unanswered: set[asyncio.Task[None]] = set()
    for offset in times:
        run.samples.append(sample := Sample(run.started + offset))
        while (early := sample.due - lead - perf_counter()) > 0:
            await asyncio.sleep(max(early, lead / 2, TICK_SECONDS))
        if len(unanswered) >= MAX_IN_FLIGHT:
            sample.finished, sample.outcome, sample.error = sample.due, "failed", "Too many in flight."
            continue
        early_start = LEAVE_AT.set(sample.due)
        task = asyncio.create_task(attempt(send, sample))
        LEAVE_AT.reset(early_start)
        unanswered.add(task)
        task.add_done_callback(unanswered.discard)
    await finish(list(unanswered), PATIENCE_SECONDS)
    return run

"""A simulated fleet, with the real router and the real scheduler. No model runs: a step's time is a parameter.

Requests classify a text, arrive at random, and choose adapters by Zipf's law. Messages take no time.
"""

import argparse
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from loadtests.arrivals import choose_adapters
from loramux.adapters.adapter import Traits
from loramux.engine.attention.pages import Owner
from loramux.engine.lora.pool import AdapterPool
from loramux.engine.scheduler import Scheduler
from loramux.engine.sequence import Chunk, Request, Sequence
from loramux.gateway.router import ReplicaLoad, Router
from loramux.jobs import Job
from loramux.tasks.work import Pass

_ADAPTER: Any = SimpleNamespace(nbytes=1, traits=Traits())  # So a pool's capacity counts adapters.


@dataclass(frozen=True)
class Parameters:
    replicas: int = 100
    adapters: int = 100_000
    tenants: int = 1000
    room: int = 500  # adapters on each replica
    requests: int = 1_000_000  # The first half only fills the caches.
    rate: float = 50_000  # requests a second
    text_tokens: int = 128  # the mean; a text has from half to one and a half times as many
    step_tokens: int = 2048
    step_ms: float = 2.0  # of every step
    token_ms: float = 0.01  # and for each of its tokens
    load_ms: float = 50.0  # for an adapter that is not in memory
    seed: int = 0


class Outcome(NamedTuple):
    hit_rate: float  # the share of requests that did not wait for their adapter
    median_ms: float
    p99_ms: float
    busiest: float  # that replica's tokens, over the mean


class Clock:
    def __init__(self) -> None:
        self.now = 0.0  # ms
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def after(self, ms: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now + ms, next(self._order), action, arguments))

    def run_until(self, time: float) -> None:
        while self._events and self._events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = time


class Replica:
    def __init__(self, name: str, given: Parameters, clock: Clock) -> None:
        self.load = ReplicaLoad(name)
        # Each request's arrival, latency, tokens, and whether it waited for a load.
        self.served: list[tuple[float, float, int, bool]] = []
        self._given, self._clock = given, clock
        self._pool = AdapterPool(given.room, self._start_load, lambda *_: None)
        self._scheduler = Scheduler(given.step_tokens, self._pool)
        self._loaded_at: dict[Owner, float] = {}
        self._stepping = False

    def submit(self, job: Job) -> None:
        ids = job.inputs[0]
        request = Request(job, lambda _: None, len(ids), self._clock.now, adapter=_ADAPTER)
        self.load.add(job, len(ids))
        self._scheduler.add([Sequence(request, 0, Pass(ids, None, ()), ids, ())])
        self._step()

    def _step(self) -> None:
        if self._stepping or not (chunks := self._scheduler.schedule()):
            return
        self._stepping = True
        for chunk in chunks:
            self._scheduler.advance(chunk)
        tokens = sum(chunk.tokens for chunk in chunks)
        self._clock.after(self._given.step_ms + tokens * self._given.token_ms, self._end_step, chunks)

    def _end_step(self, chunks: list[Chunk]) -> None:
        for sequence, tokens, *_ in chunks:
            request = sequence.request
            self._scheduler.finish([sequence])
            self.load.add(request.job, -tokens)
            cold = self._loaded_at[request.owner] > request.arrived
            self.served.append((request.arrived, self._clock.now - request.arrived, tokens, cold))
        self._stepping = False
        self._step()

    def _start_load(self, owner: Owner) -> None:
        self._clock.after(self._given.load_ms, self._end_load, owner)

    def _end_load(self, owner: Owner) -> None:
        if reservation := self._pool.reservations.get(owner):
            reservation.loaded, self._loaded_at[owner] = True, self._clock.now
            self._scheduler.loaded(owner)
            self._step()


def simulate(given: Parameters, routing: str) -> Outcome:
    """`routing` is "loramux", "least loaded" or "random"."""
    clock, router, draw = Clock(), Router(), np.random.default_rng(given.seed + 1)
    replicas = {(one := Replica(f"replica-{n}", given, clock)).load: one for n in range(given.replicas)}
    loads = list(replicas)
    choose: Callable[[Job], ReplicaLoad] = {
        "loramux": lambda job: router.choose(loads, job, len(job.inputs[0]), None),
        "least loaded": lambda job: min(loads, key=lambda load: load.own),
        "random": lambda job: loads[draw.integers(len(loads))],
    }[routing]
    times = draw.exponential(1000 / given.rate, given.requests).cumsum().tolist()
    for time, job in zip(times, _jobs(given, draw), strict=True):
        clock.run_until(time)
        replicas[choose(job)].submit(job)
    clock.run_until(np.inf)

    served = [np.reshape(replica.served, (-1, 4)) for replica in replicas.values()]
    counted = [own[own[:, 0] >= times[len(times) // 2]] for own in served]
    _, latency, _, cold = np.concatenate(counted).T
    tokens = [own[:, 2].sum() for own in counted]
    return Outcome(1 - cold.mean(), *np.percentile(latency, [50, 99]), max(tokens) / np.mean(tokens))


def _jobs(given: Parameters, draw: np.random.Generator) -> Iterator[Job]:
    lengths = draw.integers(given.text_tokens // 2, given.text_tokens * 3 // 2 + 1, given.requests).tolist()
    for adapter, length in zip(
        choose_adapters(given.requests, given.adapters, "zipf", given.seed), lengths, strict=True
    ):
        yield Job(
            "",
            f"tenant-{adapter % given.tenants}",
            "text-classification",
            [[0] * length],
            None,
            f"a{adapter}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtests.simulation", description=__doc__)
    for field in dataclasses.fields(Parameters):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", type=field.type, default=field.default, help="(%(default)s)"
        )
    given = Parameters(**vars(parser.parse_args()))
    print(
        "| routing | adapter loaded | median | p99 | busiest replica, over the mean |\n" + "| --- " * 5 + "|"
    )
    for routing in ("loramux", "least loaded", "random"):
        hit_rate, median, p99, busiest = simulate(given, routing)
        print(f"| {routing} | {hit_rate:.1%} | {median:.1f} ms | {p99:.1f} ms | {busiest:.2f}× |", flush=True)


if __name__ == "__main__":
    main()

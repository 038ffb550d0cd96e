"""Runs a share of a name's answered requests again on a candidate, and counts how often the two agree."""

import asyncio
import dataclasses
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from loramux.errors import DeadlineExceeded, LoramuxError, Overloaded
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.meter import Meter
from loramux.gateway.pool import EnginePool
from loramux.gateway.types import InferenceRequest
from loramux.jobs import Background, Done, Generation, join_calls
from loramux.parameters import Seq2SeqParameters, generation_of
from loramux.store.records import Tenant, Version

RunInBackground = Callable[[Tenant, Version, InferenceRequest, Background], Awaitable[Done]]

_IN_FLIGHT = 8  # for each tenant and replica
_PAUSE_SECONDS = 0.25  # after an engine had no time for one, since a refusal costs it time too
_SAME_DIRECTION = 0.99  # a cosine
_SAME_RELEVANCE = 0.05


class Shadows:
    def __init__(
        self, run: RunInBackground, cache: CatalogCache, pools: Mapping[str, EnginePool], meter: Meter
    ) -> None:
        self._run, self._cache, self._pools, self._meter = run, cache, pools, meter
        self._in_flight: Counter[tuple[str, str]] = Counter()  # by tenant id and base
        self._paused_until: dict[str, float] = {}  # by base
        self._tasks: set[asyncio.Task[None]] = set()

    def offer(self, tenant: Tenant, answered_by: Version, request: InferenceRequest, live: Done) -> None:
        """Never waits."""
        adapter = self._cache.adapter(tenant.id, answered_by.name)  # Its shadow may have ended meanwhile.
        if adapter is None or adapter.shadow is None or adapter.shadow.version == answered_by.version:
            return
        if request.task not in _AGREE or random.random() * 100 >= adapter.shadow.percent:
            return
        version = adapter.versions[adapter.shadow.version]
        pool, place = self._pools.get(version.base), (tenant.id, version.base)
        room = _IN_FLIGHT * len(pool.clients) if pool else 0
        if self._in_flight[place] >= room or time.monotonic() < self._paused_until.get(version.base, 0):
            self._meter.tally(tenant.id, version).dropped += 1
            return
        self._in_flight[place] += 1
        task = asyncio.create_task(self._compare(tenant, version, request, live.results))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _compare(
        self, tenant: Tenant, version: Version, request: InferenceRequest, live: list[Any]
    ) -> None:
        try:
            done = await self._run(tenant, version, _repeatable(request, live), "shadow")
            outcomes = [_AGREE[request.task](*pair) for pair in zip(live, done.results, strict=True)]
        except (Overloaded, DeadlineExceeded):
            self._paused_until[version.base] = time.monotonic() + _PAUSE_SECONDS
            self._meter.tally(tenant.id, version).dropped += 1
            return
        except LoramuxError:  # It failed where the live version answered.
            outcomes = [False] * len(live)
        finally:
            self._in_flight -= Counter([(tenant.id, version.base)])
        tally = self._meter.tally(tenant.id, version)
        tally.compared += len(outcomes) - outcomes.count(None)
        tally.agreed += outcomes.count(True)


def _repeatable(request: InferenceRequest, live: list[Any]) -> InferenceRequest:
    """With the seed that the live version drew, so that equal versions sample the same text."""
    parameters = request.parameters
    if generation := generation_of(parameters):
        seeded = dataclasses.replace(generation, seed=live[0][0].seed)
        is_inner = isinstance(parameters, Seq2SeqParameters)
        parameters = dataclasses.replace(parameters, generation=seeded) if is_inner else seeded
    return dataclasses.replace(request, parameters=parameters, timeout=None)


def _by(key: Callable[[Any], Any]) -> Callable[[Any, Any], bool]:
    return lambda live, shadow: key(live) == key(shadow)


def _same_text(live: list[Generation], shadow: list[Generation]) -> bool | None:
    """None for the later inputs of a sampled request, which each drew a seed of their own."""

    def said(generation: Generation) -> tuple[str, list[tuple[str, str]]]:
        return generation.text, [(call.name, call.arguments) for call in join_calls(generation.tokens)]

    if None not in (live[0].seed, shadow[0].seed) and live[0].seed != shadow[0].seed:
        return None
    return list(map(said, live)) == list(map(said, shadow))


def _same_direction(live: list[float], shadow: list[float]) -> bool:
    if len(live) != len(shadow):
        return False
    product = sum(first * second for first, second in zip(live, shadow, strict=True))
    return product >= _SAME_DIRECTION * math.hypot(*live) * math.hypot(*shadow)


_best_label = _by(lambda labels: labels[0]["label"])
_AGREE: dict[str, Callable[[Any, Any], bool | None]] = {
    "text-classification": _best_label,
    "zero-shot-classification": _best_label,
    "next-sentence-prediction": _best_label,
    "token-classification": _by(
        lambda spans: [
            (span.get("entity_group", span.get("entity")), span["start"], span["end"]) for span in spans
        ]
    ),
    "fill-mask": _by(lambda masks: [candidates[0]["token_str"] for candidates in masks]),
    "question-answering": _by(lambda spans: [span["answer"] for span in spans[:1]]),
    "feature-extraction": _same_direction,
    "rerank": lambda live, shadow: abs(live - shadow) <= _SAME_RELEVANCE,
    "text-generation": _same_text,
    "summarization": _same_text,
    "translation": _same_text,
}

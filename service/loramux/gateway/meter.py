"""Counts requests in memory, and writes the counts to the catalog in batches. Guards are judged on each write."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable

from loramux import errors
from loramux.gateway import guards
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.metrics import Sample
from loramux.jobs import Done, Failed
from loramux.store import counts
from loramux.store.counts import AdapterId, Counts
from loramux.store.records import Guard, Version
from loramux.store.releases import AdapterEditor
from loramux.store.tallies import Tally, Trial
from loramux.store.usage import HOUR, Amounts, UsageKey

log = logging.getLogger(__name__)

WRITE_SECONDS = 2.0  # and so what a crash can lose
_TIDY_SECONDS = 300.0
_CLOSING_SECONDS = 10.0

# Failures that are not the caller's mistake. Two have a 4xx status: weights that overflow, and a changed base.
_FAULTS = (errors.Unavailable, errors.DeadlineExceeded, errors.InvalidAdapter, errors.BaseChanged)
_FAULT_CODES = frozenset(kind.code for kind in (errors.LoramuxError, *_FAULTS))


class Meter:
    def __init__(self, gateway_id: str, cache: CatalogCache) -> None:
        self._gateway_id = gateway_id
        self._cache = cache
        self._counts = Counts()
        # A batch that may or may not have been written is sent again as it is, under the same number.
        self._unconfirmed, self._number = Counts(), 0
        self._writing = asyncio.Lock()

    def count_key(self, key_id: str) -> None:
        self._counts.keys_used[key_id] = time.time()

    def count_request(self, sample: Sample, guard: Guard | None) -> None:
        """`guard` is the one that the request's name had when its version was drawn."""
        tenant, version, status = sample.tenant, sample.version, sample.status
        if tenant is None:
            return
        used = self._used(tenant.id, sample.base, version, sample.task)
        used.requests += 1
        used.errors += status != "ok"
        if version is None:
            return
        # With no replica, the request never reached the version.
        fault = status in _FAULT_CODES and (sample.admitted or status != errors.Unavailable.code)
        tally = self.tally(tenant.id, version)
        tally.requests += 1
        tally.errors += fault
        if status == "ok":
            tally.observe(sample.seconds)
        if guard and (fault or status == "ok"):
            trial = self._counts.trials.get((tenant.id, version.name))
            if trial is None or trial.guard_id != guard.id:
                trial = self._counts.trials[tenant.id, version.name] = Trial(guard.id)
            side = trial.canary if version.version == guard.version else trial.live
            side.requests += 1
            side.errors += fault
            if (
                sample.done and not sample.done.cold
            ):  # A new version must be loaded once, which says nothing of it.
                side.observe(sample.seconds)

    def account(
        self, tenant_id: str, base: str, version: Version | None, task: str, tokens: bool
    ) -> Callable[[Done | Failed], None]:
        """Takes what a job used. An engine may report that after the caller has left."""

        def charge(ending: Done | Failed) -> None:
            used = self._used(tenant_id, base, version, task)
            used.compute_seconds += ending.step_seconds
            if tokens:
                used.prompt_tokens += ending.prompt_tokens
                used.generated_tokens += ending.generated_tokens

        return charge

    def tally(self, tenant_id: str, version: Version) -> Tally:
        """To add to at once: it is replaced at the next write."""
        return self._counts.tallies[tenant_id, version.name, version.version]

    async def run(self) -> None:
        next_tidy = 0.0
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            with contextlib.suppress(errors.Unavailable):  # The counts wait in memory.
                await self.write()
                if time.monotonic() >= next_tidy:
                    next_tidy = time.monotonic() + _TIDY_SECONDS
                    await self._cache.read(lambda catalog: counts.tidy(catalog.database, time.time()))

    async def write(self) -> None:
        """On return, the catalog has all that this gateway had counted."""
        async with self._writing:
            await self._send()
            self._unconfirmed, self._counts, self._number = self._counts, Counts(), self._number + 1
            await self._send()

    async def close(self) -> None:
        try:
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self.write()
        except (errors.Unavailable, TimeoutError):
            unwritten = [*self._unconfirmed.used.values(), *self._counts.used.values()]
            log.error("usage_lost", extra={"requests": sum(used.requests for used in unwritten)})

    def _used(self, tenant_id: str, base: str, version: Version | None, task: str) -> Amounts:
        name, number = (version.name, version.version) if version else ("", 0)
        return self._counts.used[
            UsageKey(tenant_id, int(time.time()) // HOUR * HOUR, base, name, number, task)
        ]

    async def _send(self) -> None:
        batch, number = self._unconfirmed, self._number
        if not batch:
            return
        trials = await self._cache.read(
            lambda catalog: counts.add(catalog.database, self._gateway_id, number, batch)
        )
        self._unconfirmed = Counts()
        for adapter_id, trial in trials.items():
            await self._judge(adapter_id, trial)

    async def _judge(self, adapter_id: AdapterId, trial: Trial) -> None:
        adapter = self._cache.adapter(*adapter_id)
        if adapter is None or adapter.guard is None or adapter.guard.id != trial.guard_id:
            return
        breach = guards.judge(adapter.guard, trial, has_live=len(adapter.traffic) > 1)
        if breach is None:
            return
        editor = functools.partial(AdapterEditor, tenant_id=adapter_id[0], name=adapter.name)
        with contextlib.suppress(errors.NotFound):  # The tenant has just been deleted.
            if await self._cache.write(
                "server", lambda edit: editor(edit).trip_guard(trial.guard_id, *breach)
            ):
                log.warning("canary_rolled_back", extra={"tenant_id": adapter_id[0], "adapter": adapter.name})

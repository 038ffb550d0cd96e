"""Takes up the versions that wait to be scored. Every gateway does, and the catalog gives each version to one."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from loramux.errors import NotFound, Unavailable
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.pool import EnginePool
from loramux.gateway.scoring import Scoring
from loramux.gateway.shadows import RunInBackground
from loramux.gateway.types import ANSWERING
from loramux.store.gates import GateEditor, read_gate
from loramux.store.records import Version

log = logging.getLogger(__name__)

T = TypeVar("T")

LOOK_SECONDS = 0.2
REPORT_SECONDS = 1.0


class Gatekeeper:
    def __init__(self, cache: CatalogCache, pools: Mapping[str, EnginePool], run: RunInBackground) -> None:
        self._cache, self._pools, self._run = cache, pools, run
        self._busy: set[str] = set()  # tenant ids: a gateway scores one version of each at a time

    async def run(self) -> None:
        waiting: list[tuple[str, Version]] = []
        revision = None
        async with asyncio.TaskGroup() as scorings:
            while True:
                await asyncio.sleep(LOOK_SECONDS)
                if revision != self._cache.revision:
                    revision, waiting = self._cache.revision, self._waiting()
                for tenant_id, version in waiting:
                    if tenant_id not in self._busy and self._can_take(version):
                        self._busy.add(tenant_id)
                        scorings.create_task(self._attempt(tenant_id, version))

    def _waiting(self) -> list[tuple[str, Version]]:
        return [
            (tenant_id, version)
            for tenant_id, adapters in self._cache.adapters.items()
            for adapter in adapters.values()
            if adapter.gate and (version := adapter.next_to_score())
        ]

    def _can_take(self, version: Version) -> bool:
        """However long a base takes to load, its versions wait for it."""
        assert version.evaluation is not None
        pool = self._pools.get(version.base)
        return version.evaluation.held_until < time.time() and (pool is None or pool.state in ANSWERING)

    async def _attempt(self, tenant_id: str, version: Version) -> None:
        """Whatever goes wrong, the hold runs out and the version is taken up again."""
        try:
            with contextlib.suppress(NotFound, Unavailable):
                await self._score(tenant_id, version)
        except Exception:
            log.exception("scoring_failed", extra={"tenant_id": tenant_id, "adapter": version.name})
        finally:
            self._busy.remove(tenant_id)

    async def _score(self, tenant_id: str, version: Version) -> None:
        name, number, scorer = version.name, version.version, secrets.token_hex(8)

        async def edit(change: Callable[[GateEditor], T]) -> T:
            return await self._cache.write("server", lambda each: change(GateEditor(each, tenant_id, name)))

        if not await edit(lambda editor: editor.take(number, scorer)):
            return
        gate = await self._cache.read(lambda catalog: read_gate(catalog.database, tenant_id, name))
        if (adapter := self._cache.adapter(tenant_id, name)) is None:
            return
        scoring = Scoring(
            self._run, self._cache.tenants[tenant_id], gate, version, adapter.live_beside(number)
        )
        verdict = asyncio.create_task(scoring.verdict())
        try:
            while (await asyncio.wait([verdict], timeout=REPORT_SECONDS))[1]:
                if not await edit(lambda editor: editor.report(number, scorer, scoring.scored)):
                    return
            await edit(lambda editor: editor.conclude(number, scorer, verdict.result()))
        finally:
            verdict.cancel()

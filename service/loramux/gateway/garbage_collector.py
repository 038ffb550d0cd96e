"""Erases what was deleted, from engines and from the blob store, once no admitted request can need it."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Mapping

from loramux.errors import Unavailable
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.inference import Inference
from loramux.gateway.pool import EnginePool
from loramux.store import blob_lifecycle
from loramux.store.adapter_store import AdapterStore
from loramux.store.records import Tenant, Version

log = logging.getLogger(__name__)

SWEEP_SECONDS = 1.0


class GarbageCollector:
    def __init__(
        self,
        gateway_id: str,
        cache: CatalogCache,
        adapter_store: AdapterStore,
        pools: Mapping[str, EnginePool],
        inference: Inference,
    ) -> None:
        self._gateway_id = gateway_id
        self._cache = cache
        self._adapter_store = adapter_store
        self._pools = pools
        self._inference = inference
        self._removed: deque[tuple[int, str, str | None]] = deque()  # revision, tenant id, digest or all
        self._leased = (-1, 0.0)  # the revision in the lease, and when to renew it
        self._work_waiting = True
        cache.removal_listeners.append(self._note)

    def nudge(self) -> None:
        """Look for garbage at the next sweep, even if the catalog's revision has not changed."""
        self._work_waiting = True

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            with contextlib.suppress(Unavailable):  # It stays on record for a later sweep.
                await self.sweep()

    async def renew_lease(self) -> bool:
        """Record the oldest revision that this gateway's requests need. False if no renewal was due."""
        oldest, (promised, due) = self._inference.oldest_revision, self._leased
        if oldest == promised and time.monotonic() < due:
            return False
        await self._cache.read(
            lambda catalog: blob_lifecycle.renew_lease(
                catalog.database, self._gateway_id, oldest, time.time()
            )
        )
        self._leased = (oldest, time.monotonic() + blob_lifecycle.LEASE_SECONDS / 3)
        return True

    async def sweep(self) -> None:
        self._clear_engines()
        if self._cache.state != "ok":
            return
        self._work_waiting |= await self.renew_lease()
        if not self._work_waiting:
            return
        self._work_waiting = False
        try:
            garbage, more = await self._cache.read(
                lambda catalog: blob_lifecycle.find_garbage(catalog.database, time.time())
            )
            self._work_waiting |= more
            if garbage:
                await asyncio.to_thread(self._erase, garbage)
                await self._cache.read(lambda catalog: blob_lifecycle.forget(catalog.database, garbage))
                log.info("blobs_erased", extra={"count": len(garbage)})
        except Unavailable:
            self._work_waiting = True
            raise

    async def close(self) -> None:
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(2):
                await self._cache.read(
                    lambda catalog: blob_lifecycle.release_lease(catalog.database, self._gateway_id)
                )

    def _erase(self, garbage: list[blob_lifecycle.Garbage]) -> None:
        for blob in garbage:
            self._adapter_store.erase(blob)

    def _note(self, tenant: Tenant, version: Version | None) -> None:
        self._removed.append((self._cache.revision, tenant.id, version.digest if version else None))

    def _clear_engines(self) -> None:
        # Another gateway's request may load a version again. That gateway then clears it in its turn.
        oldest = self._inference.oldest_revision
        named: dict[str, set[str]] = {}  # by tenant, the digests that other versions still have
        while self._removed and self._removed[0][0] <= oldest:
            _, tenant_id, digest = self._removed.popleft()
            if tenant_id not in named:
                adapters = self._cache.adapters.get(tenant_id, {}).values()
                named[tenant_id] = {each.digest for adapter in adapters for each in adapter.versions.values()}
            if digest not in named[tenant_id]:
                for pool in self._pools.values():
                    pool.forget(tenant_id, digest)

"""Which versions the catalog names and the blob store lacks, as after a restore of one without the other."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterable

from loramux.errors import Unavailable
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.types import ModelDescription
from loramux.store.adapter_store import AdapterStore
from loramux.store.records import Adapter, Version

log = logging.getLogger(__name__)

COUNT_SECONDS = 300.0
_WAIT_SECONDS = 5.0  # for a blob store that hangs, by a start or a listing
_LOGGED_NAMES = 20


class Inventory:
    """Used for listings only. An engine that has a missing version in its cache still serves it."""

    def __init__(self, cache: CatalogCache, adapter_store: AdapterStore) -> None:
        self._cache = cache
        self._adapter_store = adapter_store
        self._missing: dict[str, set[str]] = {}  # digests by tenant id
        self._recounting: set[str] = set()  # tenant ids, so that a flood of listings takes one thread

    async def run(self) -> None:
        while True:
            await asyncio.sleep(COUNT_SECONDS)
            with contextlib.suppress(Unavailable):
                await self._count(None)

    async def count(self, tenant_id: str | None = None) -> None:
        """Look now, at one tenant's or at all. What was known stands if the blob store does not answer."""
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                await self._count(tenant_id)

    async def recount(self, tenant_id: str) -> None:
        """Before a listing, since another gateway or the operator may have mended what was missing."""
        if self._missing.get(tenant_id) and tenant_id not in self._recounting:
            self._recounting.add(tenant_id)
            try:
                await self.count(tenant_id)
            finally:
                self._recounting.remove(tenant_id)

    def missing(self, tenant_id: str) -> frozenset[str]:
        return frozenset(self._missing.get(tenant_id, ()))

    def found(self, tenant_id: str, digest: str) -> None:
        self._missing.get(tenant_id, set()).discard(digest)

    def with_states(self, tenant_id: str, adapter: Adapter) -> Adapter:
        missing = self._missing.get(tenant_id, ())
        marked = {
            number: dataclasses.replace(version, state="missing")
            for number, version in adapter.versions.items()
            if version.digest in missing
        }
        return dataclasses.replace(adapter, versions=adapter.versions | marked) if marked else adapter

    def with_state(self, tenant_id: str, model: ModelDescription) -> ModelDescription:
        """A model is missing if any version that may answer for it is."""
        name, _, pinned = model.id.partition("@")
        adapter, missing = self._cache.adapter(tenant_id, name), self._missing.get(tenant_id)
        if not (adapter and missing):
            return model
        numbers: Iterable[int] = [int(pinned)] if pinned else adapter.traffic or [max(adapter.versions)]
        lost = any(adapter.versions[number].digest in missing for number in numbers)
        return dataclasses.replace(model, state="missing") if lost else model

    async def _count(self, tenant_id: str | None) -> None:
        expected = self._versions(tenant_id)
        stored = await asyncio.to_thread(self._adapter_store.list_versions, tenant_id)
        lost = [
            (owner, version)
            for owner, version in expected
            if (owner, version.digest) not in stored and not self._deleted(owner, version)
        ]
        if any(version.digest not in self._missing.get(owner, ()) for owner, version in lost):
            tenants = self._cache.tenants
            names = [
                f"{tenants[owner].name}/{each.name}@{each.version}" for owner, each in lost[:_LOGGED_NAMES]
            ]
            log.error("versions_missing", extra={"count": len(lost), "versions": names})
        self._missing = {owner: own for owner, own in self._missing.items() if tenant_id not in (None, owner)}
        for owner, version in lost:
            self._missing.setdefault(owner, set()).add(version.digest)

    def _deleted(self, tenant_id: str, version: Version) -> bool:
        adapter = self._cache.adapter(tenant_id, version.name)
        return adapter is None or version.version not in adapter.versions

    def _versions(self, tenant_id: str | None) -> list[tuple[str, Version]]:
        return [
            (owner, version)
            for owner, adapters in self._cache.adapters.items()
            if tenant_id in (None, owner)
            for adapter in adapters.values()
            for version in adapter.versions.values()
        ]

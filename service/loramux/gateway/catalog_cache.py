"""A gateway's copy of the catalog, so that no request waits for the database."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from loramux.errors import Unavailable
from loramux.store.catalog import Catalog, CatalogUpdate
from loramux.store.records import Adapter, Key, Tenant, Version
from loramux.store.transaction import Transaction

log = logging.getLogger(__name__)

T = TypeVar("T")
# Called with a tenant and one of its versions that is gone, or with None when the tenant itself is.
RemovalListener = Callable[[Tenant, Version | None], None]

REFRESH_SECONDS = 0.5
QUERY_SECONDS = 10.0


class CatalogCache:
    def __init__(self, catalog: Catalog, max_stale_seconds: float) -> None:
        self.revision = 0
        self.tenants: dict[str, Tenant] = {}  # by id
        self.tenants_by_name: dict[str, Tenant] = {}
        self.keys: dict[str, Key] = {}  # by hash
        self.adapters: dict[str, dict[str, Adapter]] = {}  # by tenant id, then name
        self.removal_listeners: list[RemovalListener] = []
        self._catalog = catalog
        self._max_stale_seconds = max_stale_seconds
        self._trusted_until = 0.0
        self._reachable = True
        # Its own threads, so that a database that hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(8, "catalog")

    @property
    def state(self) -> Literal["ok", "stale", "unavailable"]:
        if time.monotonic() > self._trusted_until:
            return "unavailable"
        return "ok" if self._reachable else "stale"

    def check_fresh(self) -> None:
        """Past the limit a revoked key or a withdrawn version might still be served, so nothing is."""
        if time.monotonic() > self._trusted_until:
            raise Unavailable(
                f"The catalog's database has been out of reach for more than {self._max_stale_seconds:g} "
                "seconds, so keys and adapters can no longer be trusted. Try again later."
            )

    def adapter(self, tenant_id: str, name: str) -> Adapter | None:
        own = self.adapters.get(tenant_id)
        return own.get(name) if own else None

    async def read(self, query: Callable[[Catalog], T]) -> T:
        try:
            async with asyncio.timeout(QUERY_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(self._threads, query, self._catalog)
        except TimeoutError:
            raise Unavailable("The catalog's database is not answering. Try again shortly.") from None

    async def write(self, actor: str, change: Callable[[Transaction], T]) -> T:
        """Change the catalog. On return the change holds on this gateway."""
        since = self.revision
        result, update = await self.read(lambda catalog: catalog.edit(actor, change, since))
        self._apply(update)
        return result

    async def refresh(self) -> None:
        since, asked_at = self.revision, time.monotonic()
        try:
            self._apply(await self.read(lambda catalog: catalog.update_since(since)))
        except Unavailable:
            if self._reachable:
                log.error("catalog_lost", extra={"serving_for_seconds": self._max_stale_seconds})
            self._reachable = False
            raise
        if not self._reachable:
            log.warning("catalog_regained")
        self._reachable = True
        self._trusted_until = max(self._trusted_until, asked_at + self._max_stale_seconds)

    async def catch_up(self) -> None:
        """See other gateways' changes now if the database allows, and otherwise go on with what is known."""
        if self._reachable:
            with contextlib.suppress(Unavailable):
                await self.refresh()
        self.check_fresh()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            with contextlib.suppress(Unavailable):
                await self.refresh()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _apply(self, update: CatalogUpdate) -> None:
        if update.revision <= self.revision and not update.rewound:
            return  # A later read has overtaken this one.
        self.revision = update.revision
        tenants, adapters = update.tenants, update.adapters
        if update.rewound:
            log.warning("catalog_rewound", extra={"revision": update.revision})
            tenants = dict.fromkeys(self.tenants) | tenants
            known = ((tenant_id, name) for tenant_id, own in self.adapters.items() for name in own)
            adapters = dict.fromkeys(known) | adapters
        if tenants:
            self.keys = {digest: key for digest, key in self.keys.items() if key.tenant_id not in tenants}
            self.keys.update((key.hash, key) for key in update.keys)
            self._apply_tenants(tenants.items())
        for (tenant_id, name), adapter in adapters.items():
            if tenant_id in self.tenants:
                self._apply_adapter(self.tenants[tenant_id], name, adapter)

    def _apply_tenants(self, changed: Iterable[tuple[str, Tenant | None]]) -> None:
        for tenant_id, tenant in changed:
            if tenant is not None:
                self.tenants[tenant_id] = tenant
                self.adapters.setdefault(tenant_id, {})
            elif (gone := self.tenants.pop(tenant_id, None)) is not None:
                del self.adapters[tenant_id]
                self._announce(gone, None)
        self.tenants_by_name = {tenant.name: tenant for tenant in self.tenants.values()}

    def _apply_adapter(self, tenant: Tenant, name: str, adapter: Adapter | None) -> None:
        before = self.adapters[tenant.id].pop(name, None)
        if adapter is not None:
            self.adapters[tenant.id][name] = adapter
        for number, version in before.versions.items() if before else ():
            if adapter is None or number not in adapter.versions:
                self._announce(tenant, version)

    def _announce(self, tenant: Tenant, version: Version | None) -> None:
        for listener in self.removal_listeners:
            listener(tenant, version)

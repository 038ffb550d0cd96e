"""A tenant's adapters and their releases. Every method needs the `manage` scope."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import BinaryIO, TypeVar

from loramux.errors import AlreadyExists, InvalidInput, NotFound, Unavailable
from loramux.gateway import blending
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.inventory import Inventory
from loramux.gateway.names import check_name, is_name, quoted
from loramux.gateway.paging import page_by_name, page_history
from loramux.gateway.pool import EnginePool
from loramux.gateway.types import Caller, Page, Uploaded
from loramux.gateway.uploading import Upload, Uploader
from loramux.store.adapter_store import AdapterStore
from loramux.store.records import Adapter, Change, Version
from loramux.store.releases import AdapterEditor

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20


class Adapters:
    """`if_match`, wherever it appears, is the `Adapter.revision` that the caller last saw."""

    def __init__(
        self,
        cache: CatalogCache,
        adapter_store: AdapterStore,
        pools: Mapping[str, EnginePool],
        uploader: Uploader,
        inventory: Inventory,
        max_adapter_bytes: int,
    ) -> None:
        self._cache = cache
        self._adapter_store = adapter_store
        self._pools = pools
        self._uploader = uploader
        self._inventory = inventory
        self._max_adapter_bytes = max_adapter_bytes

    @contextlib.asynccontextmanager
    async def upload(
        self,
        caller: Caller,
        name: str,
        base: str,
        activate: bool | None = None,
        allow_other_base: bool = False,
    ) -> AsyncIterator[Upload]:
        """Begin an upload. Entering refuses a bad name, base or scope before any byte is read."""
        tenant = caller.tenant_for("manage")
        check_name("An adapter's name", name)
        if base not in self._pools:
            raise NotFound(f"There is no base {quoted(base)}. The bases are {', '.join(self._pools)}.")
        if name in self._pools and self._cache.adapter(tenant.id, name) is None:
            raise AlreadyExists(f"`{name}` is the name of a base. Give the adapter another.")
        if self._cache.state != "ok":
            await self._cache.refresh()
        self._pools[base].check(None)
        with self._uploader.workspace(tenant.id) as work:
            (work / "sent").mkdir()
            yield Upload(
                work / "sent",
                self._uploader,
                caller.actor,
                tenant.id,
                name,
                self._pools[base],
                activate,
                allow_other_base,
            )

    async def blend(
        self, caller: Caller, name: str, weights: Mapping[str, float], activate: bool | None = None
    ) -> Uploaded:
        """Add a version that is a weighted sum of others. `weights` are by names such as `tone@2` or `legal`."""
        tenant = caller.tenant_for("manage")
        await self._cache.catch_up()
        own = self._cache.adapters.get(tenant.id, {})
        sources = blending.resolve_sources(weights, own, self._pools, self._max_adapter_bytes)
        async with self.upload(caller, name, sources[0].version.base, activate) as upload:
            try:
                return await upload.blend(sources)
            except Unavailable:
                for source in sources:  # One that was deleted meanwhile is not found: trying again is no use.
                    blending.find_version(source.name, self._cache.adapters.get(tenant.id, {}))
                raise

    async def list(
        self, caller: Caller, page_size: int | None = None, page_token: str | None = None
    ) -> Page[Adapter]:
        tenant = caller.tenant_for("manage")
        await self._cache.catch_up()
        await self._inventory.recount(tenant.id)
        own = self._cache.adapters.get(tenant.id, {})
        page = page_by_name(own.values(), lambda adapter: adapter.name, page_size, page_token)
        return Page(
            [self._inventory.with_states(tenant.id, each) for each in page.items], page.next_page_token
        )

    async def get(self, caller: Caller, name: str) -> Adapter:
        tenant = caller.tenant_for("manage")
        await self._cache.catch_up()
        await self._inventory.recount(tenant.id)
        adapter = self._cache.adapter(tenant.id, name)
        if adapter is None:
            raise _no_adapter(name)
        return self._inventory.with_states(tenant.id, adapter)

    @contextlib.asynccontextmanager
    async def archive(
        self, caller: Caller, name: str, version: int
    ) -> AsyncIterator[tuple[Version, AsyncIterator[bytes]]]:
        """The version, and its zip (`size_bytes` long) in chunks. Entering checks the digest."""
        tenant = caller.tenant_for("manage")
        found = (await self.get(caller, name)).versions.get(version)
        if found is None:
            raise NotFound(f"`{name}` has no version {version}.")
        with self._uploader.workspace(tenant.id) as work:
            await asyncio.to_thread(self._adapter_store.download, tenant.id, found.digest, work / "archive")
            with (work / "archive").open("rb") as file:
                yield found, _chunks(file)

    async def set_traffic(
        self, caller: Caller, name: str, weights: dict[int, int], if_match: int | None = None
    ) -> Adapter:
        """`weights` are whole percentages by version."""
        tenant = caller.tenant_for("manage")
        if any(weight != int(weight) or weight < 0 for weight in weights.values()):
            raise InvalidInput("Traffic weights must be whole percentages, from 0 to 100.")
        if sum(weights.values()) != 100:
            raise InvalidInput(f"Traffic weights must sum to 100, and these sum to {sum(weights.values())}.")
        adapter = await self._change(caller, name, if_match, lambda release: release.set_traffic(weights))
        return self._inventory.with_states(tenant.id, adapter)

    async def rollback(self, caller: Caller, name: str, if_match: int | None = None) -> Adapter:
        """Restore the traffic rule before the current one. Each further call goes one rule further back."""
        adapter = await self._change(caller, name, if_match, AdapterEditor.rollback)
        return self._inventory.with_states(caller.tenant_for("manage").id, adapter)

    async def delete(self, caller: Caller, name: str, if_match: int | None = None) -> None:
        await self._change(caller, name, if_match, AdapterEditor.delete)

    async def delete_version(
        self, caller: Caller, name: str, version: int, if_match: int | None = None
    ) -> None:
        await self._change(caller, name, if_match, lambda release: release.delete_version(version))

    async def history(
        self, caller: Caller, name: str, page_size: int | None = None, page_token: str | None = None
    ) -> Page[Change]:
        """Who changed this adapter, newest first. It outlives the adapter."""
        tenant = caller.tenant_for("manage")
        if not is_name(name):
            raise _no_adapter(name)
        page = await page_history(self._cache, tenant.id, name, page_size, page_token)
        if not page.items and not page_token:
            raise _no_adapter(name)
        return page

    async def _change(
        self, caller: Caller, name: str, if_match: int | None, change: Callable[[AdapterEditor], T]
    ) -> T:
        tenant = caller.tenant_for("manage")
        if not is_name(name):
            raise _no_adapter(name)
        return await self._cache.write(
            caller.actor, lambda edit: change(AdapterEditor(edit, tenant.id, name, if_match))
        )


def _no_adapter(name: str) -> NotFound:
    return NotFound(f"There is no adapter {quoted(name)}.")


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield chunk

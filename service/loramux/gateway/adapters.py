"""A tenant's adapters and their releases. Every method needs the `manage` scope."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import BinaryIO, TypeVar

from loramux.errors import AlreadyExists, InvalidInput, NotFound, Unavailable
from loramux.gateway import blending, gate_examples
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.inventory import Inventory
from loramux.gateway.meter import Meter
from loramux.gateway.names import check_name, is_name, quoted
from loramux.gateway.paging import page_by_name, page_history
from loramux.gateway.pool import EnginePool
from loramux.gateway.types import Caller, Page
from loramux.gateway.uploading import Upload, Uploader
from loramux.parameters import check_range
from loramux.store import counts
from loramux.store.adapter_store import AdapterStore
from loramux.store.gates import GateContent, GateEditor, read_gate
from loramux.store.records import Adapter, Change, Guard, Shadow, Version
from loramux.store.releases import Uploaded, check_revision
from loramux.store.tallies import Tally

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
        meter: Meter,
        max_adapter_bytes: int,
    ) -> None:
        self._cache = cache
        self._adapter_store = adapter_store
        self._pools = pools
        self._uploader = uploader
        self._inventory = inventory
        self._meter = meter
        self._max_adapter_bytes = max_adapter_bytes

    @contextlib.asynccontextmanager
    async def upload(
        self,
        caller: Caller,
        name: str,
        base: str,
        activate: bool | None = None,
        allow_other_base: bool = False,
        if_match: int | None = None,
    ) -> AsyncIterator[Upload]:
        """Begin an upload. Entering refuses a bad name, base or scope before any byte is read."""
        tenant = caller.tenant_for("manage")
        check_name("An adapter's name", name)
        if (pool := self._pools.get(base)) is None:
            raise NotFound(f"There is no base {quoted(base)}. The bases are {', '.join(self._pools)}.")
        if name in self._pools and self._cache.adapter(tenant.id, name) is None:
            raise AlreadyExists(f"`{name}` is the name of a base. Give the adapter another.")
        if self._cache.state != "ok" or if_match is not None:
            await self._cache.refresh()
        check_revision(name, self._cache.adapter(tenant.id, name), if_match)
        pool.check(None)
        with self._uploader.workspace(tenant.id) as work:
            (work / "sent").mkdir()
            yield Upload(
                work / "sent",
                self._uploader,
                caller.actor,
                tenant.id,
                name,
                pool,
                activate,
                allow_other_base,
                if_match,
            )

    async def blend(
        self,
        caller: Caller,
        name: str,
        weights: Mapping[str, float],
        activate: bool | None = None,
        if_match: int | None = None,
    ) -> Uploaded:
        """Add a version that is a weighted sum of others. `weights` are by names such as `tone@2` or `legal`."""
        tenant = caller.tenant_for("manage")
        await self._cache.catch_up()
        own = self._cache.adapters.get(tenant.id, {})
        sources = blending.resolve_sources(weights, own, self._pools, self._max_adapter_bytes)
        async with self.upload(caller, name, sources[0].version.base, activate, if_match=if_match) as upload:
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
        found = await self._version(caller, name, version)
        with self._uploader.workspace(tenant.id) as work:
            await asyncio.to_thread(self._adapter_store.download, tenant.id, found.digest, work / "archive")
            with (work / "archive").open("rb") as file:
                yield found, _chunks(file)

    async def set_traffic(
        self,
        caller: Caller,
        name: str,
        weights: dict[int, int] | None,
        if_match: int | None = None,
        shadow: Shadow | None = None,
        guard: Guard | None = None,
        force: bool = False,
    ) -> Adapter:
        """`weights` are whole percentages by version; None keeps them. A shadow or guard that is not given ends."""
        tenant = caller.tenant_for("manage")
        _check_rule(weights, shadow, guard)
        adapter = await self._change(
            caller, name, if_match, lambda editor: editor.set_traffic(weights, shadow, guard, force)
        )
        return self._inventory.with_states(tenant.id, adapter)

    async def rollback(self, caller: Caller, name: str, if_match: int | None = None) -> Adapter:
        """Restore the traffic rule before the current one. Each further call goes one rule further back."""
        adapter = await self._change(caller, name, if_match, GateEditor.rollback)
        return self._inventory.with_states(caller.tenant_for("manage").id, adapter)

    async def delete(self, caller: Caller, name: str, if_match: int | None = None) -> None:
        await self._change(caller, name, if_match, GateEditor.delete)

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

    async def stats(self, caller: Caller, name: str, version: int) -> Tally:
        """Since it was uploaded. Other gateways' counts may be a few seconds behind."""
        tenant = caller.tenant_for("manage")
        await self._version(caller, name, version)
        await self._meter.write()
        return await self._cache.read(
            lambda catalog: counts.read_tally(catalog.database, tenant.id, name, version)
        )

    async def set_gate(
        self, caller: Caller, name: str, content: GateContent, if_match: int | None = None
    ) -> GateContent:
        """Versions that are uploaded from now on are scored before they get traffic."""
        content = await asyncio.to_thread(gate_examples.checked, content, await self.get(caller, name))
        metric = gate_examples.metric_of(content.task)
        await self._change(caller, name, if_match, lambda editor: editor.set_gate(content, metric))
        return content

    async def get_gate(self, caller: Caller, name: str) -> GateContent:
        tenant = caller.tenant_for("manage")
        await self.get(caller, name)
        return await self._cache.read(lambda catalog: read_gate(catalog.database, tenant.id, name))

    async def delete_gate(self, caller: Caller, name: str, if_match: int | None = None) -> None:
        await self._change(caller, name, if_match, GateEditor.delete_gate)

    async def _version(self, caller: Caller, name: str, number: int) -> Version:
        found = (await self.get(caller, name)).versions.get(number)
        if found is None:
            raise NotFound(f"`{name}` has no version {number}.")
        return found

    async def _change(
        self, caller: Caller, name: str, if_match: int | None, change: Callable[[GateEditor], T]
    ) -> T:
        tenant = caller.tenant_for("manage")
        if not is_name(name):
            raise _no_adapter(name)
        return await self._cache.write(
            caller.actor, lambda edit: change(GateEditor(edit, tenant.id, name, if_match))
        )


def _check_rule(weights: dict[int, int] | None, shadow: Shadow | None, guard: Guard | None) -> None:
    if weights is None and not (shadow or guard):
        raise InvalidInput("`weights` is required, unless there is a `shadow` or a `guard`.")
    if weights is not None:
        if any(weight != int(weight) or weight < 0 for weight in weights.values()):
            raise InvalidInput("Traffic weights must be whole percentages, from 0 to 100.")
        if sum(weights.values()) != 100:
            raise InvalidInput(f"Traffic weights must sum to 100, and these sum to {sum(weights.values())}.")
    if shadow:
        check_range("shadow.percent", shadow.percent, 0, 100)
    if guard:
        check_range("guard.max_error_rate", guard.max_error_rate, 0, 1)
        check_range("guard.max_latency_ratio", guard.max_latency_ratio, 1)
        if guard.max_error_rate is None and guard.max_latency_ratio is None:
            raise InvalidInput("A `guard` needs `max_error_rate`, `max_latency_ratio` or both.")


def _no_adapter(name: str) -> NotFound:
    return NotFound(f"There is no adapter {quoted(name)}.")


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
        yield chunk

"""Tenants and their keys. Every method needs the admin key."""

import dataclasses
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from loramux.errors import InvalidInput, NotFound, Unavailable
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.keys import issue_key
from loramux.gateway.meter import Meter
from loramux.gateway.names import check_name, quoted
from loramux.gateway.paging import page_by_name, page_history
from loramux.gateway.types import TENANT_SCOPES, Caller, Holdings, IssuedKey, Page, in_utc
from loramux.parameters import check_range
from loramux.store import tenants
from loramux.store.records import Change, Key, Limits, Tenant

MAX_KEY_NAME = 100

# For each limit: its least and greatest value, and whether it is whole.
_RANGES = {
    "weight": (0.001, 1000, False),
    "requests_per_second": (0.001, 10**9, False),
    "tokens_per_minute": (1, 2**53, True),
    "max_concurrent_requests": (1, 10**9, True),
    "max_adapters": (0, 10**9, True),
    "max_storage_bytes": (0, 2**53, True),
}


class Tenants:
    def __init__(self, cache: CatalogCache, meter: Meter) -> None:
        self._cache = cache
        self._meter = meter

    async def create(
        self, caller: Caller, name: str, limits: Limits | None = None
    ) -> tuple[Tenant, IssuedKey]:
        """Make a tenant, with a first key that has both scopes."""
        caller.require("admin")
        check_name("A tenant's name", name)
        checked = Limits(**_check_limits(dataclasses.asdict(limits or Limits())))
        tenant = tenants.new_tenant(name, checked)
        issued = issue_key(tenant.id, TENANT_SCOPES)
        await self._cache.write(caller.actor, lambda edit: tenants.create(edit, tenant, issued.key))
        return tenant, issued

    async def get(self, caller: Caller, name: str) -> Tenant:
        caller.require("admin")
        await self._cache.catch_up()
        tenant = self._cache.tenants_by_name.get(name)
        if tenant is None:
            raise NotFound(f"There is no tenant {quoted(name)}.")
        return tenant

    async def list(
        self, caller: Caller, page_size: int | None = None, page_token: str | None = None
    ) -> Page[Tenant]:
        caller.require("admin")
        await self._cache.catch_up()
        return page_by_name(self._cache.tenants.values(), lambda tenant: tenant.name, page_size, page_token)

    def holdings(self, tenant: Tenant) -> Holdings:
        adapters = self._cache.adapters.get(tenant.id, {})
        versions = [version for adapter in adapters.values() for version in adapter.versions.values()]
        size = sum(version.size_bytes for version in versions)
        return Holdings(len(adapters), size, sorted({version.base for version in versions}))

    async def update(self, caller: Caller, name: str, limits: Mapping[str, float | None]) -> Tenant:
        """Change only the limits named. None puts one back to the server's default."""
        tenant = await self.get(caller, name)
        changes = _check_limits(limits)
        return await self._cache.write(
            caller.actor, lambda edit: tenants.set_limits(edit, tenant.id, changes)
        )

    async def delete(self, caller: Caller, name: str) -> None:
        """Remove the tenant with its keys, adapters, weights and history."""
        tenant = await self.get(caller, name)
        await self._cache.write(caller.actor, lambda edit: tenants.delete(edit, tenant.id))

    async def create_key(
        self,
        caller: Caller,
        name: str,
        scopes: Sequence[str] | None = None,
        key_name: str | None = None,
        expires_at: datetime | None = None,
    ) -> IssuedKey:
        """`scopes` of None gives both."""
        tenant = await self.get(caller, name)
        wanted = set(TENANT_SCOPES if scopes is None else scopes)
        if not wanted or not wanted <= set(TENANT_SCOPES):
            raise InvalidInput("`scopes` must list `infer`, `manage` or both.")
        if key_name is not None and not (
            0 < len(key_name.strip()) <= MAX_KEY_NAME and key_name.isprintable()
        ):
            raise InvalidInput(f"A key's `name` must be 1 to {MAX_KEY_NAME} printable characters.")
        expires_at = expires_at and in_utc(expires_at)
        if expires_at and not datetime.now(UTC) < expires_at < datetime(9999, 1, 1, tzinfo=UTC):
            raise InvalidInput(
                f"`expires_at` must be in the future and before the year 9999, and is {expires_at.isoformat()}."
            )
        issued = issue_key(tenant.id, tuple(sorted(wanted)), key_name and key_name.strip(), expires_at)
        await self._cache.write(caller.actor, lambda edit: tenants.add_key(edit, issued.key))
        return issued

    async def list_keys(
        self, caller: Caller, name: str, page_size: int | None = None, page_token: str | None = None
    ) -> Page[Key]:
        tenant = await self.get(caller, name)
        try:
            await self._meter.write()
            keys = await self._cache.read(lambda catalog: catalog.keys(tenant.id))
        except Unavailable:  # These have older times of last use.
            keys = [key for key in self._cache.keys.values() if key.tenant_id == tenant.id]
        return page_by_name(keys, lambda key: key.id, page_size, page_token)

    async def delete_key(self, caller: Caller, name: str, key_id: str) -> None:
        tenant = await self.get(caller, name)
        if not any(key.id == key_id and key.tenant_id == tenant.id for key in self._cache.keys.values()):
            raise NotFound(f"Tenant `{name}` has no key {quoted(key_id)}.")
        await self._cache.write(caller.actor, lambda edit: tenants.delete_key(edit, tenant.id, key_id))

    async def history(
        self, caller: Caller, name: str, page_size: int | None = None, page_token: str | None = None
    ) -> Page[Change]:
        """Who changed this tenant's limits, keys and adapters, newest first."""
        tenant = await self.get(caller, name)
        return await page_history(self._cache, tenant.id, None, page_size, page_token)


def _check_limits(limits: Mapping[str, float | None]) -> dict:
    checked: dict[str, float | None] = {}
    for name, value in limits.items():
        if name not in _RANGES:
            raise InvalidInput(f"There is no limit {quoted(name)}. The limits are {', '.join(_RANGES)}.")
        low, high, whole = _RANGES[name]
        check_range(name, value, low, high)
        if whole and value is not None and value != int(value):
            raise InvalidInput(f"`{name}` must be a whole number, not {value}.")
        checked[name] = int(value) if whole and value is not None else value
    return checked

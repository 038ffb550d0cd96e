"""Reports what was used: a tenant's own with the `manage` scope, and every tenant's with the admin key."""

import base64
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, cast, get_args

from loramux.errors import InvalidInput, NotFound
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.meter import Meter
from loramux.gateway.names import check_name, is_name, quoted
from loramux.gateway.paging import WRONG_TOKEN, cut_page, page_size_of
from loramux.gateway.types import Caller, Page, in_utc
from loramux.store import usage
from loramux.store.usage import Group, UsageFilter

_NUMBERS = ("version", "hour", "day")


class Usage:
    def __init__(self, cache: CatalogCache, meter: Meter) -> None:
        self._cache, self._meter = cache, meter

    async def list(
        self,
        caller: Caller,
        group_by: Sequence[str] = (),
        start: datetime | None = None,
        end: datetime | None = None,
        tenant: str | None = None,
        adapter: str | None = None,
        page_size: int | None = None,
        page_token: str | None = None,
    ) -> Page[dict[str, Any]]:
        """Other gateways' counts may be a few seconds behind."""
        tenant_id = await self._whose(caller, tenant)
        groups, size = _groups(group_by), page_size_of(page_size)
        start, end = start and in_utc(start), end and in_utc(end)
        if start and end and start >= end:
            raise InvalidInput("`start` must be before `end`.")
        if adapter is not None:
            check_name("`adapter`", adapter)
        wanted, after = UsageFilter(tenant_id, adapter, start, end), _read_token(page_token, groups)
        await self._meter.write()
        rows = await self._cache.read(
            lambda catalog: usage.report(catalog.database, wanted, groups, after, size + 1)
        )
        page = cut_page(
            rows, lambda row: base64.urlsafe_b64encode(json.dumps(row.key).encode()).decode(), size
        )
        return Page([row.fields for row in page.items], page.next_page_token)

    async def _whose(self, caller: Caller, name: str | None) -> str | None:
        if caller.tenant is not None:
            if name not in (None, caller.tenant_for("manage").name):
                caller.require("admin")
            return caller.tenant.id
        if name is None:
            return None
        await self._cache.catch_up()
        if name not in self._cache.tenants_by_name:
            raise NotFound(f"There is no tenant {quoted(name)}.")
        return self._cache.tenants_by_name[name].id


def _groups(group_by: Sequence[str]) -> list[Group]:
    names = dict.fromkeys(name.strip() for names in group_by for name in names.split(",") if name.strip())
    for name in names:
        if name not in get_args(Group):
            raise InvalidInput(f"`group_by` takes {', '.join(get_args(Group))}, and not {quoted(name)}.")
    return cast(list[Group], list(names) or ["tenant"])


def _read_token(token: str | None, groups: list[Group]) -> list[Any] | None:
    if not token:
        return None
    try:
        key = json.loads(base64.urlsafe_b64decode(token[:2000]))
        if isinstance(key, list) and all(_fits(*pair) for pair in zip(groups, key, strict=True)):
            return key
    except (ValueError, RecursionError):
        pass
    raise InvalidInput(WRONG_TOKEN)


def _fits(group: Group, value: Any) -> bool:
    if group in _NUMBERS:
        return type(value) is int and 0 <= value < 2**53
    return isinstance(value, str) and (not value or is_name(value))

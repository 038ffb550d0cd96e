"""Pages of a listing. A page token is the last item's sort key, so changes between pages skip nothing."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from loramux.errors import InvalidInput
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.types import Page
from loramux.store.records import Change

T = TypeVar("T")

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
WRONG_TOKEN = "`page_token` must be the `next_page_token` of an earlier page."


def page_by_name(
    items: Iterable[T], name: Callable[[T], str], size: int | None, token: str | None
) -> Page[T]:
    later = sorted((item for item in items if name(item) > (token or "")), key=name)
    return cut_page(later, name, page_size_of(size))


async def page_history(
    cache: CatalogCache, tenant_id: str, adapter: str | None, size: int | None, token: str | None
) -> Page[Change]:
    size = page_size_of(size)
    if token and not (token.isascii() and token.isdigit() and len(token) < 18):
        raise InvalidInput(WRONG_TOKEN)
    before = int(token) if token else None
    changes = await cache.read(lambda catalog: catalog.history(tenant_id, adapter, before, size + 1))
    return cut_page(changes, lambda change: str(change.id), size)


def page_size_of(size: int | None) -> int:
    if size is not None and size < 0:
        raise InvalidInput(f"`page_size` must not be negative, and is {size}.")
    return min(size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)


def cut_page(items: list[T], token: Callable[[T], str], size: int) -> Page[T]:
    return Page(items[:size], token(items[size - 1]) if len(items) > size else None)

"""Gives a new store's `default` tenant the adapters that ship with the package."""

import asyncio
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import loramux
from loramux.errors import LoramuxError
from loramux.gateway.adapters import Adapters
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.pool import EnginePool
from loramux.gateway.types import ANSWERING, TENANT_SCOPES, Caller
from loramux.store.catalog import Catalog
from loramux.store.records import DEFAULT_TENANT

log = logging.getLogger(__name__)

_BASE = "bert"
_NAMES = ("banking77", "entities")


async def give_examples(cache: CatalogCache, pools: Mapping[str, EnginePool], adapters: Adapters) -> None:
    """Once only, so that deleted examples stay deleted. After a failure the next start tries again."""
    while not pools or (_BASE in pools and pools[_BASE].state not in ANSWERING):
        await asyncio.sleep(0.1)
    tenant = cache.tenants_by_name[DEFAULT_TENANT]
    try:
        for name in _NAMES:
            if cache.adapter(tenant.id, name) is None:
                async with adapters.upload(Caller(tenant, TENANT_SCOPES, "server"), name, _BASE) as upload:
                    for file in (Path(loramux.__file__).parent / "examples" / name).iterdir():
                        shutil.copyfile(file, upload.folder / file.name)
                    await upload.commit()
        await cache.read(Catalog.mark_examples_given)
    except LoramuxError as error:
        log.error("examples_not_given", extra={"reason": str(error)})

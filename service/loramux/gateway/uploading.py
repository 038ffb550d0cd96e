"""An upload's way from a folder on the gateway to a version in the catalog.

The catalog names a version only after its blob is durable, in one transaction, so a crash at any step leaves
the old state or the whole new one. Whatever else a crash leaves is on record, and is erased later.
"""

import asyncio
import contextlib
import dataclasses
import time
import weakref
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from loramux import uploads
from loramux.config import Config
from loramux.errors import RateLimited, Unavailable
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.garbage_collector import GarbageCollector
from loramux.gateway.inventory import Inventory
from loramux.gateway.messages import BlendCheck, BlendSource, Check, PeerLost, UploadCheck
from loramux.gateway.pool import EnginePool
from loramux.store import blob_lifecycle
from loramux.store.adapter_store import AdapterStore
from loramux.store.releases import AdapterEditor, Candidate, Uploaded

MAX_TRANSFERS = 32  # for each tenant; each may hold `max_adapter_bytes` of disk


@dataclasses.dataclass(frozen=True, slots=True)
class Upload:
    """An upload under way. Write what the caller sends into `folder`, then call `commit` once; or `blend`."""

    folder: Path
    uploader: "Uploader"
    actor: str
    tenant_id: str
    name: str
    pool: EnginePool
    activate: bool | None
    allow_other_base: bool
    if_match: int | None

    async def commit(self, task: str | None = None, labels: list[str] | None = None) -> Uploaded:
        """Check the files in full and store them durably."""
        return await self.uploader.commit(self, task, labels)

    async def blend(self, sources: list[BlendSource]) -> Uploaded:
        """Have an engine make the files, then check and store them in the same way."""
        return await self.uploader.blend(self, sources)


class Uploader:
    def __init__(
        self,
        config: Config,
        cache: CatalogCache,
        adapter_store: AdapterStore,
        collector: GarbageCollector,
        inventory: Inventory,
    ) -> None:
        self._config = config
        self._cache = cache
        self._adapter_store = adapter_store
        self._collector = collector
        self._inventory = inventory
        self._open: Counter[str] = Counter()
        # One of a tenant's uploads is checked at a time, so that another tenant's never waits behind many.
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def workspace(self, tenant_id: str) -> Iterator[Path]:
        """A folder for one upload or download."""
        if self._open[tenant_id] >= MAX_TRANSFERS:
            raise RateLimited(
                f"The tenant has {MAX_TRANSFERS} uploads and downloads under way. Let one finish."
            )
        self._open[tenant_id] += 1
        try:
            with self._adapter_store.scratch.folder() as work:
                yield work
        finally:
            self._open -= Counter([tenant_id])

    async def commit(self, upload: Upload, task: str | None, labels: list[str] | None) -> Uploaded:
        async with self._turns.setdefault(upload.tenant_id, asyncio.Lock()):
            return await _uninterrupted(self._store_files(upload, task, labels))

    async def blend(self, upload: Upload, sources: list[BlendSource]) -> Uploaded:
        def request(blob_id: str) -> Check:
            return BlendCheck(upload.tenant_id, blob_id, sources, self._config.limits.max_adapter_bytes)

        async with self._turns.setdefault(upload.tenant_id, asyncio.Lock()):
            return await _uninterrupted(self._store(upload, request))

    async def _store_files(self, upload: Upload, task: str | None, labels: list[str] | None) -> Uploaded:
        files = upload.folder.with_name("files")
        files.mkdir()
        await asyncio.to_thread(uploads.gather, upload.folder, files, self._config.limits.max_adapter_bytes)

        def stage(blob_id: str) -> Check:
            digest = self._adapter_store.stage(blob_id, files)
            return UploadCheck(upload.tenant_id, blob_id, digest, task, labels, upload.allow_other_base)

        return await self._store(upload, stage)

    async def _store(self, upload: Upload, prepare: Callable[[str], Check]) -> Uploaded:
        """`prepare` takes the new blob's id, and may block."""
        blob_id = await self._cache.read(
            lambda catalog: blob_lifecycle.reserve(catalog.database, upload.tenant_id, time.time())
        )
        candidate, missing = None, self._inventory.missing(upload.tenant_id)
        try:
            check = await asyncio.to_thread(prepare, blob_id)
            candidate = await upload.pool.admit(check)
            # Before the commit: after it, nothing would remember a staged copy left by a crash.
            await asyncio.to_thread(self._adapter_store.unstage, blob_id)
            return await self._publish(upload, candidate, candidate.digest in missing)
        except PeerLost:
            # The engine may yet write the blob, so it stays pending until it expires.
            raise Unavailable("The engine stopped while it was checking the upload. Send it again.") from None
        except Exception:
            digest = candidate.digest if candidate else None
            with contextlib.suppress(Unavailable):
                await self._cache.read(
                    lambda catalog: blob_lifecycle.abandon(catalog.database, blob_id, digest)
                )
                self._collector.nudge()
            raise

    async def _publish(self, upload: Upload, candidate: Candidate, mends: bool) -> Uploaded:
        defaults = self._config.tenant_defaults
        uploaded = await self._cache.write(
            upload.actor,
            lambda edit: AdapterEditor(edit, upload.tenant_id, upload.name, upload.if_match).add(
                upload.pool.base, candidate, upload.activate, defaults, mends
            ),
        )
        self._inventory.found(upload.tenant_id, candidate.digest)
        return uploaded


async def _uninterrupted(work: Coroutine[Any, Any, Uploaded]) -> Uploaded:
    """If the caller leaves, finish all the same: threads and engines cannot be stopped part-way."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await asyncio.shield(task)
        raise

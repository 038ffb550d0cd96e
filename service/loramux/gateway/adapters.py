"""A tenant's adapters and their releases. Every method needs the `manage` scope, except as it says."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from loramux.gateway.types import Caller, Page, Uploaded
from loramux.store.records import Adapter, Change, Version


class Upload:
    """An upload under way. Write what the caller sends into `folder`, then call `commit` once."""

    folder: Path

    async def commit(self, task: str | None = None, labels: list[str] | None = None) -> Uploaded:
        """Check the files in full and store them durably."""
        raise NotImplementedError


class Adapters:
    @contextlib.asynccontextmanager
    async def upload(
        self, caller: Caller, name: str, base: str, activate: bool | None = None
    ) -> AsyncIterator[Upload]:
        """Begin an upload. Entering refuses a bad name, base or scope before any byte is read."""
        yield Upload()

    async def list(
        self, caller: Caller, page_size: int | None = None, page_token: str | None = None
    ) -> Page[Adapter]:
        raise NotImplementedError

    async def get(self, caller: Caller, name: str) -> Adapter:
        raise NotImplementedError

    @contextlib.asynccontextmanager
    async def archive(
        self, caller: Caller, name: str, version: int
    ) -> AsyncIterator[tuple[Version, AsyncIterator[bytes]]]:
        """The version, and its zip (`size_bytes` long) in chunks. Entering checks the digest."""
        raise NotImplementedError
        yield

    async def set_traffic(
        self, caller: Caller, name: str, weights: dict[int, int], if_match: int | None = None
    ) -> Adapter:
        """`weights` are whole percentages by version; `if_match` is the `Adapter.revision` last seen."""
        raise NotImplementedError

    async def rollback(self, caller: Caller, name: str, if_match: int | None = None) -> Adapter:
        raise NotImplementedError

    async def delete(self, caller: Caller, name: str, if_match: int | None = None) -> None:
        raise NotImplementedError

    async def delete_version(
        self, caller: Caller, name: str, version: int, if_match: int | None = None
    ) -> None:
        raise NotImplementedError

    async def history(
        self, caller: Caller, name: str, page_size: int | None = None, page_token: str | None = None
    ) -> Page[Change]:
        """Who changed this adapter, newest first. It outlives the adapter."""
        raise NotImplementedError

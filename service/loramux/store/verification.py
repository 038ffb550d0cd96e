"""Checks every blob against the catalog. It only reads, so a server may use the store meanwhile."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from loramux.config import Config
from loramux.errors import Unavailable
from loramux.store import schema
from loramux.store.adapter_store import AdapterStore, open_blobs
from loramux.store.catalog import database_url
from loramux.store.database import Database
from loramux.store.scratch import Scratch

_FAULTS = {"missing": "its blob is missing", "damaged": "its blob does not match its digest"}


class StoredVersion(NamedTuple):
    tenant: str
    name: str
    version: int
    tenant_id: str
    digest: str


@dataclass(frozen=True, slots=True)
class Findings:
    versions: int | None  # None if there is no catalog
    problems: list[str]


def verify(
    config: Config, track: Callable[[Sequence[StoredVersion]], Iterable[StoredVersion]] = iter
) -> Findings:
    """`track` may show progress. Raises `StartupError` or `Unavailable` if the catalog cannot be read."""
    versions = _versions(config)
    with tempfile.TemporaryDirectory() as folder:
        blobs = open_blobs(config, create=False)
        with contextlib.closing(AdapterStore(blobs, Scratch(Path(folder)))) as adapter_store:
            # This also shows that the blob store answers when there is no version to read.
            if adapter_store.list_versions(None) and versions is None:
                return Findings(None, ["There is no catalog, though the blob store holds versions."])
            faults = _faults(adapter_store, track(versions or []))
    current = set(_versions(config) or ()) if faults else set()  # What was deleted meanwhile is no fault.
    problems = [
        f"{each.name}@{each.version} of tenant {each.tenant}: {fault}."
        for each, fault in faults.items()
        if each in current
    ]
    return Findings(None if versions is None else len(versions), problems)


def _versions(config: Config) -> list[StoredVersion] | None:
    tenants, versions = schema.tenants.c, schema.versions.c
    query = sa.select(tenants.name, versions.name, versions.version, tenants.id, versions.digest)
    with contextlib.closing(Database(database_url(config), read_only=True)) as database:
        if not database.exists:
            return None
        with database.reading() as connection:
            return sorted(
                StoredVersion(*row)
                for row in connection.execute(query.where(tenants.id == versions.tenant_id))
            )


def _faults(adapter_store: AdapterStore, versions: Iterable[StoredVersion]) -> dict[StoredVersion, str]:
    faults = {}
    for each in versions:
        try:
            state = adapter_store.copy_out(each.tenant_id, each.digest, adapter_store.scratch.path / "blob")
        except Unavailable as error:
            if not isinstance(error.__cause__, OSError):  # The store is out of reach, and not only this file.
                raise
            faults[each] = f"its blob could not be read ({error.__cause__.strerror})"
            continue
        if state != "sound":
            faults[each] = _FAULTS[state]
    return faults

"""Converts SQL rows to the classes of `records.py`."""

from collections.abc import Iterable
from datetime import UTC, datetime

from sqlalchemy import Row

from loramux.store.records import Adapter, Change, Key, Limits, Tenant, Version


def tenant(row: Row) -> Tenant:
    return Tenant(row.id, row.name, Limits(**row.limits), _time(row.created_at))


def key(row: Row) -> Key:
    return Key(row.id, row.tenant_id, tuple(row.scopes), _time(row.created_at), row.hash)


def version(row: Row) -> Version:
    return Version(
        name=row.name,
        version=row.version,
        base=row.base,
        base_model=row.base_model,
        base_fingerprint=row.base_fingerprint,
        digest=row.digest,
        size_bytes=row.size_bytes,
        method=row.method,
        tasks=tuple(row.tasks),
        labels=tuple(row.labels),
        notices=tuple(row.notices),
        created_at=_time(row.created_at),
        max_model_len=row.max_model_len,
        sources=row.sources or {},
    )


def rule(stored: dict[str, int]) -> dict[int, int]:
    return {int(number): weight for number, weight in stored.items()}


def adapter(row: Row, version_rows: Iterable[Row]) -> Adapter:
    versions = {each.version: version(each) for each in sorted(version_rows, key=lambda each: each.version)}
    traffic = rule(row.rules[-1]) if row.rules else {}
    return Adapter(row.name, versions, traffic, row.revision, _time(row.created_at))


def change(row: Row) -> Change:
    return Change(row.id, _time(row.at), row.actor, row.action, row.adapter, row.detail)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

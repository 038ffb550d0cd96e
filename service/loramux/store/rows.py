"""Converts SQL rows to the classes of `records.py`."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Row

from loramux.store.records import (
    Adapter,
    Change,
    Evaluation,
    Gate,
    Guard,
    Key,
    Limits,
    Regression,
    Shadow,
    Tenant,
    Version,
)


def tenant(row: Row) -> Tenant:
    return Tenant(row.id, row.name, Limits(**row.limits), _time(row.created_at))


def key(row: Row) -> Key:
    times = (None if seconds is None else _time(seconds) for seconds in (row.expires_at, row.last_used_at))
    return Key(row.id, row.tenant_id, tuple(row.scopes), _time(row.created_at), row.hash, row.name, *times)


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
        evaluation=row.evaluation and _evaluation(row.evaluation),
    )


def _evaluation(stored: dict[str, Any]) -> Evaluation:
    regressions = tuple(Regression(**each) for each in stored["regressions"])
    return replace(Evaluation(**stored), regressions=regressions)


def rule(stored: dict[str, int]) -> dict[int, int]:
    return {int(number): weight for number, weight in stored.items()}


def adapter(row: Row, version_rows: Iterable[Row]) -> Adapter:
    versions = {each.version: version(each) for each in sorted(version_rows, key=lambda each: each.version)}
    *_, previous, traffic = map(rule, [{}, {}, *row.rules])
    return Adapter(
        name=row.name,
        versions=versions,
        traffic=traffic,
        revision=row.revision,
        created_at=_time(row.created_at),
        previous_traffic=previous,
        shadow=row.shadow and Shadow(**row.shadow),
        guard=row.guard and Guard(**row.guard | {"restores": rule(row.guard["restores"])}),
        gate=row.gate and Gate(**row.gate),
    )


def change(row: Row) -> Change:
    return Change(row.id, _time(row.at), row.actor, row.action, row.adapter, row.detail, row.actor_name)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

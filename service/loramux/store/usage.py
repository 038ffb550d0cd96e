"""What each tenant used, by hour. Old hours fold into days, which stand at midnight UTC."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from loramux.store import schema
from loramux.store.database import Database

HOUR, DAY = 3600, 86400
HOURLY_DAYS = 35  # so that a whole month can still be read by the hour
_FOLDED_AT_ONCE = 20_000  # rows, since folding holds the catalog's lock

Group = Literal["tenant", "base", "adapter", "version", "task", "hour", "day"]

_USAGE = schema.usage.c
_GROUPS: dict[Group, Any] = {
    "tenant": schema.tenants.c.name,
    "base": _USAGE.base,
    "adapter": _USAGE.adapter,
    "version": _USAGE.version,
    "task": _USAGE.task,
    "hour": _USAGE.start,
    "day": _USAGE.start - _USAGE.start % sa.literal_column(str(DAY)),
}


class UsageKey(NamedTuple):
    tenant_id: str
    start: int
    base: str
    adapter: str
    version: int
    task: str


@dataclass(slots=True)
class Amounts:
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    compute_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class UsageFilter:
    tenant_id: str | None = None
    adapter: str | None = None
    start: datetime | None = None  # the hour that holds it is the first
    end: datetime | None = None  # an hour that begins then is left out


class UsageRow(NamedTuple):
    key: tuple[Any, ...]  # what rows are sorted by
    fields: dict[str, Any]


_AMOUNTS = [field.name for field in dataclasses.fields(Amounts)]


def add(connection: sa.Connection, used: Mapping[UsageKey, Amounts]) -> None:
    tenants = schema.tenants.c
    named = sa.select(tenants.id).where(
        tenants.id.in_({key.tenant_id for key in used}), tenants.name.is_not(None)
    )
    existing = set(connection.scalars(named))
    rows = [
        key._asdict() | dataclasses.asdict(each) for key, each in used.items() if key.tenant_id in existing
    ]
    if rows:
        insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(schema.usage)
        sums = {name: _USAGE[name] + insert.excluded[name] for name in _AMOUNTS}
        connection.execute(insert.on_conflict_do_update(index_elements=UsageKey._fields, set_=sums), rows)


def fold(connection: sa.Connection, now: float) -> None:
    """Folds the oldest hours that are due. Each call goes on where the last one stopped."""
    old = (_USAGE.start < (now // DAY - HOURLY_DAYS) * DAY) & (_USAGE.start % DAY != 0)
    last = connection.scalar(
        sa.select(_USAGE.start).where(old).order_by(_USAGE.start).offset(_FOLDED_AT_ONCE).limit(1)
    )
    due = old if last is None else old & (_USAGE.start <= last)
    days: dict[UsageKey, Amounts] = defaultdict(Amounts)
    for row in connection.execute(schema.usage.delete().where(due).returning(schema.usage)):
        day = days[UsageKey(*row[: len(UsageKey._fields)])._replace(start=row.start // DAY * DAY)]
        for name in _AMOUNTS:
            setattr(day, name, getattr(day, name) + getattr(row, name))
    add(connection, days)


def report(
    database: Database, wanted: UsageFilter, groups: Sequence[Group], after: Sequence[Any] | None, count: int
) -> list[UsageRow]:
    """Sums, in order of `groups`. `after` is the key of the row before the first."""
    columns = [_GROUPS[group] for group in groups]
    sums = [sa.cast(sa.func.sum(_USAGE[name]), _USAGE[name].type) for name in _AMOUNTS]
    query = sa.select(*columns, *sums).select_from(schema.usage.join(schema.tenants))
    if wanted.tenant_id is not None:
        query = query.where(_USAGE.tenant_id == wanted.tenant_id)
    if wanted.adapter is not None:
        query = query.where(_USAGE.adapter == wanted.adapter)
    if wanted.start is not None:
        query = query.where(_USAGE.start >= int(wanted.start.timestamp()) // HOUR * HOUR)
    if wanted.end is not None:
        query = query.where(_USAGE.start < wanted.end.timestamp())
    if after is not None:
        query = query.where(sa.tuple_(*columns) > sa.tuple_(*after))
    with database.reading() as connection:
        rows = connection.execute(query.group_by(*columns).order_by(*columns).limit(count)).all()
    names = [*groups, *_AMOUNTS]
    return [
        UsageRow(
            tuple(row[: len(groups)]),
            {name: _shown(name, value) for name, value in zip(names, row, strict=True)},
        )
        for row in rows
    ]


def _shown(name: str, value: Any) -> Any:
    if name in ("hour", "day"):
        return datetime.fromtimestamp(value, UTC)
    return value if name in _AMOUNTS else value or None

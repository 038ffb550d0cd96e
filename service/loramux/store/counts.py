"""Adds a gateway's batch of counts to the catalog, exactly once: usage, versions' tallies and keys' last use."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

import sqlalchemy as sa

from loramux.store import schema, usage
from loramux.store.database import Database
from loramux.store.tallies import Tally, Trial

AdapterId = tuple[str, str]  # a tenant's id, and a name
VersionId = tuple[str, str, int]

_REMEMBER_SECONDS = 30 * 86400  # a gateway's last batch; far longer than it would go on sending one


@dataclass(slots=True)
class Counts:
    used: dict[usage.UsageKey, usage.Amounts] = field(default_factory=lambda: defaultdict(usage.Amounts))
    tallies: dict[VersionId, Tally] = field(default_factory=lambda: defaultdict(Tally))
    trials: dict[AdapterId, Trial] = field(default_factory=dict)
    keys_used: dict[str, float] = field(default_factory=dict)  # by id, in seconds since the epoch

    def __bool__(self) -> bool:
        return bool(self.used or self.tallies or self.trials or self.keys_used)


def add(database: Database, gateway_id: str, number: int, counts: Counts) -> dict[AdapterId, Trial]:
    """Returns the trials that it added to, with every gateway's counts. What has been deleted is passed over."""
    with database.writing() as connection:
        _lock(connection)
        if not _is_new(connection, gateway_id, number):
            return {}
        usage.add(connection, counts.used)
        _add_tallies(connection, counts.tallies)
        if counts.keys_used:
            keys, at = schema.keys.c, sa.bindparam("at", type_=sa.Double)
            later = sa.or_(keys.last_used_at.is_(None), keys.last_used_at < at)
            connection.execute(
                schema.keys.update().where(keys.id == sa.bindparam("key"), later).values(last_used_at=at),
                [{"key": key, "at": at} for key, at in counts.keys_used.items()],
            )
        trials = {adapter: _add_trial(connection, adapter, trial) for adapter, trial in counts.trials.items()}
        return {adapter: trial for adapter, trial in trials.items() if trial}


def tidy(database: Database, now: float) -> None:
    with database.writing() as connection:
        _lock(connection)
        usage.fold(connection, now)
        table = schema.count_batches
        connection.execute(table.delete().where(table.c.at < now - _REMEMBER_SECONDS))


def read_tally(database: Database, tenant_id: str, name: str, version: int) -> Tally:
    query = sa.select(schema.versions.c.stats).filter_by(tenant_id=tenant_id, name=name, version=version)
    with database.reading() as connection:
        return Tally.read(connection.scalar(query))


def _lock(connection: sa.Connection) -> None:
    """The lock that every change to the catalog takes. On SQLite, a writing transaction already has it."""
    connection.execute(sa.select(schema.catalog.c.id).with_for_update())


def _is_new(connection: sa.Connection, gateway_id: str, number: int) -> bool:
    table, values = schema.count_batches, {"number": number, "at": time.time()}
    last = connection.scalar(sa.select(table.c.number).filter_by(gateway_id=gateway_id))
    if last is None:
        connection.execute(table.insert().values(gateway_id=gateway_id, **values))
    elif last < number:
        connection.execute(table.update().filter_by(gateway_id=gateway_id).values(values))
    return last is None or last < number


def _add_tallies(connection: sa.Connection, tallies: dict[VersionId, Tally]) -> None:
    versions = schema.versions.c
    key = sa.tuple_(versions.tenant_id, versions.name, versions.version)
    update = schema.versions.update().where(key == sa.tuple_(*map(sa.bindparam, "tnv")))
    ids = list(tallies)
    for start in range(0, len(ids), 500):  # Databases limit a statement's parameters.
        query = sa.select(versions.tenant_id, versions.name, versions.version, versions.stats)
        sums = [
            {"t": t, "n": n, "v": v, "stats": Tally.read(stats).add(tallies[t, n, v]).stored()}
            for t, n, v, stats in connection.execute(query.where(key.in_(ids[start : start + 500])))
        ]
        if sums:
            connection.execute(update, sums)


def _add_trial(connection: sa.Connection, adapter: AdapterId, trial: Trial) -> Trial | None:
    own = {"tenant_id": adapter[0], "name": adapter[1]}
    row = connection.execute(schema.adapters.select().filter_by(**own)).first()
    if row is None or not row.guard or row.guard["id"] != trial.guard_id:
        return None
    trial = Trial.read(row.trial).followed_by(trial) if row.trial else trial
    connection.execute(schema.adapters.update().filter_by(**own).values(trial=trial.stored()))
    return trial

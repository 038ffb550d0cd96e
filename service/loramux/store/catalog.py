"""Tenants, keys, adapters and their history. Every method blocks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import sqlalchemy as sa

from loramux.config import Config
from loramux.store import rows, schema
from loramux.store.database import Database
from loramux.store.records import Adapter, Change, Key, Tenant
from loramux.store.transaction import Transaction

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class CatalogUpdate:
    """What changed between two revisions. None stands for something deleted."""

    revision: int
    rewound: bool = False  # the database was restored to an older revision, and this is its whole content
    tenants: dict[str, Tenant | None] = field(default_factory=dict)  # by id
    keys: list[Key] = field(default_factory=list)  # all the keys of those tenants
    adapters: dict[tuple[str, str], Adapter | None] = field(default_factory=dict)  # by tenant id and name


class Catalog:
    def __init__(self, url: str) -> None:
        self.database = Database(url)

    def edit(self, actor: str, change: Callable[[Transaction], T], since: int) -> tuple[T, CatalogUpdate]:
        """Make a change, whole or not at all. Returns its result, and all that is newer than `since`."""
        with self.database.writing() as connection:
            table = schema.catalog
            advance = table.update().values(revision=table.c.revision + 1).returning(table.c.revision)
            revision = connection.execute(advance).scalar_one()  # This takes the lock.
            result = change(Transaction(connection, revision, actor))
            return result, _read_update(connection, revision, since, rewound=revision <= since)

    def update_since(self, since: int) -> CatalogUpdate:
        with self.database.reading() as connection:
            revision = connection.execute(sa.select(schema.catalog.c.revision)).scalar_one()
            if revision == since:
                return CatalogUpdate(revision)
            return _read_update(connection, revision, since, rewound=revision < since)

    def history(self, tenant_id: str, adapter: str | None, before: int | None, count: int) -> list[Change]:
        table = schema.history
        query = table.select().where(table.c.tenant_id == tenant_id).order_by(table.c.id.desc()).limit(count)
        if adapter is not None:
            query = query.where(table.c.adapter == adapter)
        if before is not None:
            query = query.where(table.c.id < before)
        with self.database.reading() as connection:
            return [rows.change(row) for row in connection.execute(query)]

    def keys(self, tenant_id: str) -> list[Key]:
        with self.database.reading() as connection:
            return list(
                map(rows.key, connection.execute(schema.keys.select().filter_by(tenant_id=tenant_id)))
            )

    def pinned_commit(self, base: str, model: str, revision: str | None) -> str | None:
        with self.database.reading() as connection:
            return connection.scalar(_pin_query(base, model, revision))

    def pin(self, base: str, model: str, revision: str | None, commit: str) -> str:
        """Record which Hub commit a base means. The first to record one wins, and that one is returned."""

        def record(transaction: Transaction) -> str:
            earlier = transaction.connection.scalar(_pin_query(base, model, revision))
            if earlier is None:
                pin = {"base": base, "model": model, "revision": revision or "", "commit": commit}
                transaction.connection.execute(schema.pins.insert(), pin)
            return earlier or commit

        return self.edit("server", record, since=0)[0]

    def examples_given(self) -> bool:
        with self.database.reading() as connection:
            return connection.execute(sa.select(schema.catalog.c.examples_given)).scalar_one()

    def mark_examples_given(self) -> None:
        with self.database.writing() as connection:
            connection.execute(schema.catalog.update().values(examples_given=True))

    def close(self) -> None:
        self.database.close()


def open_catalog(config: Config) -> Catalog:
    return Catalog(database_url(config))


def database_url(config: Config) -> str:
    url = config.store.database
    own = sa.URL.create("sqlite", database=str(config.data_dir / "catalog.sqlite"))
    return url.get_secret_value() if url else own.render_as_string()


def _pin_query(base: str, model: str, revision: str | None) -> sa.Select:
    return sa.select(schema.pins.c.commit).filter_by(base=base, model=model, revision=revision or "")


def _read_update(connection: sa.Connection, revision: int, since: int, rewound: bool) -> CatalogUpdate:
    since = 0 if rewound else since
    tenants, adapters, versions = schema.tenants, schema.adapters, schema.versions
    update = CatalogUpdate(revision, rewound)

    for row in connection.execute(tenants.select().where(tenants.c.stamp > since)):
        update.tenants[row.id] = None if row.name is None else rows.tenant(row)
    if update.tenants:
        query = sa.select(schema.keys).join(tenants).where(tenants.c.stamp > since)
        update.keys.extend(rows.key(row) for row in connection.execute(query))

    same_adapter = (versions.c.tenant_id == adapters.c.tenant_id) & (versions.c.name == adapters.c.name)
    grouped = defaultdict(list)
    for row in connection.execute(
        sa.select(versions).join(adapters, same_adapter).where(adapters.c.stamp > since)
    ):
        grouped[row.tenant_id, row.name].append(row)
    for row in connection.execute(adapters.select().where(adapters.c.stamp > since)):
        own = grouped.get((row.tenant_id, row.name))
        update.adapters[row.tenant_id, row.name] = rows.adapter(row, own) if own else None
    return update

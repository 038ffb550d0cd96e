"""Changes to tenants and keys."""

import dataclasses
import secrets
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from loramux.errors import AlreadyExists, NotFound, QuotaFull
from loramux.store import rows, schema
from loramux.store.records import Key, Limits, Tenant
from loramux.store.transaction import Transaction

MAX_KEYS = 1000


def new_tenant(name: str, limits: Limits) -> Tenant:
    return Tenant(f"t{secrets.token_hex(12)}", name, limits, datetime.now(UTC))


def create(transaction: Transaction, tenant: Tenant, key: Key | None = None) -> None:
    if transaction.connection.scalar(sa.select(schema.tenants.c.id).filter_by(name=tenant.name)):
        raise AlreadyExists(f"There is already a tenant `{tenant.name}`.")
    limits = dataclasses.asdict(tenant.limits)
    transaction.connection.execute(
        schema.tenants.insert().values(
            id=tenant.id,
            name=tenant.name,
            limits=limits,
            changes=0,
            created_at=tenant.created_at.timestamp(),
            stamp=transaction.revision,
        )
    )
    transaction.record(tenant.id, "create_tenant", limits=limits)
    if key is not None:
        add_key(transaction, key)


def set_limits(transaction: Transaction, tenant_id: str, changes: dict[str, Any]) -> Tenant:
    _stamp(transaction, tenant_id, limits=transaction.tenant_row(tenant_id).limits | changes)
    transaction.record(tenant_id, "set_limits", limits=changes)
    return rows.tenant(transaction.tenant_row(tenant_id))


def delete(transaction: Transaction, tenant_id: str) -> None:
    transaction.tenant_row(tenant_id)
    transaction.retire_blobs(sa.select(schema.versions.c.blob_id).filter_by(tenant_id=tenant_id))
    for table in (schema.versions, schema.adapters, schema.gates, schema.keys, schema.history, schema.usage):
        transaction.connection.execute(table.delete().filter_by(tenant_id=tenant_id))
    _stamp(transaction, tenant_id, name=None, limits={})


def add_key(transaction: Transaction, key: Key) -> None:
    transaction.tenant_row(key.tenant_id)
    count = sa.select(sa.func.count()).where(schema.keys.c.tenant_id == key.tenant_id)
    if transaction.connection.execute(count).scalar_one() >= MAX_KEYS:
        raise QuotaFull(f"A tenant may have {MAX_KEYS} keys. Delete one first.")
    transaction.connection.execute(
        schema.keys.insert().values(
            id=key.id,
            tenant_id=key.tenant_id,
            hash=key.hash,
            scopes=key.scopes,
            created_at=key.created_at.timestamp(),
            name=key.name,
            expires_at=key.expires_at and key.expires_at.timestamp(),
        )
    )
    _stamp(transaction, key.tenant_id)
    transaction.record(key.tenant_id, "create_key", key_id=key.id, scopes=key.scopes, **_named(key.name))


def delete_key(transaction: Transaction, tenant_id: str, key_id: str) -> None:
    deletion = schema.keys.delete().filter_by(tenant_id=tenant_id, id=key_id).returning(schema.keys.c.name)
    deleted = transaction.connection.execute(deletion).first()
    if deleted is None:
        raise NotFound("The key has just been deleted.")
    _stamp(transaction, tenant_id)
    transaction.record(tenant_id, "delete_key", key_id=key_id, **_named(deleted.name))


def _named(name: str | None) -> dict[str, Any]:
    return {"name": name} if name else {}


def _stamp(transaction: Transaction, tenant_id: str, **values: Any) -> None:
    transaction.connection.execute(
        schema.tenants.update().filter_by(id=tenant_id).values(stamp=transaction.revision, **values)
    )

"""A blob's record in the catalog, which decides when garbage collection may erase it.

A blob is recorded before its first byte is written, and its id is never used again. It is pending, then
claimed by a version, then retired. So only what this catalog recorded is ever erased, a crash leaves nothing
unrecorded, and erasing cannot race with a new upload of the same bytes.
"""

import secrets
from dataclasses import dataclass

import sqlalchemy as sa

from loramux.errors import Unavailable
from loramux.store.database import Database
from loramux.store.schema import blobs, leases
from loramux.store.transaction import Transaction

LEASE_SECONDS = 60  # a lease that is not renewed in this time stops protecting blobs
PENDING_SECONDS = 3600  # well past the longest that an engine is given to check an upload
_BATCH = 100


@dataclass(frozen=True, slots=True)
class Garbage:
    id: str
    tenant_id: str
    digest: str | None  # None for an upload that never committed


def reserve(database: Database, tenant_id: str, now: float) -> str:
    blob_id = secrets.token_hex(16)
    with database.writing() as connection:
        connection.execute(
            blobs.insert().values(id=blob_id, tenant_id=tenant_id, expires_at=now + PENDING_SECONDS)
        )
    return blob_id


def claim(transaction: Transaction, blob_id: str, digest: str) -> None:
    pending = blobs.update().where(blobs.c.id == blob_id, blobs.c.expires_at.is_not(None))
    if not transaction.connection.execute(pending.values(digest=digest, expires_at=None)).rowcount:
        raise Unavailable("The upload took too long and was cleared away. Send it again.")


def abandon(database: Database, blob_id: str, digest: str | None) -> None:
    """Give up a pending blob. One that was claimed after all, by a commit whose reply was lost, is kept."""
    pending = blobs.update().where(blobs.c.id == blob_id, blobs.c.expires_at.is_not(None))
    with database.writing() as connection:
        connection.execute(pending.values(digest=digest, expires_at=None, retired_at=0))


def renew_lease(database: Database, gateway_id: str, oldest_revision: int, now: float) -> None:
    """Keep every blob that the catalog named at `oldest_revision` or later."""
    values = {"oldest_revision": oldest_revision, "expires_at": now + LEASE_SECONDS}
    with database.writing() as connection:
        if not connection.execute(leases.update().filter_by(gateway_id=gateway_id).values(values)).rowcount:
            connection.execute(leases.insert().values(gateway_id=gateway_id, **values))


def release_lease(database: Database, gateway_id: str) -> None:
    with database.writing() as connection:
        connection.execute(leases.delete().filter_by(gateway_id=gateway_id))


def find_garbage(database: Database, now: float) -> tuple[list[Garbage], bool]:
    """Retired blobs that no lease protects, and whether any others are waiting to be erased."""
    with database.writing() as connection:
        connection.execute(leases.delete().where(leases.c.expires_at < now))
        connection.execute(
            blobs.update().where(blobs.c.expires_at < now).values(expires_at=None, retired_at=0)
        )
        oldest = connection.scalar(sa.select(sa.func.min(leases.c.oldest_revision)))
        query = blobs.select().where(blobs.c.retired_at.is_not(None)).order_by(blobs.c.retired_at)
        retired = connection.execute(query.limit(_BATCH + 1)).all()
    free = [row for row in retired[:_BATCH] if oldest is not None and row.retired_at <= oldest]
    return [Garbage(row.id, row.tenant_id, row.digest) for row in free], len(retired) > len(free)


def forget(database: Database, erased: list[Garbage]) -> None:
    with database.writing() as connection:
        connection.execute(blobs.delete().where(blobs.c.id.in_([blob.id for blob in erased])))

"""One change to the catalog."""

import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from loramux.errors import NotFound
from loramux.store import schema


@dataclass(frozen=True, slots=True)
class Transaction:
    """Holds the catalog's lock, so no other change runs on any gateway until it ends."""

    connection: sa.Connection
    revision: int  # the catalog's, once this commits
    actor: str

    def tenant_row(self, tenant_id: str) -> sa.Row:
        table = schema.tenants
        query = table.select().where(table.c.id == tenant_id, table.c.name.is_not(None))
        row = self.connection.execute(query).first()
        if row is None:
            raise NotFound("The tenant has just been deleted.")
        return row

    def record(self, tenant_id: str, action: str, adapter: str | None = None, **detail: Any) -> int:
        """Add a line to the tenant's history, and return its number."""
        table = schema.tenants
        count = table.update().where(table.c.id == tenant_id).values(changes=table.c.changes + 1)
        number = self.connection.execute(count.returning(table.c.changes)).scalar_one()
        name = self.connection.scalar(sa.select(schema.keys.c.name).filter_by(id=self.actor))
        line = {
            "actor": self.actor,
            "actor_name": name,
            "action": action,
            "adapter": adapter,
            "detail": detail,
        }
        self.connection.execute(
            schema.history.insert(), {"tenant_id": tenant_id, "id": number, "at": time.time(), **line}
        )
        return number

    def retire_blobs(self, ids: sa.Select | list[str]) -> None:
        """Mark blobs to be erased once no request admitted before this transaction is still running."""
        table = schema.blobs
        self.connection.execute(table.update().where(table.c.id.in_(ids)).values(retired_at=self.revision))

"""What each gateway last reported of its tenants' demand. A report is kept on its lease, and goes with it."""

from typing import Any

import sqlalchemy as sa

from loramux.store.catalog import Catalog
from loramux.store.schema import leases


def exchange(gateway_id: str, report: dict[str, Any] | None, catalog: Catalog) -> dict[str, Any]:
    """Store this gateway's report, if it has a new one. Returns the others', by gateway."""
    database = catalog.database
    with database.reading() if report is None else database.writing() as connection:
        if report is not None:
            connection.execute(leases.update().filter_by(gateway_id=gateway_id).values(demand=report))
        others = sa.select(leases.c.gateway_id, leases.c.demand).where(leases.c.gateway_id != gateway_id)
        return {row.gateway_id: row.demand for row in connection.execute(others)}

"""Gateways report their tenants' demand to each other. A tenant's limits may have `tokens_per_minute`."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("leases", Column("demand", JSON))

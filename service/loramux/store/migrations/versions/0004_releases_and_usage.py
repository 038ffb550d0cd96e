"""Gates, shadows, guards and usage; keys' names, expiry and last use."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, ForeignKey, String

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for name, kind in (("name", String), ("expires_at", Double), ("last_used_at", Double)):
        op.add_column("keys", Column(name, kind))
    for name in ("shadow", "guard", "gate", "trial"):
        op.add_column("adapters", Column(name, JSON))
    for name in ("evaluation", "stats"):
        op.add_column("versions", Column(name, JSON))
    op.add_column("history", Column("actor_name", String))
    op.create_table(
        "gates",
        Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
        Column("name", String, primary_key=True),
        Column("examples", JSON, nullable=False),
        Column("parameters", JSON, nullable=False),
    )
    op.create_table(
        "usage",
        Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
        Column("start", BigInteger, primary_key=True, index=True),
        Column("base", String, primary_key=True),
        Column("adapter", String, primary_key=True),
        Column("version", BigInteger, primary_key=True),
        Column("task", String, primary_key=True),
        Column("requests", BigInteger, nullable=False),
        Column("errors", BigInteger, nullable=False),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("generated_tokens", BigInteger, nullable=False),
        Column("compute_seconds", Double, nullable=False),
    )
    op.create_table(
        "count_batches",
        Column("gateway_id", String, primary_key=True),
        Column("number", BigInteger, nullable=False),
        Column("at", Double, nullable=False),
    )

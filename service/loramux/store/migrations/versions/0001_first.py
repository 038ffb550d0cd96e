"""The first schema."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    catalog = op.create_table(
        "catalog",
        Column("id", BigInteger, primary_key=True, autoincrement=False),
        Column("revision", BigInteger, nullable=False),
        Column("examples_given", Boolean, nullable=False),
    )
    op.create_table(
        "tenants",
        Column("id", String, primary_key=True),
        Column("name", String, unique=True),
        Column("limits", JSON, nullable=False),
        Column("changes", BigInteger, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("stamp", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "keys",
        Column("id", String, primary_key=True),
        Column("tenant_id", String, ForeignKey("tenants.id"), nullable=False, index=True),
        Column("hash", String, nullable=False, unique=True),
        Column("scopes", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_table(
        "adapters",
        Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
        Column("name", String, primary_key=True),
        Column("last_version", BigInteger, nullable=False),
        Column("rules", JSON, nullable=False),
        Column("revision", BigInteger, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("stamp", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "versions",
        Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
        Column("name", String, primary_key=True),
        Column("version", BigInteger, primary_key=True),
        Column("base", String, nullable=False),
        Column("base_model", String, nullable=False),
        Column("base_fingerprint", String, nullable=False),
        Column("digest", String, nullable=False),
        Column("size_bytes", BigInteger, nullable=False),
        Column("blob_id", String, nullable=False),
        Column("method", String, nullable=False),
        Column("tasks", JSON, nullable=False),
        Column("labels", JSON, nullable=False),
        Column("notices", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_table(
        "blobs",
        Column("id", String, primary_key=True),
        Column("tenant_id", String, nullable=False),
        Column("digest", String),
        Column("expires_at", Double, index=True),
        Column("retired_at", BigInteger, index=True),
    )
    op.create_table(
        "history",
        Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
        Column("id", BigInteger, primary_key=True),
        Column("at", Double, nullable=False),
        Column("actor", String, nullable=False),
        Column("action", String, nullable=False),
        Column("adapter", String),
        Column("detail", JSON, nullable=False),
    )
    op.create_table(
        "leases",
        Column("gateway_id", String, primary_key=True),
        Column("oldest_revision", BigInteger, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "pins",
        Column("base", String, primary_key=True),
        Column("model", String, primary_key=True),
        Column("revision", String, primary_key=True),
        Column("commit", String, nullable=False),
    )
    op.bulk_insert(catalog, [{"id": 1, "revision": 0, "examples_given": False}])

"""The catalog's tables as they are today. Times are seconds since the epoch.

Every change takes the next number from `catalog.revision` and stamps it on the tenants and adapters it
touches, so a gateway asks only for what is newer than what it has. Deleted tenants and adapters keep a row,
to carry that stamp and so that version numbers are never reused.
"""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, MetaData, String, Table

SCHEMA_VERSION = "0005"

metadata = MetaData()

catalog = Table(
    "catalog",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),  # there is one row
    Column("revision", BigInteger, nullable=False),
    Column("examples_given", Boolean, nullable=False),
)

tenants = Table(
    "tenants",
    metadata,
    Column("id", String, primary_key=True),
    Column("name", String, unique=True),  # null once deleted
    Column("limits", JSON, nullable=False),
    # Numbers its history and ETags. A shared counter would reveal other tenants' activity.
    Column("changes", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("stamp", BigInteger, nullable=False, index=True),  # covers its keys too
)

keys = Table(
    "keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, ForeignKey("tenants.id"), nullable=False, index=True),
    Column("hash", String, nullable=False, unique=True),
    Column("scopes", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("name", String),
    Column("expires_at", Double),
    Column("last_used_at", Double),  # written with usage, and with no stamp
)

adapters = Table(
    "adapters",
    metadata,
    Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
    Column("name", String, primary_key=True),
    Column("last_version", BigInteger, nullable=False),
    Column("rules", JSON, nullable=False),  # traffic rules, the current one last: [{"3": 90, "4": 10}]
    Column("revision", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("stamp", BigInteger, nullable=False, index=True),  # covers its versions too
    # Each of these is a class of `records.py`, or null.
    Column("shadow", JSON),
    Column("guard", JSON),
    Column("gate", JSON),
    Column("trial", JSON),  # the guard's `Trial`; written with usage, and with no stamp
)

versions = Table(
    "versions",
    metadata,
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
    Column("max_model_len", BigInteger),  # tokens; null in a version from schema 0001
    Column("sources", JSON),  # of a blend: {"tone@2": 0.7, "legal@1": 0.3}; null before schema 0003
    Column("evaluation", JSON),
    Column("stats", JSON),  # its `Tally`; written with usage, and with no stamp
)

gates = Table(
    "gates",
    metadata,
    Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
    Column("name", String, primary_key=True),  # the adapter's
    Column("examples", JSON, nullable=False),
    Column("parameters", JSON, nullable=False),
)

usage = Table(
    "usage",
    metadata,
    Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
    Column("start", BigInteger, primary_key=True, index=True),  # of an hour, or of a day once it is old
    Column("base", String, primary_key=True),  # empty if the request named no known model
    Column("adapter", String, primary_key=True),  # empty, and version 0, for the bare base
    Column("version", BigInteger, primary_key=True),
    Column("task", String, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("errors", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("generated_tokens", BigInteger, nullable=False),
    Column("compute_seconds", Double, nullable=False),
)

# Each gateway's last batch of counts, so that one that is sent again is not added twice.
count_batches = Table(
    "count_batches",
    metadata,
    Column("gateway_id", String, primary_key=True),
    Column("number", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
)

blobs = Table(
    "blobs",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    Column("digest", String),  # null until an upload commits
    Column("expires_at", Double, index=True),  # set while it is being uploaded
    Column("retired_at", BigInteger, index=True),  # the first revision in which no version refers to it
)

history = Table(
    "history",
    metadata,
    Column("tenant_id", String, ForeignKey("tenants.id"), primary_key=True),
    Column("id", BigInteger, primary_key=True),
    Column("at", Double, nullable=False),
    Column("actor", String, nullable=False),
    Column("action", String, nullable=False),
    Column("adapter", String),
    Column("detail", JSON, nullable=False),
    Column("actor_name", String),
)

leases = Table(
    "leases",
    metadata,
    Column("gateway_id", String, primary_key=True),
    Column("oldest_revision", BigInteger, nullable=False),  # that any of its requests was admitted under
    Column("expires_at", Double, nullable=False),
    Column("demand", JSON),  # its last report of what its tenants use
)

pins = Table(
    "pins",
    metadata,
    Column("base", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("revision", String, primary_key=True),  # as configured; empty if it was not
    Column("commit", String, nullable=False),
)

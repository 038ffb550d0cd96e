"""What the catalog holds. Records are never changed in place; times are UTC."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

DEFAULT_TENANT = "default"

VersionState = Literal["ready", "missing"]


@dataclass(frozen=True, slots=True)
class Limits:
    """None is the server's default."""

    weight: float | None = None
    requests_per_second: float | None = None
    max_concurrent_requests: int | None = None
    max_adapters: int | None = None
    max_storage_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Tenant:
    id: str
    name: str
    limits: Limits
    created_at: datetime


@dataclass(frozen=True, slots=True)
class Key:
    id: str
    tenant_id: str
    scopes: tuple[str, ...]
    created_at: datetime
    hash: str = field(repr=False)  # never shown to callers


@dataclass(frozen=True, slots=True)
class Version:
    name: str  # the adapter's
    version: int
    base: str
    base_model: str  # what the base was at upload
    base_fingerprint: str
    digest: str
    size_bytes: int
    method: str
    tasks: tuple[str, ...]
    labels: tuple[str, ...]
    notices: tuple[str, ...]
    created_at: datetime
    max_model_len: int | None = None  # tokens; None is as the base
    sources: dict[str, float] = field(default_factory=dict)  # a blend's weights, by names such as "tone@2"
    state: VersionState = "ready"  # not in the catalog: a gateway learns it from the blob store


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    versions: dict[int, Version]  # oldest first
    traffic: dict[int, int]  # version to percentage; empty until a version is activated
    revision: int  # grows with every change: the ETag, and what `if_match` is compared with
    created_at: datetime

    def find_version(self, number: str) -> Version | None:
        """By what a caller wrote after the `@`."""
        is_number = number.isascii() and number.isdigit() and len(number) < 19
        return self.versions.get(int(number)) if is_number else None


@dataclass(frozen=True, slots=True)
class Change:
    """One line of a tenant's history."""

    id: int  # grows within the tenant
    at: datetime
    actor: str  # a key's id, "admin", "anonymous" or "server"
    # One of: upload, blend, set_traffic, rollback, delete_version, delete_adapter,
    # create_tenant, set_limits, delete_tenant, create_key, delete_key.
    action: str
    adapter: str | None
    detail: dict[str, Any]  # JSON

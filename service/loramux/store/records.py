"""What the catalog holds. Records are never changed in place; times are UTC."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

DEFAULT_TENANT = "default"

VersionState = Literal["ready", "missing"]
EvaluationState = Literal["running", "passed", "failed"]


@dataclass(frozen=True, slots=True)
class Limits:
    """None is the server's default."""

    weight: float | None = None
    requests_per_second: float | None = None
    max_concurrent_requests: int | None = None
    max_adapters: int | None = None
    max_storage_bytes: int | None = None
    tokens_per_minute: int | None = None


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
    name: str | None = None
    expires_at: datetime | None = None
    last_used_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Regression:
    """One of a gate's examples that a version newly gets wrong. The texts are cut short, for people to read."""

    index: int  # among the gate's examples, from 0
    inputs: str
    expected: str
    answer: str
    live_answer: str | None


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A version's scoring on its adapter's gate."""

    state: EvaluationState
    metric: str
    total: int  # examples
    started_at: float  # an adapter's versions are scored in this order
    activate: bool | None  # as its upload said; False once the owner has moved traffic meanwhile
    scored: int = 0
    score: float | None = None
    live_version: int | None = None
    live_score: float | None = None
    reason: str | None = None  # why it failed, or why it passed and got no traffic
    regression_count: int = 0
    regressions: tuple[Regression, ...] = ()  # the first few
    scorer: str | None = None  # the attempt that holds it, until `held_until`
    held_until: float = 0.0


@dataclass(frozen=True, slots=True)
class Gate:
    """What a new version must score. A bound of None does not apply. The examples are kept apart."""

    task: str
    metric: str
    example_count: int
    min_score: float | None
    max_drop: float | None


@dataclass(frozen=True, slots=True)
class Shadow:
    version: int
    percent: float


@dataclass(frozen=True, slots=True)
class Guard:
    """A bound of None does not apply. The fields after the bounds are filled in when it is set."""

    max_error_rate: float | None = None
    max_latency_ratio: float | None = None
    version: int | None = None  # the canary
    restores: dict[int, int] = field(default_factory=dict)  # the traffic after a rollback
    id: int = 0  # tells its counts from those of the guard before it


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
    evaluation: Evaluation | None = None
    state: VersionState = "ready"  # not in the catalog: a gateway learns it from the blob store


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    versions: dict[int, Version]  # oldest first
    traffic: dict[int, int]  # version to percentage; empty until a version is activated
    revision: int  # grows with every change: the ETag, and what `if_match` is compared with
    created_at: datetime
    previous_traffic: dict[int, int] = field(default_factory=dict)  # what a rollback restores
    shadow: Shadow | None = None
    guard: Guard | None = None
    gate: Gate | None = None

    @property
    def main_version(self) -> Version:
        """The one with the most traffic, or else the newest."""
        return self.versions[max(self.versions, key=lambda number: (self.traffic.get(number, 0), number))]

    def live_beside(self, number: int) -> Version | None:
        """The version that a gate compares this one with: the other with the most traffic."""
        others = [(weight, other) for other, weight in self.traffic.items() if other != number]
        return self.versions[max(others)[1]] if others else None

    def next_to_score(self) -> Version | None:
        waiting = {
            version.evaluation.started_at: version
            for version in self.versions.values()
            if version.evaluation and version.evaluation.state == "running"
        }
        return waiting[min(waiting)] if waiting else None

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
    # One of: upload, blend, set_traffic, rollback, delete_version, delete_adapter, set_gate, delete_gate,
    # gate_passed, gate_failed, create_tenant, set_limits, delete_tenant, create_key, delete_key.
    action: str
    adapter: str | None
    detail: dict[str, Any]  # JSON
    actor_name: str | None = None  # the key's

"""What callers see of the records. REST sends these as JSON, and the protos have the same fields."""

from dataclasses import asdict
from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, field_validator

from loramux.gateway import types
from loramux.store import records
from loramux.store.records import EvaluationState, VersionState
from loramux.store.releases import Uploaded
from loramux.store.tallies import Tally

T = TypeVar("T")


class Resource(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)

    @classmethod
    def show(cls, record: object) -> dict[str, Any]:
        """The record as JSON: only the fields listed here, so never a key's hash."""
        return cls.model_validate(record).model_dump(mode="json")


class Page(Resource, Generic[T]):
    items: list[T]
    next_page_token: str | None
    """Null on the last page."""


class Regression(Resource):
    """One of the gate's examples that a version newly gets wrong. Each text is cut at 300 characters."""

    index: int
    """Among the gate's examples, from 0."""
    inputs: str
    expected: str
    answer: str
    live_answer: str | None


class Evaluation(Resource):
    state: EvaluationState
    metric: str
    score: float | None
    live_version: int | None
    live_score: float | None
    scored: int
    """How many of the `total` examples are done."""
    total: int
    reason: str | None
    """Why it failed, or why it passed and got no traffic."""
    regression_count: int
    regressions: list[Regression]
    """The first 20."""


class Version(Resource):
    name: str
    version: int
    base: str
    base_model: str
    """The checkpoint that `base` named at upload."""
    method: str
    tasks: list[str]
    labels: list[str]
    digest: str
    size_bytes: int
    notices: list[str]
    created_at: datetime
    state: VersionState
    """`missing` if the blob store has lost its files. Uploading the same files again mends it."""
    sources: dict[str, float]
    """A blend's weights, by the exact versions that it was made of. Empty for an upload."""
    evaluation: Evaluation | None
    """Null unless it was uploaded under a gate."""


class UploadedVersion(Version):
    traffic: dict[int, int]
    """The adapter's, as this upload left it."""

    @classmethod
    def of(cls, uploaded: Uploaded) -> Self:
        return cls(**Version.show(uploaded.version), traffic=uploaded.traffic)


class Shadow(Resource):
    version: int
    percent: float


class Guard(Resource):
    version: int
    """The canary."""
    max_error_rate: float | None
    max_latency_ratio: float | None
    restores: dict[int, int]
    """The traffic after the guard rolls back."""


class GateSummary(Resource):
    task: str
    metric: str
    example_count: int
    min_score: float | None
    max_drop: float | None


class GateExample(Resource):
    inputs: Any
    expected: Any


class Gate(Resource):
    task: str
    examples: list[GateExample]
    min_score: float | None
    max_drop: float | None
    parameters: dict[str, Any]


class Latency(Resource):
    """Of successful requests, in seconds, to within 5%."""

    p50: float
    p95: float
    p99: float


class ShadowStats(Resource):
    compared: int
    """Inputs that both versions were given."""
    agreed: int
    dropped: int
    """Requests that there was no time to copy."""


class VersionStats(Resource):
    requests: int
    errors: int
    """Those that were not the caller's mistake."""
    latency: Latency | None
    shadow: ShadowStats

    @classmethod
    def of(cls, tally: Tally) -> Self:
        latency = {f"p{percent}": tally.quantile(percent / 100) for percent in (50, 95, 99)}
        fields = {"requests": tally.requests, "errors": tally.errors, "shadow": tally}
        return cls.model_validate(fields | {"latency": latency if tally.latency else None})


class Adapter(Resource):
    name: str
    versions: list[Version]
    traffic: dict[int, int]
    """Percentages by version."""
    revision: int
    """Grows with every change. It is the ETag."""
    created_at: datetime
    previous_traffic: dict[int, int]
    """What a rollback restores."""
    shadow: Shadow | None
    guard: Guard | None
    gate: GateSummary | None

    @field_validator("versions", mode="before")
    @classmethod
    def _as_list(cls, versions: Any) -> Any:
        return list(versions.values()) if isinstance(versions, dict) else versions


class Change(Resource):
    id: int
    at: datetime
    actor: str
    """A key's id, `admin`, `anonymous` or `server`."""
    actor_name: str | None
    """The key's name."""
    action: str
    adapter: str | None
    detail: dict[str, Any]


class Limits(Resource):
    """Null is the server's default."""

    weight: float | None
    requests_per_second: float | None
    tokens_per_minute: int | None
    max_concurrent_requests: int | None
    max_adapters: int | None
    max_storage_bytes: int | None


class Tenant(Resource):
    id: str
    name: str
    limits: Limits
    created_at: datetime
    adapter_count: int
    storage_bytes: int
    bases: list[str]
    """Those that its versions are on."""

    @classmethod
    def of(cls, tenant: records.Tenant, holdings: types.Holdings, **more: Any) -> Self:
        return cls.model_validate(asdict(tenant) | asdict(holdings) | more)


class Key(Resource):
    id: str
    scopes: list[str]
    created_at: datetime
    name: str | None
    expires_at: datetime | None
    last_used_at: datetime | None


class Identity(Resource):
    tenant: str | None
    """Null for the admin key."""
    scopes: list[str]
    key_id: str | None
    key_name: str | None

    @classmethod
    def of(cls, caller: types.Caller) -> Self:
        tenant, key = caller.tenant, caller.key
        return cls(
            tenant=tenant.name if tenant else None,
            scopes=list(caller.scopes),
            key_id=key.id if key else None,
            key_name=key.name if key else None,
        )


class Usage(Resource):
    """Of the fields before `requests`, it has those that it is grouped by."""

    tenant: str | None = None
    base: str | None = None
    """Null for requests that named no known model."""
    adapter: str | None = None
    """Null, as `version` is, for a bare base."""
    version: int | None = None
    task: str | None = None
    hour: datetime | None = None
    day: datetime | None = None
    requests: int
    errors: int
    prompt_tokens: int
    generated_tokens: int
    compute_seconds: float


class ModelCard(Resource):
    """The fields after `state` describe the base, and are null until it has loaded."""

    id: str
    kind: Literal["base", "adapter"]
    base: str
    tasks: list[str]
    labels: list[str]
    state: types.ModelState
    """The base's, or `missing` for an adapter whose files the blob store has lost."""
    base_model: str | None
    quantization: str | None
    device: str | None
    max_model_len: int | None
    weight_bytes: int | None
    """What the base's weights take in memory, as quantized."""
    layers: int | None
    heads: int | None
    """With `layers`, what `attention` can show. Null for a base without that task."""

    @classmethod
    def of(cls, model: types.ModelDescription, **more: Any) -> Self:
        info = model.info
        layers, heads = (info and info.attention_shape) or (None, None)
        return cls(
            id=model.id,
            kind=model.kind,
            base=model.base,
            tasks=list(model.tasks),
            labels=list(model.labels),
            state=model.state,
            base_model=info.model if info else None,
            quantization=info.quantization if info else None,
            device=info.device if info else None,
            max_model_len=model.max_model_len,
            weight_bytes=info.weight_bytes if info else None,
            layers=layers,
            heads=heads,
            **more,
        )

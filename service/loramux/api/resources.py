"""What callers see of the records. REST sends these as JSON, and the protos have the same fields."""

from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, field_validator

from loramux.gateway import types
from loramux.store.records import VersionState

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


class Adapter(Resource):
    name: str
    versions: list[Version]
    traffic: dict[int, int]
    """Percentages by version."""
    revision: int
    """Grows with every change. It is the ETag."""
    created_at: datetime

    @field_validator("versions", mode="before")
    @classmethod
    def _as_list(cls, versions: Any) -> Any:
        return list(versions.values()) if isinstance(versions, dict) else versions


class Change(Resource):
    id: int
    at: datetime
    actor: str
    """A key's id, `admin`, `anonymous` or `server`."""
    action: str
    adapter: str | None
    detail: dict[str, Any]


class Limits(Resource):
    """Null is the server's default."""

    weight: float | None
    requests_per_second: float | None
    max_concurrent_requests: int | None
    max_adapters: int | None
    max_storage_bytes: int | None


class Tenant(Resource):
    id: str
    name: str
    limits: Limits
    created_at: datetime


class Key(Resource):
    id: str
    scopes: list[str]
    created_at: datetime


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

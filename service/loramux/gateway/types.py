"""What the protocols give to a `Gateway` and get back, beside the records in `loramux.store.records`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, Literal, TypeVar

from loramux.errors import InvalidInput, PermissionDenied
from loramux.jobs import BaseInfo
from loramux.store.records import Key, Tenant

T = TypeVar("T")
Scope = Literal["infer", "manage", "admin", "any"]  # every key has "any"
BaseState = Literal["loading", "ready", "idle", "unavailable"]  # idle: scaled to zero, and a request wakes it
ModelState = Literal[BaseState, "missing"]

TENANT_SCOPES = ("infer", "manage")
ANSWERING = ("ready", "idle")  # the states in which a base takes requests


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: Tenant | None  # None for the admin key
    scopes: tuple[str, ...]
    actor: str  # for the history and logs: a key's id, "admin" or "anonymous"
    key: Key | None = None

    def require(self, scope: Scope) -> None:
        """Every method of the gateway checks this itself. Call it too, to refuse before reading a body."""
        if scope in self.scopes or scope == "any":
            return
        if scope == "admin":
            raise PermissionDenied("Managing tenants needs the key that the server has as LORAMUX_ADMIN_KEY.")
        if self.tenant is None:
            raise PermissionDenied(
                "The admin key only manages tenants. Make a key for a tenant and use that."
            )
        raise PermissionDenied(f"This key lacks the `{scope}` scope.")

    def tenant_for(self, scope: Scope) -> Tenant:
        self.require(scope)
        assert self.tenant is not None
        return self.tenant


@dataclass(slots=True)
class InferenceRequest:
    model: str  # as the caller wrote it
    task: str  # labels metrics, so it is one of the protocol's own names and never the caller's text
    inputs: list[Any]
    parameters: Any
    protocol: str  # "rest", "openai" or "grpc"; or "gate", which no metric counts
    request_id: str = ""  # for logs
    timeout: float | None = None  # seconds; None is the server's default
    trace_context: Mapping[str, str] = field(default_factory=dict)  # the caller's W3C headers


@dataclass(slots=True)
class Answer:
    model: str  # what answered: "bert" or "intent@3"
    results: list[Any]  # one for each input, in order
    prompt_tokens: int
    generated_tokens: int
    queue_seconds: float
    compute_seconds: float
    cached_tokens: int = 0  # of the first prompt


@dataclass(frozen=True, slots=True)
class ModelDescription:
    """Something that a request can name."""

    id: str
    kind: Literal["base", "adapter"]
    base: str  # for an adapter, that of the version with the most traffic, or else the newest
    state: ModelState  # the base's, unless the adapter's files are missing
    info: BaseInfo | None  # the base's; None until it has loaded
    tasks: tuple[str, ...]
    labels: tuple[str, ...]  # empty without a classifier
    created_at: datetime
    own_max_len: int | None = None  # a version's, as it was found at upload
    versions: tuple[int, ...] = ()  # all that the adapter has

    @property
    def max_model_len(self) -> int | None:
        """Tokens. A model that embeds may take fewer than its window."""
        if self.info is None:
            return None
        usual = self.info.embedding_window if "feature-extraction" in self.tasks else None
        return min(self.own_max_len or usual or self.info.window, self.info.window)


@dataclass(frozen=True, slots=True)
class Readiness:
    ready: bool
    bases: dict[str, BaseState]
    store: Literal["ok", "stale", "unavailable"]  # stale: unreachable, and serving from what is known
    draining: bool


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    next_page_token: str | None


@dataclass(frozen=True, slots=True)
class Holdings:
    """What a tenant stores."""

    adapter_count: int
    storage_bytes: int
    bases: list[str]  # that its versions are on


@dataclass(frozen=True, slots=True)
class IssuedKey:
    key: Key
    secret: str = field(repr=False)  # shown once; only its hash is kept


def in_utc(moment: datetime) -> datetime:
    """A time with no zone is taken as UTC."""
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise InvalidInput(f"The time {moment.isoformat()} is out of range.") from None

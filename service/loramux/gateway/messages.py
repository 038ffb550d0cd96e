"""The messages between a gateway and an engine replica.

A message between processes costs about as much as the rest of a request, and takes the GIL from the engine's
step loop. So each side keeps at most one message in flight, and batches what arrives meanwhile into the
next. A lone job is sent at once, and order is kept.

    gateway                                    engine replica
       ── connect, to every replica ────────►  opens a session, unless it has one
       ◄─ greet(Greeting) ───────────────────
       ── post(Envelope) ───────────────────►  returns a ReplicaStatus at once; also sent every second as a ping
       ◄─ deliver(events) ───────────────────  as steps finish, whichever envelopes their jobs came in

A call that fails or times out ends the session on both sides: the replica cancels its jobs, and the gateway
sends them elsewhere or fails them.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from loramux.jobs import BaseInfo, EngineStats
from loramux.store.records import Version
from loramux.store.releases import Candidate

PING_SECONDS = 1.0
SILENCE_SECONDS = 15.0  # a side that sends nothing for so long counts as dead
ADMIT_SECONDS = 900.0


class PeerLost(Exception):
    """The call may or may not have run."""


class Peer(Protocol):
    """A gateway or a replica as the other sees it. It can be sent to another process."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """Run one of its methods, which never wait. Raises `PeerLost`."""


@dataclass(frozen=True, slots=True)
class Greeting:
    base: str
    replica: str
    session: str
    peer: Peer
    info: BaseInfo
    scales_to_zero: bool


@dataclass(slots=True)
class Envelope:
    jobs: list[bytes] = field(default_factory=list)  # each a pickled `Job`
    cancels: list[str] = field(default_factory=list)
    forgets: list[tuple[str, str | None]] = field(default_factory=list)  # tenant id, and a digest or all
    ping: bool = False
    # For the other gateways' routers:
    tokens: int = 0  # of all this gateway's jobs on the replica
    chat_turns: list[int] = field(default_factory=list)  # of these jobs


@dataclass(slots=True)
class ReplicaStatus:
    draining: bool  # it is about to stop: send it jobs only if there is no other
    stats: EngineStats | None  # with a ping, and to one gateway only, so that sums count everything once
    # What the other gateways' envelopes said:
    tokens: int
    chat_turns: list[int]


@dataclass(frozen=True, slots=True)
class UploadCheck:
    """A request to check a staged upload, and store it if it is sound."""

    tenant_id: str
    blob_id: str
    staged_digest: str
    task: str | None
    labels: list[str] | None
    allow_other_base: bool


@dataclass(frozen=True, slots=True)
class BlendSource:
    version: Version
    weight: float

    @property
    def name(self) -> str:
        return f"{self.version.name}@{self.version.version}"


@dataclass(frozen=True, slots=True)
class BlendCheck:
    """A request to blend stored versions, and then to check and store the result as an upload."""

    tenant_id: str
    blob_id: str
    sources: list[BlendSource]
    max_bytes: int


Check = UploadCheck | BlendCheck


class Fleet(Protocol):
    """All of a base's replicas, whichever they are just now."""

    idle: bool  # it has none, and needs none until it is woken
    failed: bool  # it has none, since they die or cannot start

    def connect(self, gateway_id: str, gateway: Peer, sessions: Collection[str]) -> None:
        """Ask each replica to greet this gateway, unless it has one of these sessions. Does not wait."""

    async def wake(self) -> None:
        """Ask for a replica. The wish stands until this returns or is cancelled."""

    async def admit(self, check: Check) -> Candidate:
        """Have any replica run the check. Raises the reason for a refusal, or `PeerLost`."""

"""One base's replicas as a gateway sees them: discovery, load balancing and retries."""

import asyncio
import contextlib
import logging
import pickle
import time
import zlib
from collections.abc import Callable

from loramux.errors import BaseChanged, Cancelled, LoramuxError, Unavailable
from loramux.gateway.engine_client import EngineClient, PendingJob
from loramux.gateway.messages import (
    ADMIT_SECONDS,
    PING_SECONDS,
    Check,
    Fleet,
    Greeting,
    Peer,
    PeerLost,
    ReplicaStatus,
)
from loramux.gateway.types import BaseState
from loramux.jobs import BaseInfo, Delta, Done, EngineStats, Event
from loramux.store.records import Version
from loramux.store.releases import Candidate

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 2  # a request that kills replicas must not kill them all
_SEARCH_SECONDS = 0.2  # between searches while there is no replica
_RESCAN_SECONDS = 2.0  # and while there are some


class EnginePool:
    def __init__(self, base: str, fleet: Fleet, observe: Callable[[str, EngineStats], None]) -> None:
        self.base = base
        self.info: BaseInfo | None = None  # of the replica found last
        self.clients: dict[str, EngineClient] = {}  # by session
        self.stats: dict[str, EngineStats] = {}  # by session, for the replicas that report to this gateway
        self._fleet = fleet
        self._observe = observe
        self._closed = False

    @property
    def state(self) -> BaseState:
        if self.clients:
            return "ready"
        return "loading" if self.info is None else "unavailable"

    def check(self, version: Version | None) -> None:
        """Raise unless some replica can run this version, or the bare base."""
        if not self.clients:
            why = "is still loading" if self.info is None else "has no replica running just now"
            raise Unavailable(f"Base `{self.base}` {why}. Try again shortly.")
        if version is None or any(
            client.info.fingerprint == version.base_fingerprint for client in self.clients.values()
        ):
            return
        now = next(iter(self.clients.values())).info
        raise BaseChanged(
            f"`{version.name}@{version.version}` was uploaded when base `{self.base}` was "
            f"{version.base_model} (weights {version.base_fingerprint[:16]}), and it is now {now.model} "
            f"(weights {now.fingerprint[:16]}). Upload an adapter for the new weights, or restore the old."
        )

    def submit(self, pending: PendingJob) -> bool:
        """Send the job to a replica that has not tried it. False if there is none."""
        clients = [
            client
            for client in self.clients.values()
            if pending.fingerprint in (None, client.info.fingerprint) and client.replica not in pending.tried
        ]
        if clients:
            (clients[0] if len(clients) == 1 else _choose(clients, pending)).submit(pending)
        return bool(clients)

    def forget(self, tenant_id: str, digest: str | None) -> None:
        for client in self.clients.values():
            client.forget(tenant_id, digest)

    async def admit(self, check: Check) -> Candidate:
        """Have a replica check an upload. Raises the reason for a refusal, or `PeerLost` without an answer."""
        self.check(None)
        try:
            async with asyncio.timeout(ADMIT_SECONDS):
                return await self._fleet.admit(check)
        except TimeoutError:
            raise PeerLost from None

    def greet(self, greeting: Greeting) -> bool:
        if self._closed:
            return False
        for earlier in [client for client in self.clients.values() if client.replica == greeting.replica]:
            self._drop(earlier)
        self.clients[greeting.session] = EngineClient(greeting, self._on_status)
        self.info = greeting.info
        log.info("replica_found", extra={"base": self.base, "replica": greeting.replica})
        return True

    def deliver(self, session: str, payload: bytes) -> bool:
        client = self.clients.get(session)
        if client is None:
            return False
        events: list[Event] = pickle.loads(payload)
        for event in events:
            if isinstance(event, Delta):
                if pending := client.jobs.get(event.job):
                    pending.add(event)
                continue
            client.charges.pop(event.job)(event)
            if pending := client.take(event.job):
                if isinstance(event, Done):
                    pending.end(event)
                elif isinstance(event.error, Cancelled):  # not by us: the replica is stopping
                    self._retry(pending, self._stopped())
                elif isinstance(event.error, Unavailable):
                    self._retry(pending, event.error)
                else:
                    pending.end(event.error)
        return True

    async def maintain(self, gateway_id: str, gateway: Peer) -> None:
        """Ping the replicas, and look for new ones."""
        next_ping = next_search = 0.0
        while True:
            now = time.monotonic()
            settled = any(not client.draining for client in self.clients.values())
            if now >= next_search or not settled:
                self._fleet.connect(gateway_id, gateway, list(self.clients))
                next_search = now + _RESCAN_SECONDS
            if now >= next_ping:
                for client in self.clients.values():
                    client.ping()
                next_ping = now + PING_SECONDS * 0.9  # Sleeps can end a little early.
            await asyncio.sleep(PING_SECONDS if settled else _SEARCH_SECONDS)

    async def close(self) -> None:
        self._closed = True
        clients, self.clients = list(self.clients.values()), {}
        for client in clients:
            for pending in client.close():
                pending.end(Unavailable("The server is shutting down. Try again shortly."))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                goodbyes = (client.peer.call("leave", client.session) for client in clients)
                await asyncio.gather(*goodbyes, return_exceptions=True)

    def _on_status(self, client: EngineClient, status: ReplicaStatus | None, pinged: bool) -> None:
        if status is None:
            self._drop(client)
            return
        client.draining = status.draining
        if status.stats is not None:
            self._observe(self.base, status.stats)
            self.stats[client.session] = status.stats
        elif pinged:
            self.stats.pop(client.session, None)

    def _drop(self, client: EngineClient) -> None:
        del self.clients[client.session]
        self.stats.pop(client.session, None)
        jobs = client.close()
        log.log(
            logging.INFO if client.draining and not jobs else logging.WARNING,
            "replica_lost",
            extra={"base": self.base, "replica": client.replica, "requests": len(jobs)},
        )
        for pending in jobs:
            self._retry(pending, self._stopped())

    def _retry(self, pending: PendingJob, error: LoramuxError) -> None:
        # Once a token has gone out, a second attempt could contradict it.
        if not pending.streamed and len(pending.tried) < _MAX_ATTEMPTS:
            pending.prepare_retry()
            if self.submit(pending):
                return
        pending.end(error)

    def _stopped(self) -> Unavailable:
        return Unavailable(f"The replica of `{self.base}` that had this request stopped. Try again.")


def _choose(clients: list[EngineClient], pending: PendingJob) -> EngineClient:
    """The replica where the adapter's weights and prefixes are usually warm, unless another is less busy."""
    clients = [client for client in clients if not client.draining] or clients
    idlest = min(clients, key=lambda client: len(client.jobs))
    # Rendezvous hashing. A tuple of integers hashes alike in every process, so all gateways agree.
    key = zlib.crc32((pending.job.digest or pending.job.tenant).encode())
    usual = max(clients, key=lambda client: hash((zlib.crc32(client.replica.encode()), key)))
    return usual if len(usual.jobs) <= 1.25 * len(idlest.jobs) + 1 else idlest

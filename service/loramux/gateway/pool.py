"""One base's replicas as a gateway sees them: discovery, waking and retries."""

import asyncio
import contextlib
import logging
import pickle
import time
from collections.abc import Callable

from loramux.errors import BaseChanged, Cancelled, DeadlineExceeded, LoramuxError, Unavailable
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
from loramux.gateway.router import Router, chat_turns
from loramux.gateway.types import BaseState
from loramux.jobs import BaseInfo, Delta, Done, EngineStats, Event
from loramux.store.records import Version
from loramux.store.releases import Candidate

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 2  # a request that kills replicas must not kill them all
_SEARCH_SECONDS = 0.2  # between searches while there is no replica
_RESCAN_SECONDS = 2.0  # and while there are some


class EnginePool:
    def __init__(
        self,
        base: str,
        fleet: Fleet,
        gateway_id: str,
        gateway: Peer,
        observe: Callable[[str, EngineStats], None],
    ) -> None:
        self.base, self.fleet = base, fleet
        self.info: BaseInfo | None = None  # of the replica found last
        self.clients: dict[str, EngineClient] = {}  # by session
        self.stats: dict[str, EngineStats] = {}  # by session, for the replicas that report to this gateway
        self.retired = False  # the base is gone, and the pool only sees its last jobs through
        self._gateway_id, self._gateway = gateway_id, gateway
        self._observe = observe
        self._router = Router()
        self._scales_to_zero = False  # as the replica found last said
        self._waking: asyncio.Task[None] | None = None

    @property
    def state(self) -> BaseState:
        if self._has_steady_replica():
            return "ready"
        if (self._scales_to_zero or self.fleet.idle) and not (self.fleet.failed or self.retired):
            return "idle"
        if self.clients:
            return "ready"
        return "loading" if self.info is None and not self.fleet.failed else "unavailable"

    def check(self, version: Version | None) -> None:
        """Raise unless some replica can run this version, or the bare base, or one can be woken."""
        if (state := self.state) == "idle":
            return
        if state != "ready":
            why = "is still loading" if state == "loading" else "has no replica running just now"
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

    async def wake(self, seconds: float) -> None:
        """Wait until the base is not idle."""
        if self.state != "idle":
            return
        if self._waking is None or self._waking.done():
            self._waking = asyncio.create_task(self._wake())
        if (await asyncio.wait([self._waking], timeout=seconds))[1]:
            raise DeadlineExceeded(
                f"Base `{self.base}` was idle, and had not loaded by the deadline. Try again."
            )

    async def run(self, pending: PendingJob, version: Version | None) -> None:
        """Send a job that has passed `check`, and wait for its first token or its outcome."""
        if self.state == "idle":
            await self.wake(pending.deadline - time.monotonic())
            self.check(version)
            pending.renew_timeout()
        if pending.outcome is None and not self._submit(pending):
            pending.end(self._stopped())
        await pending.wait()

    def forget(self, tenant_id: str, digest: str | None) -> None:
        for client in self.clients.values():
            client.forget(tenant_id, digest)

    async def admit(self, check: Check) -> Candidate:
        """Have a replica check an upload. Raises the reason for a refusal, or `PeerLost` without an answer."""
        await self.wake(ADMIT_SECONDS)
        self.check(None)
        try:
            async with asyncio.timeout(ADMIT_SECONDS):
                return await self.fleet.admit(check)
        except TimeoutError:
            raise PeerLost from None

    def greet(self, greeting: Greeting) -> bool:
        if self.retired:
            return False
        for earlier in [client for client in self.clients.values() if client.replica == greeting.replica]:
            self._drop(earlier)
        self.clients[greeting.session] = EngineClient(greeting, self._on_status)
        self.info, self._scales_to_zero = greeting.info, greeting.scales_to_zero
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

    async def maintain(self) -> None:
        """Ping the replicas, and look for new ones. Returns once a retired base's last replica has gone."""
        next_ping = next_search = 0.0
        while self.clients or not self.retired:
            now = time.monotonic()
            settled = self._has_steady_replica() or self.state == "idle" or self.retired
            if (now >= next_search or not settled) and not self.retired:
                self._search()
                next_search = now + _RESCAN_SECONDS
            if now >= next_ping:
                for client in self.clients.values():
                    client.ping()
                next_ping = now + PING_SECONDS * 0.9  # Sleeps can end a little early.
            await asyncio.sleep(PING_SECONDS if settled else _SEARCH_SECONDS)

    async def close(self) -> None:
        self.retired = True
        clients, self.clients = list(self.clients.values()), {}
        for client in clients:
            for pending in client.close():
                pending.end(Unavailable("The server is shutting down. Try again shortly."))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                goodbyes = (client.peer.call("leave", client.session) for client in clients)
                await asyncio.gather(*goodbyes, return_exceptions=True)

    def _has_steady_replica(self) -> bool:
        # Copied, since a scrape's thread asks too.
        return any(not client.draining for client in list(self.clients.values()))

    def _search(self) -> None:
        self.fleet.connect(self._gateway_id, self._gateway, list(self.clients))

    async def _wake(self) -> None:
        log.info("base_waking", extra={"base": self.base})
        wish = asyncio.create_task(self.fleet.wake())
        try:
            while self.state == "idle":
                await asyncio.wait([wish], timeout=_SEARCH_SECONDS)
                if wish.done():  # The replica that answered may be the one that is stopping.
                    self._search()
                    await asyncio.sleep(_SEARCH_SECONDS)
                    wish = asyncio.create_task(self.fleet.wake())
        finally:
            wish.cancel()

    def _submit(self, pending: PendingJob) -> bool:
        """Send the job to a replica that has not tried it. False if there is none."""
        clients = [
            client
            for client in self.clients.values()
            if pending.fingerprint in (None, client.info.fingerprint) and client.replica not in pending.tried
        ]
        clients = [client for client in clients if not client.draining] or clients
        if len(clients) == 1:
            clients[0].submit(pending)
        elif clients:
            by_load, (last_turn, turn) = {client.load: client for client in clients}, chat_turns(pending.job)
            chosen = by_load[self._router.choose(list(by_load), pending.job, pending.tokens, last_turn)]
            chosen.submit(pending, turn)
            if turn is not None:
                self._router.remember(turn, chosen.replica)
        return bool(clients)

    def _on_status(self, client: EngineClient, status: ReplicaStatus | None, pinged: bool) -> None:
        if status is None:
            self._drop(client)
            return
        client.draining, client.load.others = status.draining, status.tokens
        for turn in status.chat_turns:
            self._router.remember(turn, client.replica)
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
            pending.renew_timeout()
            if self._submit(pending):
                return
        pending.end(error)

    def _stopped(self) -> Unavailable:
        return Unavailable(f"The replica of `{self.base}` that had this request stopped. Try again.")

"""One base's replicas as a gateway sees them: finding them, choosing among them, and losing them."""

import asyncio
import contextlib
import logging
import pickle
import time
import zlib
from collections.abc import Callable

from loramux.errors import BaseChanged, Cancelled, LoramuxError, Unavailable
from loramux.gateway.link import Link, Ticket
from loramux.gateway.types import BaseState
from loramux.gateway.wire import ADMIT_SECONDS, PING_SECONDS, Fleet, Greeting, Peer, PeerLost, Status, Trial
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
        self.links: dict[str, Link] = {}  # by session
        self.stats: dict[str, EngineStats] = {}  # by session, for the replicas that report to this gateway
        self._fleet = fleet
        self._observe = observe
        self._closed = False

    @property
    def state(self) -> BaseState:
        if self.links:
            return "ready"
        return "loading" if self.info is None else "unavailable"

    def check(self, version: Version | None) -> None:
        """Raise unless some replica can run this version, or the bare base."""
        if not self.links:
            why = "is still loading" if self.info is None else "has no replica running just now"
            raise Unavailable(f"Base `{self.base}` {why}. Try again shortly.")
        if version is None or any(
            link.info.fingerprint == version.base_fingerprint for link in self.links.values()
        ):
            return
        now = next(iter(self.links.values())).info
        raise BaseChanged(
            f"`{version.name}@{version.version}` was uploaded when base `{self.base}` was "
            f"{version.base_model} (weights {version.base_fingerprint[:16]}), and it is now {now.model} "
            f"(weights {now.fingerprint[:16]}). Upload an adapter for the new weights, or restore the old."
        )

    def submit(self, ticket: Ticket) -> bool:
        """Give the job to a replica that it has not been to, and say whether there was one."""
        links = [
            link
            for link in self.links.values()
            if ticket.fingerprint in (None, link.info.fingerprint) and link.replica not in ticket.tried
        ]
        if links:
            (links[0] if len(links) == 1 else _choose(links, ticket)).submit(ticket)
        return bool(links)

    def forget(self, tenant_id: str, digest: str | None) -> None:
        for link in self.links.values():
            link.forget(tenant_id, digest)

    async def admit(self, trial: Trial) -> Candidate:
        """Raises the engine's verdict, or `PeerLost` if it gave none."""
        self.check(None)
        try:
            async with asyncio.timeout(ADMIT_SECONDS):
                return await self._fleet.admit(trial)
        except TimeoutError:
            raise PeerLost from None

    def greet(self, greeting: Greeting) -> bool:
        if self._closed:
            return False
        for earlier in [link for link in self.links.values() if link.replica == greeting.replica]:
            self._lose(earlier)
        self.links[greeting.session] = Link(greeting, self._hear)
        self.info = greeting.info
        log.info("replica_found", extra={"base": self.base, "replica": greeting.replica})
        return True

    def deliver(self, session: str, payload: bytes) -> bool:
        link = self.links.get(session)
        if link is None:
            return False
        events: list[Event] = pickle.loads(payload)
        for event in events:
            if isinstance(event, Delta):
                if ticket := link.tickets.get(event.job):
                    ticket.add(event)
            elif ticket := link.take(event.job):
                if isinstance(event, Done):
                    ticket.end(event)
                elif isinstance(event.error, Cancelled):  # Not by us, so the replica is stopping.
                    self._retry(ticket, self._stopped())
                elif isinstance(event.error, Unavailable):
                    self._retry(ticket, event.error)
                else:
                    ticket.end(event.error)
        return True

    async def maintain(self, gateway_id: str, gateway: Peer) -> None:
        """Ping the replicas, and look for new ones."""
        next_ping = next_search = 0.0
        while True:
            now = time.monotonic()
            settled = any(not link.draining for link in self.links.values())
            if now >= next_search or not settled:
                self._fleet.connect(gateway_id, gateway, list(self.links))
                next_search = now + _RESCAN_SECONDS
            if now >= next_ping:
                for link in self.links.values():
                    link.ping()
                next_ping = now + PING_SECONDS * 0.9  # Sleeps can end a little early.
            await asyncio.sleep(PING_SECONDS if settled else _SEARCH_SECONDS)

    async def close(self) -> None:
        self._closed = True
        links, self.links = list(self.links.values()), {}
        for link in links:
            for ticket in link.close():
                ticket.end(Unavailable("The server is shutting down. Try again shortly."))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                goodbyes = (link.peer.call("leave", link.session) for link in links)
                await asyncio.gather(*goodbyes, return_exceptions=True)

    def _hear(self, link: Link, status: Status | None, pinged: bool) -> None:
        if status is None:
            self._lose(link)
            return
        link.draining = status.draining
        if status.stats is not None:
            self._observe(self.base, status.stats)
            self.stats[link.session] = status.stats
        elif pinged:
            self.stats.pop(link.session, None)

    def _lose(self, link: Link) -> None:
        del self.links[link.session]
        self.stats.pop(link.session, None)
        tickets = link.close()
        log.log(
            logging.INFO if link.draining and not tickets else logging.WARNING,
            "replica_lost",
            extra={"base": self.base, "replica": link.replica, "requests": len(tickets)},
        )
        for ticket in tickets:
            self._retry(ticket, self._stopped())

    def _retry(self, ticket: Ticket, error: LoramuxError) -> None:
        # Once a token has gone out, a second attempt could contradict it.
        if not ticket.streamed and len(ticket.tried) < _MAX_ATTEMPTS:
            ticket.prepare_retry()
            if self.submit(ticket):
                return
        ticket.end(error)

    def _stopped(self) -> Unavailable:
        return Unavailable(f"The replica of `{self.base}` that had this request stopped. Try again.")


def _choose(links: list[Link], ticket: Ticket) -> Link:
    """The replica where the adapter's weights and prefixes are usually warm, unless another is less busy."""
    links = [link for link in links if not link.draining] or links
    idlest = min(links, key=lambda link: len(link.tickets))
    # Rendezvous hashing. A tuple of integers hashes alike in every process, so all gateways agree.
    key = zlib.crc32((ticket.job.digest or ticket.job.tenant).encode())
    usual = max(links, key=lambda link: hash((zlib.crc32(link.replica.encode()), key)))
    return usual if len(usual.tickets) <= 1.25 * len(idlest.tickets) + 1 else idlest

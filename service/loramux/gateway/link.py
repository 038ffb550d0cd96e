"""A gateway's session with one engine replica, and the jobs that are out on it."""

import asyncio
import dataclasses
import pickle
import time
from collections.abc import Callable

from loramux.errors import InvalidInput, LoramuxError
from loramux.gateway.wire import SILENCE_SECONDS, Envelope, Greeting, PeerLost, Status
from loramux.jobs import Delta, Done, Job

_ENVELOPE_BYTES = 16 << 20
# Each call to a replica takes CPU time from its engine. So while several jobs are running, the next envelope is
# sent no sooner than this after the last. A lone caller's jobs are never delayed.
_BUSY_SECONDS = 0.005


class Ticket:
    """A job from the time it is admitted until it has an outcome."""

    __slots__ = (
        "_waiter",
        "deadline",
        "deltas",
        "fingerprint",
        "job",
        "link",
        "outcome",
        "payload",
        "streamed",
        "tried",
    )

    def __init__(self, job: Job, fingerprint: str | None, deadline: float) -> None:
        self.job = job
        self.fingerprint = fingerprint  # of the base weights that its adapter needs
        self.deadline = deadline  # on the monotonic clock
        # Pickled alone, so that a job that cannot be does not fail those that share its envelope.
        try:
            self.payload = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
        except RecursionError:
            raise InvalidInput("The request is nested too deeply.") from None
        self.link: Link | None = None
        self.tried: tuple[str, ...] = ()  # replicas
        self.deltas: list[Delta] = []  # not yet taken by the caller
        self.streamed = 0
        self.outcome: Done | LoramuxError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def prepare_retry(self) -> None:
        job = dataclasses.replace(self.job, timeout=max(self.deadline - time.monotonic(), 1e-3))
        self.payload = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)

    def add(self, delta: Delta) -> None:
        self.deltas.append(delta)
        self.streamed += 1
        self._wake()

    def end(self, outcome: Done | LoramuxError) -> None:
        """Settle it, unless it is settled. A replica that still has the job is told to drop it."""
        if self.outcome is None:
            self.outcome = outcome
            if self.link is not None:
                self.link.withdraw(self)
            self._wake()

    async def wait(self) -> None:
        """Return once there are deltas or an outcome."""
        if not self.deltas and self.outcome is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Link:
    def __init__(self, greeting: Greeting, on_status: Callable[["Link", Status | None, bool], None]) -> None:
        """`on_status` hears each reply and whether it answers a ping. A status of None ends the session."""
        self.replica = greeting.replica
        self.session = greeting.session
        self.peer = greeting.peer
        self.info = greeting.info
        self.draining = False
        self.tickets: dict[str, Ticket] = {}
        self._unsent: dict[str, Ticket] = {}
        self._next = Envelope()
        self._due = asyncio.Event()
        self._on_status = on_status
        self._sender = asyncio.create_task(self._send())

    def submit(self, ticket: Ticket) -> None:
        ticket.link = self
        ticket.tried += (self.replica,)
        self.tickets[ticket.job.id] = self._unsent[ticket.job.id] = ticket
        self._due.set()

    def take(self, job_id: str) -> Ticket | None:
        """Remove a job that the replica has finished with."""
        ticket = self.tickets.pop(job_id, None)
        if ticket is not None:
            ticket.link = None
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        self.take(ticket.job.id)
        if self._unsent.pop(ticket.job.id, None) is None:
            self._next.cancels.append(ticket.job.id)
            self._due.set()

    def forget(self, tenant_id: str, digest: str | None) -> None:
        self._next.forgets.append((tenant_id, digest))
        self._due.set()

    def ping(self) -> None:
        self._next.ping = True
        self._due.set()

    def close(self) -> list[Ticket]:
        """Stop sending, and hand back the jobs that have no outcome."""
        self._sender.cancel()
        self._unsent.clear()
        return [ticket for job_id in list(self.tickets) if (ticket := self.take(job_id))]

    async def _send(self) -> None:
        while True:
            await self._due.wait()
            envelope = self._seal()
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    status = await self.peer.call("post", self.session, envelope)
            except (PeerLost, TimeoutError):
                status = None
            self._on_status(self, status, envelope.ping)
            if status is None:
                return
            if len(envelope.jobs) > 1 or len(self.tickets) > 4:
                await asyncio.sleep(_BUSY_SECONDS)

    def _seal(self) -> Envelope:
        envelope, self._next = self._next, Envelope()
        size = 0
        for job_id in list(self._unsent):
            if size > _ENVELOPE_BYTES:
                return envelope
            envelope.jobs.append(self._unsent.pop(job_id).payload)
            size += len(envelope.jobs[-1])
        self._due.clear()
        return envelope

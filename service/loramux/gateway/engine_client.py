"""A gateway's client for one engine replica: sends it jobs in batches, and tracks those without an outcome."""

import asyncio
import dataclasses
import pickle
import time
from collections import Counter
from collections.abc import Callable

from loramux.errors import DeadlineExceeded, InvalidInput, LoramuxError
from loramux.estimates import expected_tokens
from loramux.gateway.messages import SILENCE_SECONDS, Envelope, Greeting, PeerLost, ReplicaStatus
from loramux.gateway.router import ReplicaLoad
from loramux.jobs import Delta, Done, Failed, Job

_ENVELOPE_BYTES = 1 << 20  # and one more job. Every tenant waits for the envelope under way.
# Each call to a replica takes CPU time from its engine. So while several jobs are running, the next envelope is
# sent no sooner than this after the last. A lone caller's jobs are never delayed.
_BUSY_SECONDS = 0.005

Charge = Callable[[Done | Failed], None]  # takes what a job used


class PendingJob:
    """A job from the time it is admitted until it has an outcome. Iterating gives its tokens as they come."""

    __slots__ = (
        "_waiter",
        "charge",
        "client",
        "deadline",
        "deltas",
        "fingerprint",
        "job",
        "outcome",
        "payload",
        "streamed",
        "tokens",
        "tried",
    )

    def __init__(self, job: Job, fingerprint: str | None, deadline: float, charge: Charge) -> None:
        self.charge = charge
        self.job = job
        self.fingerprint = fingerprint  # of the base weights that its adapter needs
        self.deadline = deadline  # on the monotonic clock
        # Pickled alone, so that a job that cannot be pickled fails no other job in its envelope.
        try:
            self.payload = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)
        except RecursionError:
            raise InvalidInput("The request is nested too deeply.") from None
        self.tokens = expected_tokens(job)
        self.client: EngineClient | None = None
        self.tried: tuple[str, ...] = ()  # replicas
        self.deltas: list[Delta] = []  # not yet taken by the caller
        self.streamed = 0
        self.outcome: Done | LoramuxError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def renew_timeout(self) -> None:
        job = dataclasses.replace(self.job, timeout=max(self.deadline - time.monotonic(), 1e-3))
        self.payload = pickle.dumps(job, pickle.HIGHEST_PROTOCOL)

    def add(self, delta: Delta) -> None:
        self.deltas.append(delta)
        self.streamed += 1
        self._wake()

    def end(self, outcome: Done | LoramuxError) -> None:
        """Set the outcome, unless there is one. A replica that still has the job is told to drop it."""
        if self.outcome is None:
            self.outcome = outcome
            if self.client is not None:
                self.client.withdraw(self)
            self._wake()

    def expire(self) -> None:
        self.end(DeadlineExceeded(f"The request did not finish within {self.job.timeout:.3g} seconds."))

    async def wait(self) -> None:
        """Return once there are deltas or an outcome."""
        if not self.deltas and self.outcome is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def __aiter__(self) -> "PendingJob":
        return self

    async def __anext__(self) -> list[Delta]:
        await self.wait()
        if self.deltas:
            deltas, self.deltas = self.deltas, []
            return deltas
        if isinstance(self.outcome, LoramuxError):
            raise self.outcome
        raise StopAsyncIteration

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class EngineClient:
    def __init__(
        self, greeting: Greeting, on_status: Callable[["EngineClient", ReplicaStatus | None, bool], None]
    ) -> None:
        """`on_status` gets each reply, and whether it answers a ping. None means that the session has ended."""
        self.replica = greeting.replica
        self.session = greeting.session
        self.peer = greeting.peer
        self.info = greeting.info
        self.draining = False
        self.load = ReplicaLoad(greeting.replica)
        self.jobs: dict[str, PendingJob] = {}
        self.charges: dict[str, Charge] = {}  # of the jobs that were sent, withdrawn ones too, until they end
        self._unsent: dict[str, PendingJob] = {}
        self._next = Envelope()
        self._due = asyncio.Event()
        self._on_status = on_status
        self._sender = asyncio.create_task(self._send())

    def submit(self, pending: PendingJob, chat_turn: int | None = None) -> None:
        if chat_turn is not None:
            self._next.chat_turns.append(chat_turn)
        self.load.add(pending.job, pending.tokens)
        pending.client = self
        pending.tried += (self.replica,)
        self.jobs[pending.job.id] = self._unsent[pending.job.id] = pending
        self._due.set()

    def take(self, job_id: str) -> PendingJob | None:
        """Remove a job that the replica has finished with."""
        pending = self.jobs.pop(job_id, None)
        if pending is not None:
            pending.client = None
            self.load.add(pending.job, -pending.tokens)
        return pending

    def withdraw(self, pending: PendingJob) -> None:
        self.take(pending.job.id)
        if self._unsent.pop(pending.job.id, None) is None:
            self._next.cancels.append(pending.job.id)
            self._due.set()

    def forget(self, tenant_id: str, digest: str | None) -> None:
        self._next.forgets.append((tenant_id, digest))
        self._due.set()

    def ping(self) -> None:
        self._next.ping = True
        self._due.set()

    def close(self) -> list[PendingJob]:
        """Stop sending, and hand back the jobs that have no outcome."""
        self._sender.cancel()
        self._unsent.clear()
        return [pending for job_id in list(self.jobs) if (pending := self.take(job_id))]

    async def _send(self) -> None:
        while True:
            await self._due.wait()
            envelope = self._next_envelope()
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    status = await self.peer.call("post", self.session, envelope)
            except (PeerLost, TimeoutError):
                status = None
            self._on_status(self, status, envelope.ping)
            if status is None:
                return
            if len(envelope.jobs) > 1 or len(self.jobs) > 4:
                await asyncio.sleep(_BUSY_SECONDS)

    def _next_envelope(self) -> Envelope:
        envelope, self._next = self._next, Envelope()
        envelope.tokens, size = self.load.own, 0
        for job_id in self._in_fair_order():
            if size > _ENVELOPE_BYTES:
                return envelope
            pending = self._unsent.pop(job_id)
            self.charges[job_id] = pending.charge
            envelope.jobs.append(pending.payload)
            size += len(envelope.jobs[-1])
        self._due.clear()
        return envelope

    def _in_fair_order(self) -> list[str]:
        """By the bytes that its tenant has unsent up to each job, so that large jobs hold up only their own tenant."""
        by_tenant, place = Counter[str](), {}
        for job_id, pending in self._unsent.items():
            by_tenant[pending.job.tenant] += len(pending.payload)
            place[job_id] = by_tenant[pending.job.tenant]
        return sorted(place, key=place.__getitem__)

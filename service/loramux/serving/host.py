"""An engine as gateways see it: the replica's half of `loramux.gateway.messages`. Imports no Ray."""

import asyncio
import contextlib
import dataclasses
import logging
import pickle
import secrets
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from loramux.errors import BaseChanged, LoramuxError, TooLarge, Unavailable
from loramux.gateway.messages import (
    PING_SECONDS,
    SILENCE_SECONDS,
    BlendCheck,
    Check,
    Envelope,
    Greeting,
    Peer,
    PeerLost,
    ReplicaStatus,
    UploadCheck,
)
from loramux.jobs import AdapterReport, BaseInfo, Delta, EngineStats, Event, Failed, Job
from loramux.serving.other_base import refuse_other_base
from loramux.store.adapter_store import AdapterStore
from loramux.store.releases import Candidate

log = logging.getLogger(__name__)

COALESCE_SECONDS = 0.04  # after a stream's first token, its tokens are batched for up to this long
_LEAST_LOAD = 0.001
_GREETING_SECONDS = 3.0  # how long a gateway may take to receive a new session's greeting


class Engine(Protocol):
    """What `loramux.engine.engine.Engine` offers, and a stand-in must."""

    @property
    def info(self) -> BaseInfo: ...
    def submit(self, job: Job, emit: Any) -> None: ...
    def cancel(self, job_id: str) -> None: ...
    def admit(
        self, source: Path, destination: Path, task: str | None, labels: list[str] | None
    ) -> AdapterReport: ...
    def blend(self, sources: Mapping[str, tuple[Path, float]], destination: Path) -> list[str]: ...
    def forget(self, tenant_id: str, digest: str | None) -> None: ...
    def take_stats(self) -> EngineStats: ...
    def check_health(self) -> None: ...
    def close(self) -> None: ...


class _Session:
    """One gateway, and the events on their way to it."""

    def __init__(self, gateway_id: str, peer: Peer) -> None:
        self.id = secrets.token_hex(8)
        self.gateway_id = gateway_id
        self.peer = peer
        self.opened_at = self.heard_at = time.monotonic()
        self.jobs: dict[str, bool] = {}  # for each unfinished job, whether it has sent a token
        self.tokens = 0
        self.others_chat_turns: list[int] = []  # since its last envelope
        self.events: list[Event] = []
        self.sending = False
        self.due = asyncio.Event()
        self.timer: asyncio.TimerHandle | None = None
        self.sender: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self.emit = self._emit  # One object, so that the engine calls it once a step.

    def _emit(self, events: list[Event]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.add, events)

    def add(self, events: list[Event]) -> None:
        for event in events:
            begun = self.jobs.get(event.job)
            if begun is None:
                continue  # The session has ended.
            self.events.append(event)
            if not isinstance(event, Delta):
                del self.jobs[event.job]
                self.due.set()
            elif not begun:
                self.jobs[event.job] = True
                self.due.set()
        if self.events and self.timer is None and not self.due.is_set():
            self.timer = self._loop.call_later(COALESCE_SECONDS, self.due.set)

    def take(self) -> list[Event]:
        if self.timer is not None:
            self.timer.cancel()
        self.due.clear()
        events, self.events, self.timer = self.events, [], None
        return events


class EngineHost:
    """Every method runs on one event loop."""

    def __init__(
        self,
        base: str,
        replica: str,
        engine: Engine,
        adapter_store: AdapterStore,
        peer: Peer,
        scales_to_zero: bool,
    ) -> None:
        """`peer` is how gateways reach `post` and `leave`."""
        self._base = base
        self._replica = replica
        self._engine = engine
        self._adapter_store = adapter_store
        self._peer = peer
        self._sessions: dict[str, _Session] = {}  # oldest first
        self._scales_to_zero = scales_to_zero
        self._draining = False
        self._checks = 0  # under way
        self._used = True  # since `take_load` was last called
        self._check_threads = ThreadPoolExecutor(2, "check")
        self._watchdog = asyncio.create_task(self._watch())

    def take_load(self) -> float:
        """Jobs and checks, waiting or running. It is 0 only if there have been none since the last call."""
        used, self._used = self._used, False
        return (
            self._checks + sum(len(session.jobs) for session in self._sessions.values()) or used * _LEAST_LOAD
        )

    def connect(self, gateway_id: str, gateway: Peer, known: Collection[str]) -> None:
        for session in [each for each in self._sessions.values() if each.gateway_id == gateway_id]:
            if session.id in known or time.monotonic() - session.opened_at < _GREETING_SECONDS:
                return
            self.leave(session.id)
        if self._healthy() and not self._draining:
            session = _Session(gateway_id, gateway)
            session.sender = asyncio.create_task(self._send(session))
            self._sessions[session.id] = session

    def post(self, session_id: str, envelope: Envelope) -> ReplicaStatus | None:
        """None tells the gateway that its session is over."""
        session = self._sessions.get(session_id)
        if session is None:
            return None
        session.heard_at = time.monotonic()
        for job_id in envelope.cancels:  # first, because they make room
            if job_id in session.jobs:
                self._engine.cancel(job_id)  # Its `Failed` still goes back, to say what it used.
        for payload in envelope.jobs:
            self._submit(session, pickle.loads(payload))
        for tenant_id, digest in envelope.forgets:
            self._engine.forget(tenant_id, digest)
        reports = envelope.ping and session is next(iter(self._sessions.values()))
        others = [each for each in self._sessions.values() if each is not session]
        for other in others:
            other.others_chat_turns += envelope.chat_turns
        session.tokens, turns, session.others_chat_turns = envelope.tokens, session.others_chat_turns, []
        stats = self._engine.take_stats() if reports else None
        return ReplicaStatus(self._draining, stats, sum(other.tokens for other in others), turns)

    def leave(self, session_id: str) -> None:
        session = self._sessions.pop(session_id, None)
        if session is None:
            return
        if session.sender is not None:
            session.sender.cancel()
        jobs, session.jobs = session.jobs, {}
        for job_id in jobs:
            self._engine.cancel(job_id)

    async def admit(self, check: Check) -> Candidate:
        self._checks += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._check_threads, self._try, check)
        except LoramuxError:
            raise
        except Exception:
            log.exception("trial_failed", extra={"base": self._base})
            raise LoramuxError(
                "The server failed while checking the adapter. Its log has the cause."
            ) from None
        finally:
            self._checks, self._used = self._checks - 1, True

    def check_health(self) -> None:
        self._engine.check_health()

    async def close(self, drain_seconds: float) -> None:
        """Stop once the jobs are done and gateways have had time to turn to another replica."""
        self._draining = True
        started = time.monotonic()
        while self._sessions and (waited := time.monotonic() - started) < drain_seconds:
            busy = any(each.jobs or each.events or each.sending for each in self._sessions.values())
            if not busy and waited > 3 * PING_SECONDS:
                break
            await asyncio.sleep(0.05)
        self._watchdog.cancel()
        for session_id in list(self._sessions):
            self.leave(session_id)
        self._check_threads.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._engine.close)

    def _submit(self, session: _Session, job: Job) -> None:
        session.jobs[job.id], self._used = False, True
        try:
            self._engine.submit(job, session.emit)
        except LoramuxError as error:
            session.add([Failed(job.id, error)])
        except Exception:
            log.exception("submit_failed", extra={"base": self._base})
            session.add([_internal_failure(job.id)])

    def _try(self, check: Check) -> Candidate:
        return self._try_blend(check) if isinstance(check, BlendCheck) else self._try_upload(check)

    def _try_upload(self, check: UploadCheck) -> Candidate:
        with (
            self._adapter_store.staged(check.blob_id, check.staged_digest) as source,
            self._adapter_store.scratch.folder() as checked,
        ):
            report = self._engine.admit(source, checked, check.task, check.labels)
            if not check.allow_other_base:
                refuse_other_base(checked, self._engine.info)
            digest, size_bytes = self._adapter_store.put_version(check.tenant_id, check.blob_id, checked)
        return Candidate(check.blob_id, digest, size_bytes, report, self._engine.info)

    def _try_blend(self, check: BlendCheck) -> Candidate:
        scratch = self._adapter_store.scratch
        with scratch.folder() as blended, scratch.folder() as checked:
            notices = self._blend(check, blended)
            if (size := sum(file.stat().st_size for file in blended.rglob("*.*"))) > check.max_bytes:
                raise TooLarge(
                    f"The blend takes {size} bytes in float32, and the limit is {check.max_bytes}."
                )
            report = self._engine.admit(blended, checked, None, None)
            digest, size_bytes = self._adapter_store.put_version(check.tenant_id, check.blob_id, checked)
        report = dataclasses.replace(report, notices=(*notices, *report.notices))
        weights = {source.name: source.weight for source in check.sources}
        return Candidate(check.blob_id, digest, size_bytes, report, self._engine.info, weights)

    def _blend(self, check: BlendCheck, destination: Path) -> list[str]:
        with contextlib.ExitStack() as stack:
            folders = {}
            for source in check.sources:
                # While a base is being replaced, its replicas differ.
                if source.version.base_fingerprint != self._engine.info.fingerprint:
                    raise BaseChanged(
                        f"`{source.name}` was uploaded for other weights of base `{self._base}`."
                    )
                try:
                    fetching = self._adapter_store.fetch(check.tenant_id, source.version.digest)
                    folders[source.name] = stack.enter_context(fetching), source.weight
                except Unavailable as error:
                    raise Unavailable(f"`{source.name}` cannot be read. {error}") from error
            return self._engine.blend(folders, destination)

    async def _send(self, session: _Session) -> None:
        greeting = Greeting(
            self._base, self._replica, session.id, self._peer, self._engine.info, self._scales_to_zero
        )
        try:
            wanted = await _call(session.peer, "greet", greeting)
            while wanted:
                session.sending = False
                await session.due.wait()
                session.sending = True
                wanted = await _call(session.peer, "deliver", self._base, session.id, _pickle(session.take()))
        finally:
            self.leave(session.id)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            healthy = self._healthy()
            for session in list(self._sessions.values()):
                if not healthy or time.monotonic() - session.heard_at > SILENCE_SECONDS:
                    reason = "the gateway is silent" if healthy else "the engine is unhealthy"
                    log.error("session_dropped", extra={"base": self._base, "reason": reason})
                    self.leave(session.id)

    def _healthy(self) -> bool:
        try:
            self._engine.check_health()
        except Exception:
            return False
        return True


async def _call(peer: Peer, method: str, *arguments: Any) -> bool:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await peer.call(method, *arguments)
    except (PeerLost, TimeoutError):
        return False


def _pickle(events: list[Event]) -> bytes:
    try:
        return pickle.dumps(events, pickle.HIGHEST_PROTOCOL)
    except Exception:
        log.exception("event_not_sendable")
    for index, event in enumerate(events):
        try:
            pickle.dumps(event, pickle.HIGHEST_PROTOCOL)
        except Exception:
            events[index] = _internal_failure(event.job)
    return pickle.dumps(events, pickle.HIGHEST_PROTOCOL)


def _internal_failure(job_id: str) -> Failed:
    return Failed(job_id, LoramuxError("The server failed while answering. Its log has the cause."))

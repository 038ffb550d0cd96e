"""A request's life on the gateway: admitted once, ended once, counted once."""

import asyncio
import itertools
import logging
import secrets
import time
from collections import Counter
from types import TracebackType
from typing import Self

from loramux.config import Config
from loramux.errors import (
    Cancelled,
    DeadlineExceeded,
    InvalidInput,
    LoramuxError,
    TooLarge,
    Unauthenticated,
    Unavailable,
)
from loramux.gateway.directory import Directory
from loramux.gateway.link import Ticket
from loramux.gateway.metrics import Metrics, Sample
from loramux.gateway.routing import Route, Router
from loramux.gateway.throttle import Throttle
from loramux.gateway.types import Answer, Caller, InferenceRequest
from loramux.jobs import Delta, Done, Job
from loramux.logs import Repeats
from loramux.store.records import Tenant, Version

log = logging.getLogger(__name__)


class Inference:
    """What all requests share."""

    def __init__(self, config: Config, directory: Directory, router: Router, metrics: Metrics) -> None:
        self.config = config
        self.directory = directory
        self.router = router
        self.metrics = metrics
        self.throttle = Throttle(config.tenant_defaults, config.limits.max_pending_bytes)
        self.warnings = Repeats()  # asked first, because making a log record costs as much as a refusal
        self.admitted: Counter[int] = (
            Counter()
        )  # requests under way, by the revision that they were routed on
        self.job_ids = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())
        directory.removal_listeners.append(self._forget)

    @property
    def oldest_revision(self) -> int:
        """No request here needs anything that the catalog had dropped by this revision."""
        return min(self.admitted, default=self.directory.revision)

    def _forget(self, tenant: Tenant, version: Version | None) -> None:
        if version is None:
            self.throttle.forget(tenant.id)


class Call:
    """One request."""

    __slots__ = ("_caller", "_held", "_request", "_route", "_shared", "_started", "_ticket", "_timer")

    def __init__(self, shared: Inference, caller: Caller | None, request: InferenceRequest) -> None:
        self._shared = shared
        self._caller = caller
        self._request = request
        self._started = time.monotonic()
        self._route: Route | None = None
        self._ticket: Ticket | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._held = (0, 0)  # the catalog's revision at admission, and bytes of input

    @property
    def model(self) -> str:
        """What is answering: "bert" or "intent@3"."""
        assert self._route is not None
        return self._route.model

    @property
    def answer(self) -> Answer:
        """The whole result, once the request has ended."""
        done = self._ticket and self._ticket.outcome
        if isinstance(done, LoramuxError):
            raise done
        assert isinstance(done, Done), "the request has not ended"
        return Answer(
            self.model,
            done.results,
            done.prompt_tokens,
            done.generated_tokens,
            done.queue_seconds,
            done.compute_seconds,
        )

    async def run(self) -> Answer:
        await self._begin(stream=False)
        self._finish(None)
        return self.answer

    def refuse(self, error: BaseException) -> None:
        if self._caller is not None and self._caller.tenant is not None:
            try:
                self._route = self._shared.router.resolve(self._caller.tenant, self._request.model)
            except LoramuxError:
                self._route = None
        self._record(error)

    async def _begin(self, stream: bool) -> None:
        """Admit the request and wait for its first news. If that is bad, finish it and raise."""
        try:
            ticket = self._admit(stream)
            await ticket.wait()
            if isinstance(ticket.outcome, LoramuxError) and not ticket.deltas:
                raise ticket.outcome
        except BaseException as error:
            self._finish(error)
            raise

    def _admit(self, stream: bool) -> Ticket:
        shared, request, limits = self._shared, self._request, self._shared.config.limits
        assert self._caller is not None
        # Looked up again, since it may have changed or gone while the body was being read.
        tenant = shared.directory.tenants.get(self._caller.tenant_for("infer").id)
        if tenant is None:
            raise Unauthenticated("The key's tenant has been deleted.")
        route = self._route = shared.router.resolve(tenant, request.model)
        if not request.inputs:
            raise InvalidInput("There are no inputs. Send at least one.")
        if len(request.inputs) > limits.max_inputs:
            raise TooLarge(f"There are {len(request.inputs)} inputs, and the limit is {limits.max_inputs}.")
        timeout = limits.default_timeout_seconds if request.timeout is None else request.timeout
        timeout = min(timeout, limits.max_timeout_seconds)
        if not timeout > 0:
            raise DeadlineExceeded("The deadline had passed before the request was admitted.")
        route.pool.check(route.version)

        digest, fingerprint = (
            (route.version.digest, route.version.base_fingerprint) if route.version else (None, None)
        )
        weight = tenant.limits.weight or shared.config.tenant_defaults.weight
        job = Job(
            next(shared.job_ids),
            tenant.id,
            request.task,
            request.inputs,
            request.parameters,
            digest,
            weight,
            timeout,
            stream,
        )
        ticket = Ticket(job, fingerprint, self._started + timeout)
        shared.throttle.acquire(tenant, len(ticket.payload))
        self._ticket, self._held = ticket, (shared.directory.revision, len(ticket.payload))
        shared.admitted[shared.directory.revision] += 1
        # The engine keeps the deadline too. This covers the times when it cannot.
        self._timer = asyncio.get_running_loop().call_later(timeout, _expire, ticket)
        route.pool.submit(ticket)
        return ticket

    def _finish(self, error: BaseException | None) -> None:
        """Give back what admission took. `error` is what the protocol's own code raised, if anything."""
        ticket, shared = self._ticket, self._shared
        if ticket is not None and self._timer is not None:
            self._timer.cancel()
            if isinstance(ticket.outcome, LoramuxError):
                error = ticket.outcome
            elif ticket.outcome is None:
                # A gRPC deadline reaches us as a cancellation, a moment before our own timer.
                late = time.monotonic() > ticket.deadline - 0.005
                error = (
                    error if isinstance(error, LoramuxError) else (DeadlineExceeded if late else Cancelled)()
                )
                ticket.end(error)
            elif not ticket.deltas:
                error = None  # The caller had all of it.
            revision, size_bytes = self._held
            shared.throttle.release(ticket.job.tenant, size_bytes)
            shared.admitted[revision] -= 1
            if not shared.admitted[revision]:
                del shared.admitted[revision]
        self._record(error)

    def _record(self, error: BaseException | None) -> None:
        request, route, ticket = self._request, self._route, self._ticket
        status = _status(error)
        sample = Sample(
            tenant=self._caller.tenant if self._caller else None,
            base=route.pool.base if route else "",
            version=route.version if route else None,
            task=request.task,
            protocol=request.protocol,
            status=status,
            seconds=time.monotonic() - self._started,
            admitted=ticket is not None,
            done=ticket.outcome if ticket and isinstance(ticket.outcome, Done) else None,
            streamed=ticket.streamed if ticket else 0,
        )
        self._shared.metrics.record(sample)
        if error is not None or self._shared.config.access_log:
            self._log(sample, error, request.request_id)

    def _log(self, sample: Sample, error: BaseException | None, request_id: str) -> None:
        unexpected = sample.status == LoramuxError.code
        fault = unexpected or isinstance(error, Unavailable)
        skipped = {} if error is None or fault else self._shared.warnings.allow()
        if skipped is None:
            return
        # The error's message and an unknown model's name stay out: both can hold the caller's text.
        fields = {
            "request_id": request_id[:128],
            "tenant": sample.tenant.name if sample.tenant else None,
            "actor": self._caller.actor if self._caller else None,
            "model": self._route.model if self._route else None,
            "task": sample.task,
            "protocol": sample.protocol,
            "status": sample.status,
            "seconds": round(sample.seconds, 4),
        }
        if error is None:
            log.info("request", extra=fields)
        elif unexpected:
            log.error("request", extra=fields, exc_info=error)
        elif fault:
            log.error("request", extra=fields)
        else:
            log.warning("request", extra=fields | skipped)


class Stream(Call):
    """A request whose tokens are given as they come. `Gateway.stream` shows its use."""

    __slots__ = ()

    async def __aenter__(self) -> Self:
        await self._begin(stream=True)
        return self

    async def __aexit__(
        self, _type: object, error: BaseException | None, _trace: TracebackType | None
    ) -> None:
        self._finish(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        ticket = self._ticket
        assert ticket is not None, "enter the stream first"
        await ticket.wait()
        if ticket.deltas:
            deltas, ticket.deltas = ticket.deltas, []
            return deltas
        if isinstance(ticket.outcome, LoramuxError):
            raise ticket.outcome
        raise StopAsyncIteration


def _expire(ticket: Ticket) -> None:
    ticket.end(DeadlineExceeded(f"The request did not finish within {ticket.job.timeout:.3g} seconds."))


def _status(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, LoramuxError):
        return error.code
    caller_left = isinstance(error, ConnectionError) or not isinstance(error, Exception)
    return Cancelled.code if caller_left else LoramuxError.code

"""What the gateway decides about a request, in order: whose it is, what answers it, and whether there is room.

Every protocol comes through here. A request is admitted once, ended once and counted once.
"""

import asyncio
import contextlib
import hmac
import itertools
import logging
import random
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field

from loramux import errors
from loramux.config import Config
from loramux.errors import LoramuxError
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.engine_client import PendingJob
from loramux.gateway.keys import bearer_secret, hash_secret
from loramux.gateway.meter import Meter
from loramux.gateway.metrics import Metrics, Sample
from loramux.gateway.names import quoted
from loramux.gateway.pool import EnginePool
from loramux.gateway.shadows import Shadows
from loramux.gateway.throttle import Throttle
from loramux.gateway.tracing import Tracer
from loramux.gateway.types import TENANT_SCOPES, Answer, Caller, InferenceRequest
from loramux.jobs import Background, Delta, Done, Failed, Job
from loramux.logs import Repeats
from loramux.store.records import DEFAULT_TENANT, Adapter, Tenant, Version

log = logging.getLogger(__name__)


@dataclass(slots=True)
class RequestState:
    """A request, and what has been decided about it so far. Iterating gives a stream's tokens."""

    caller: Caller | None
    request: InferenceRequest
    started: float = field(default_factory=time.monotonic)
    # Set when the model's name is resolved.
    model: str = ""  # what answers: "bert" or "intent@3"
    base: str = ""
    version: Version | None = None
    adapter: Adapter | None = None  # if its traffic chose the version
    pending: PendingJob | None = None  # set when it is admitted
    submitted: float = 0.0  # when it was admitted

    @property
    def answer(self) -> Answer:
        """The whole result, once the job has ended."""
        done = self.pending and self.pending.outcome
        if isinstance(done, LoramuxError):
            raise done
        assert isinstance(done, Done), "the job has not ended"
        return Answer(
            self.model,
            done.results,
            done.prompt_tokens,
            done.generated_tokens,
            done.queue_seconds,
            done.compute_seconds,
            done.cached_tokens,
        )

    def __aiter__(self) -> AsyncIterator[list[Delta]]:
        assert self.pending is not None
        return self.pending


class Inference:
    def __init__(
        self,
        config: Config,
        cache: CatalogCache,
        pools: Mapping[str, EnginePool],
        metrics: Metrics,
        meter: Meter,
        tracer: Tracer | None,
    ) -> None:
        self._config = config
        self._cache = cache
        self._pools = pools
        self._metrics = metrics
        self._meter = meter
        self._tracer = tracer
        self._shadows = Shadows(self.run_in_background, cache, pools, meter)
        self._admin_hash = hash_secret(config.admin_key.get_secret_value()) if config.admin_key else None
        self.throttle = Throttle(config.tenant_defaults, config.limits.max_pending_bytes)
        self._running: Counter[int] = Counter()  # requests, by the catalog's revision at their admission
        self._job_ids = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())
        self._warnings = Repeats()  # asked before logging, because a log record costs as much as a refusal
        cache.removal_listeners.append(self._forget)

    def authenticate(self, authorization: str | None) -> Caller:
        """Say who sent this `Authorization` value ("Bearer KEY"). Asks no database."""
        self._cache.check_fresh()
        if self._admin_hash is None:
            tenant = self._cache.tenants_by_name.get(DEFAULT_TENANT)
            if tenant is None:
                raise errors.Unavailable(
                    f"Tenant `{DEFAULT_TENANT}` was deleted. Restart the server to make it again."
                )
            return Caller(tenant, TENANT_SCOPES, "anonymous")

        secret = bearer_secret(authorization)
        if not secret:
            raise errors.Unauthenticated("A key is needed. Send it as `Authorization: Bearer KEY`.")
        digest = hash_secret(secret)
        if key := self._cache.keys.get(digest):
            if key.expires_at and key.expires_at.timestamp() <= time.time():
                raise errors.Unauthenticated(f"The key expired at {key.expires_at:%Y-%m-%d %H:%M:%S} UTC.")
            self._meter.count_key(key.id)
            return Caller(self._cache.tenants[key.tenant_id], key.scopes, key.id, key)
        if hmac.compare_digest(digest, self._admin_hash):
            return Caller(None, ("admin",), "admin")
        raise errors.Unauthenticated("The key is not known. It may have been deleted.")

    async def infer(self, caller: Caller, request: InferenceRequest) -> Answer:
        """Run a request to its end."""
        async with self._run(caller, request, stream=False) as state:
            return state.answer

    def stream(
        self, caller: Caller, request: InferenceRequest
    ) -> contextlib.AbstractAsyncContextManager[RequestState]:
        """Run a generation, giving tokens as they come. Leaving the block stops it.

        async with inference.stream(caller, request) as stream:  # raises what fails before the first token
            async for deltas in stream:  # each a non-empty list[Delta]; raises what fails later
                ...
            stream.answer
        """
        return self._run(caller, request, stream=True)

    @contextlib.asynccontextmanager
    async def _run(
        self, caller: Caller, request: InferenceRequest, stream: bool
    ) -> AsyncIterator[RequestState]:
        """Enters the block at the job's first token, or at its end."""
        state = RequestState(caller, request)
        try:
            # Looked up again, since it may have changed or gone while the body was being read.
            tenant = self._cache.tenants.get(caller.tenant_for("infer").id)
            if tenant is None:
                raise errors.Unauthenticated("The key's tenant has been deleted.")
            self._resolve(tenant, state)
            pending = self._make_job(tenant, state, stream)
            with self._admitted(tenant, pending):
                state.pending, state.submitted = pending, time.monotonic()
                await self._pools[state.base].run(pending, state.version)
                if isinstance(pending.outcome, LoramuxError) and not pending.deltas:
                    raise pending.outcome
                yield state
        except BaseException as error:
            self._finish(state, error)
            raise
        self._finish(state, None)

    async def run_in_background(
        self, tenant: Tenant, version: Version, request: InferenceRequest, kind: Background
    ) -> Done:
        """Run a job that no caller waits for. It shares the tenant's turns in the engine, and not its limits here."""
        state = RequestState(None, request)
        self._use(version, state)
        pending = self._make_job(tenant, state, False, kind)
        with self._tracked(pending):
            try:
                await self._pools[state.base].run(pending, version)
            finally:
                pending.end(errors.Cancelled())
        if isinstance(pending.outcome, LoramuxError):
            raise pending.outcome
        assert pending.outcome is not None
        return pending.outcome

    def find_model(self, tenant: Tenant, model: str) -> Adapter | Version | None:
        """The adapter `intent` or the version `intent@3`. None means that `model` is a base."""
        name, pinned, number = model.partition("@")
        adapter = self._cache.adapter(tenant.id, name)
        if adapter is None:
            if model in self._pools:
                return None
            raise errors.NotFound(
                f"There is no model {quoted(model)}. Name one of your adapters, or a base: "
                f"{', '.join(self._pools)}."
            )
        if not pinned:
            return adapter
        if version := adapter.find_version(number):
            return version
        raise errors.NotFound(
            f"`{name}` has no version {quoted(number)}. Its newest is {max(adapter.versions)}."
        )

    def _resolve(self, tenant: Tenant, state: RequestState) -> None:
        """Choose the base and the version. Engines get only the version's digest, and never a name."""
        found = self.find_model(tenant, state.request.model)
        if found is None:
            state.model = state.base = state.request.model
            return
        if isinstance(found, Adapter):
            state.adapter, found = found, _draw_by_traffic(found)
        self._use(found, state)

    def _use(self, version: Version, state: RequestState) -> None:
        name = f"{version.name}@{version.version}"
        if version.base not in self._pools:
            raise errors.BaseChanged(
                f"`{name}` was uploaded for base `{version.base}` ({version.base_model}), which this server "
                f"no longer has. Its bases are {', '.join(self._pools)}."
            )
        state.model, state.base, state.version = name, version.base, version

    def _make_job(
        self, tenant: Tenant, state: RequestState, stream: bool, background: Background | None = None
    ) -> PendingJob:
        request, version, limits = state.request, state.version, self._config.limits
        if not request.inputs:
            raise errors.InvalidInput("There are no inputs. Send at least one.")
        if len(request.inputs) > limits.max_inputs:
            raise errors.TooLarge(
                f"There are {len(request.inputs)} inputs, and the limit is {limits.max_inputs}."
            )
        timeout = limits.default_timeout_seconds if request.timeout is None else request.timeout
        timeout = min(timeout, limits.max_timeout_seconds)
        if not timeout > 0:
            raise errors.DeadlineExceeded("The deadline had passed before the request was admitted.")
        self._pools[state.base].check(version)
        job = Job(
            next(self._job_ids),
            tenant.id,
            request.task,
            request.inputs,
            request.parameters,
            version.digest if version else None,
            tenant.limits.weight or self._config.tenant_defaults.weight,
            timeout,
            stream,
            self._tracer is not None,
            background,
        )
        account = self._meter.account(tenant.id, state.base, version, request.task, tokens=not background)

        def charge(ending: Done | Failed) -> None:
            account(ending)
            if not background:
                self.throttle.spend(tenant.id, ending.prompt_tokens + ending.generated_tokens)

        return PendingJob(job, version.base_fingerprint if version else None, state.started + timeout, charge)

    @contextlib.contextmanager
    def _admitted(self, tenant: Tenant, pending: PendingJob) -> Iterator[None]:
        """The admission check: raises unless the tenant's rates, concurrency and memory allow the job."""
        size_bytes = len(pending.payload)
        self.throttle.acquire(tenant, size_bytes, pending.tokens)
        try:
            with self._tracked(pending):
                yield
        finally:
            self.throttle.release(tenant.id, size_bytes, pending.tokens)

    @contextlib.contextmanager
    def _tracked(self, pending: PendingJob) -> Iterator[None]:
        """Keeps the job's version from being erased, and ends the job at its deadline."""
        revision = self._cache.revision
        self._running[revision] += 1
        # The engine keeps the deadline too. This timer is for an engine that hangs.
        timer = asyncio.get_running_loop().call_later(pending.deadline - time.monotonic(), pending.expire)
        try:
            yield
        finally:
            timer.cancel()
            self._running[revision] -= 1
            if not self._running[revision]:
                del self._running[revision]

    def count_refusal(self, caller: Caller | None, request: InferenceRequest, error: BaseException) -> None:
        """Count and log a request that a protocol refused before calling `infer` or `stream`. It has no inputs."""
        state = RequestState(caller, request)
        if caller is not None and caller.tenant is not None:
            with contextlib.suppress(LoramuxError):
                self._resolve(caller.tenant, state)
        self._finish(state, error)

    def _finish(self, state: RequestState, error: BaseException | None) -> None:
        """Stop the job if it still runs, then count and log the request, and offer it to its shadow."""
        request, pending = state.request, state.pending
        if pending is not None:
            error = _settle(pending, error)
        sample = Sample(
            tenant=state.caller.tenant if state.caller else None,
            base=state.base,
            version=state.version,
            task=request.task,
            protocol=request.protocol,
            status=_status(error),
            seconds=time.monotonic() - state.started,
            admitted=pending is not None,
            done=pending.outcome if pending and isinstance(pending.outcome, Done) else None,
            streamed=pending.streamed if pending else 0,
        )
        self._metrics.record(sample)
        adapter = state.adapter
        self._meter.count_request(sample, adapter.guard if adapter else None)
        if adapter and adapter.shadow and sample.tenant and sample.version and sample.done:
            self._shadows.offer(sample.tenant, sample.version, request, sample.done)
        if self._tracer:
            self._tracer.record(request, state.model, sample, state.submitted - state.started)
        if error is not None or self._config.access_log:
            self._log(state, sample, error)

    def _log(self, state: RequestState, sample: Sample, error: BaseException | None) -> None:
        unexpected = sample.status == LoramuxError.code
        fault = unexpected or isinstance(error, errors.Unavailable)
        skipped = {} if error is None or fault else self._warnings.allow()
        if skipped is None:
            return
        # The error's message and an unknown model's name stay out: both can hold the caller's text.
        fields = {
            "request_id": state.request.request_id[:128],
            "tenant": sample.tenant.name if sample.tenant else None,
            "actor": state.caller.actor if state.caller else None,
            "model": state.model or None,
            "task": sample.task,
            "protocol": sample.protocol,
            "status": sample.status,
            "seconds": round(sample.seconds, 4),
        }
        level = logging.INFO if error is None else logging.ERROR if fault else logging.WARNING
        log.log(level, "request", extra=fields | skipped, exc_info=error if unexpected else None)

    @property
    def oldest_revision(self) -> int:
        """No running request needs anything that had been deleted by this revision of the catalog."""
        return min(self._running, default=self._cache.revision)

    async def close(self) -> None:
        """Called once every job has its outcome. Waits a moment for their callers to be counted."""
        self._shadows.close()
        give_up_at = time.monotonic() + 1
        while self._running and time.monotonic() < give_up_at:
            await asyncio.sleep(0.01)

    def _forget(self, tenant: Tenant, version: Version | None) -> None:
        if version is None:
            self.throttle.forget(tenant.id)


def _draw_by_traffic(adapter: Adapter) -> Version:
    if not any(adapter.traffic.values()):
        raise errors.NotFound(
            f"No version of `{adapter.name}` has traffic. Set its traffic, or name a version, as in "
            f"`{adapter.name}@{max(adapter.versions)}`."
        )
    [number] = random.choices(list(adapter.traffic), list(adapter.traffic.values()))
    return adapter.versions[number]


def _settle(pending: PendingJob, raised: BaseException | None) -> BaseException | None:
    """End a job whose caller is done with it, and give the error that the request counts under."""
    if pending.outcome is None:
        # A gRPC deadline arrives as a cancellation, a moment before our own timer.
        late = time.monotonic() > pending.deadline - 0.005
        stopped = errors.DeadlineExceeded() if late else errors.Cancelled()
        pending.end(raised if isinstance(raised, LoramuxError) else stopped)
    if isinstance(pending.outcome, LoramuxError):
        return pending.outcome
    return raised if pending.deltas else None  # With no tokens left over, the caller had the whole answer.


def _status(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, LoramuxError):
        return error.code
    caller_left = isinstance(error, ConnectionError) or not isinstance(error, Exception)
    return errors.Cancelled.code if caller_left else LoramuxError.code

"""The engine's entry point. Jobs are submitted from any thread; one thread runs the steps and ends every job."""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from loramux import tasks
from loramux.engine import resources, sizing
from loramux.engine.admission import Admission
from loramux.engine.attention.pages import Owner, PagePool
from loramux.engine.fair_pool import FairPool
from loramux.engine.lora.cache import AdapterCache
from loramux.engine.lora.loader import AdapterLoader, Fetch
from loramux.engine.lora.spill import Spill
from loramux.engine.lora.table import AdapterSpec
from loramux.engine.model_runner import ModelRunner
from loramux.engine.models.base import load_base
from loramux.engine.models.checkpoint import locate
from loramux.engine.parallel.channels import StartWorker
from loramux.engine.parallel.group import ALONE
from loramux.engine.parallel.leader import SplitStream, Workers
from loramux.engine.planning import Planner
from loramux.engine.scheduler import PaddedScheduler, PagedScheduler, Scheduler
from loramux.engine.sequence import Emit, Request
from loramux.engine.spare_time import SpareTime
from loramux.engine.speculation import Speculator
from loramux.engine.stats import Observations
from loramux.engine.step_loop import StepLoop
from loramux.engine.text_stage import TextStage
from loramux.engine.transfer import SideStream
from loramux.engine_settings import EngineSettings
from loramux.errors import Cancelled, DeadlineExceeded, LoramuxError, Overloaded, StartupError, Unavailable
from loramux.estimates import estimate_tokens
from loramux.jobs import AdapterReport, BaseInfo, Delta, Done, EngineStats, Event, Failed, Job

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.05  # how often deadlines are checked while jobs wait for their adapters
_FAILED = "The engine failed, and is being replaced. Try again shortly."
_NO_SPARE_TIME = "The model has no time to spare for background work."


class Engine:
    def __init__(self, settings: EngineSettings, fetch: Fetch, start_worker: StartWorker) -> None:
        """Blocks until the base is loaded. `fetch(tenant, digest)` is called on loader threads."""
        self._settings = settings
        self._workers = (
            Workers(settings, start_worker, self._lose_worker) if settings.tensor_parallel > 1 else None
        )
        self._requests: dict[str, Request] = {}
        self._lock = threading.Lock()  # guards `_requests`, `_admission` and `_stopped`
        self._stopped: Unavailable | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: dict[Emit, list[Event]] = defaultdict(list)
        self._observations = Observations()
        self._spare_time = SpareTime()
        self._shadows: set[Request] = set()  # those that the scheduler has
        self._busy_since: float | None = None
        self._text = TextStage(_compute_alone)
        self._admitters = ThreadPoolExecutor(2, "loramux-admit", _compute_alone)

        # The loop's thread loads the model too: OpenMP slows down once two threads each have a team.
        self._loaded: queue.SimpleQueue[BaseInfo | StartupError] = queue.SimpleQueue()  # The first counts.
        self._thread = threading.Thread(target=self._main, args=(fetch,), name="loramux-step", daemon=True)
        self._thread.start()
        if isinstance(loaded := self._loaded.get(), StartupError):
            self._close_workers()
            raise loaded
        self.info = loaded

    def submit(self, job: Job, emit: Emit) -> None:
        """Never blocks. `emit` gets the job's events, along with those of other jobs that share it."""
        request = Request(job, emit, estimate_tokens(job) + 1)
        try:
            with self._lock:
                if self._stopped:
                    raise Unavailable(str(self._stopped))
                self._admission.enter(job, request.cost)
                self._requests[job.id] = request
        except LoramuxError as error:
            emit([Failed(job.id, error)])
            return
        if job.timeout is not None:
            self._post(self._watch, request.arrived + job.timeout)
        if job.digest is None:
            self._plan(request, None)
        else:
            self._cache.acquire(request.owner, functools.partial(self._plan, request))

    def cancel(self, job_id: str) -> None:
        """Frees the job's share of the queue at once, so that cancelled jobs cannot fill it during a long step."""
        with self._lock:
            request = self._requests.get(job_id)
            if request is None or request.cancelled:
                return
            request.cancelled = True
            self._admission.leave(request.job, request.cost)
        self._post(self._end, request, Cancelled("The caller left."))

    def admit(
        self, source: Path, destination: Path, task: str | None, labels: Sequence[str] | None
    ) -> AdapterReport:
        """Checks an upload in full, and writes it to `destination` in the form that `fetch` must return."""
        return self._admitters.submit(self._adapter_loader.admit, source, destination, task, labels).result()

    def blend(self, sources: Mapping[str, tuple[Path, float]], destination: Path) -> list[str]:
        """Writes the weighted sum of stored adapters as a folder for `admit`. Returns notices."""
        return self._admitters.submit(self._adapter_loader.blend, sources, destination).result()

    def forget(self, tenant_id: str, digest: str | None) -> None:
        """Erases what is cached of one adapter, or of a whole tenant. Running jobs keep theirs until they end."""

        def matches(owner: Owner) -> bool:
            return owner[0] == tenant_id and digest in (None, owner[1])

        self._post(self._forget, matches)

    def take_stats(self) -> EngineStats:
        with self._lock:
            running = sum(request.started is not None for request in self._requests.values())
            waiting = len(self._requests) - running
        kv_usage = 1 - self._pages.free / self._pages.size if self._pages else 0.0
        cache = self._cache
        return EngineStats(
            waiting, running, kv_usage, len(cache.resident), cache.pool.used, self._observations.take()
        )

    def check_health(self) -> None:
        """If the loop has died or stalled, fails every waiting job and raises."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > self._settings.stall_seconds:
            self._stop(f"The engine stalled: a step took more than {self._settings.stall_seconds:g} seconds.")
        if self._stopped:
            raise Unavailable(str(self._stopped))

    def close(self) -> None:
        self._stop("The engine is shutting down.")
        self._thread.join(timeout=10)
        self._close_workers()
        self._loaders.close()
        self._text.close()
        self._admitters.shutdown(wait=False, cancel_futures=True)
        self._spill.close()

    # Any thread

    def _post(self, action: Callable[..., None], *args: object) -> None:
        self._inbox.put(functools.partial(action, *args))

    def _plan(self, request: Request, adapter: AdapterSpec | Exception | None) -> None:
        if isinstance(adapter, Exception):
            self._planned(request, adapter)
            return
        request.adapter, then = adapter, functools.partial(self._planned, request)
        self._text.run(request, self._planner.plan(request), then, self._planner.is_quick(request))

    def _planned(self, request: Request, error: Exception | None) -> None:
        self._post(self._enqueue, request, error)

    def _answer(self, request: Request) -> None:
        then = functools.partial(self._post, self._end, request)
        self._text.run(request, self._planner.answer(request), then, self._planner.is_quick(request))

    def _lose_worker(self, reason: str) -> None:
        """The loop's thread may hang in a collective, so callers are failed from here."""
        logger.error("worker_lost", extra={"reason": reason})
        self._loaded.put(StartupError(reason))
        self._stop(_FAILED)

    def _close_workers(self) -> None:
        if self._workers:
            self._workers.close(self._thread)

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or Unavailable(reason)
            requests, self._requests = self._requests, {}
        self._post(lambda: None)
        for request in requests.values():
            request.ended = True
            request.emit([Failed(request.job.id, self._stopped)])

    # The loop's thread

    def _main(self, fetch: Fetch) -> None:
        try:
            resources.compute_with(resources.worker_threads(self._settings))
            with torch.no_grad():
                self._loaded.put(self._load(fetch))
        except Exception as error:
            reason = " ".join(str(error).split())[:400]
            failure = StartupError(
                f"{self._settings.model} could not be loaded: {type(error).__name__}: {reason}"
            )
            failure.__cause__ = error
            self._loaded.put(error if isinstance(error, StartupError) else failure)
            return
        try:
            with torch.inference_mode():
                while not self._stopped:
                    self._iterate()
        except BaseException:
            logger.exception("The engine's loop died.")
            self._stop(_FAILED)

    def _load(self, fetch: Fetch) -> BaseInfo:
        settings = self._settings
        checkpoint = locate(settings.model, settings.revision)
        # Hashing reads every weight, so it runs while the model loads.
        fingerprint = self._admitters.submit(checkpoint.fingerprint)
        workers = self._workers
        base = load_base(checkpoint, settings, workers.start(checkpoint) if workers else ALONE)
        backend, form = base.backend, base.batch_format(settings.kv_page_tokens)
        limits = sizing.make_ready(base, settings)
        shard_bytes = workers.finish_loading(base) if workers else ()

        self._admission = Admission(limits.queued_tokens)
        self._planner = Planner(base, limits.window, limits.kv_pages, settings)
        self._adapter_loader = AdapterLoader(
            base, self._planner, fetch, settings.max_rank, limits.adapter_bytes
        )
        host_bytes = (
            min(settings.adapter_host_bytes, resources.free_host_bytes() // 4) if backend.on_gpu else 0
        )
        self._spill = Spill(host_bytes, settings.adapter_spill_bytes, pinned=backend.on_gpu)
        self._loaders = FairPool(4, 3, "loramux-load", _compute_alone)
        stream = SplitStream(backend.device, workers) if workers else SideStream(backend.device)
        self._cache = AdapterCache(
            self._adapter_loader.load, limits.adapter_bytes, self._spill, stream, self._loaders,
            self._post, self._adapter_loaded, functools.partial(self._observations.add, "adapter_load_seconds"),
        )  # fmt: skip

        self._pages = PagePool(limits.kv_pages, settings.kv_page_tokens) if limits.kv_pages else None
        self._scheduler = Scheduler(limits.step_tokens, self._cache.pool)
        if self._pages:
            paged = PagedScheduler if base.packed else PaddedScheduler
            self._scheduler = paged(limits.step_tokens, self._cache.pool, limits.sequences, self._pages)
        runner = ModelRunner(base, self._cache.resident, workers.running if workers else None)
        overlap = backend.kernels.overlaps and base.packed
        speculator = None
        if (
            settings.speculation == "auto"
            and form.page_tokens
            and isinstance(self._scheduler, PagedScheduler)
        ):
            speculator = Speculator(self._scheduler, limits.draft_rows)
        self._steps = StepLoop(
            self._scheduler, runner, form, overlap, self._observations, self._spare_time, speculator
        )
        self._next_deadline = float("inf")
        model = self._planner.model(None)
        served = tasks.served_by(model)
        labels = model.labels if {"text-classification", "token-classification"} & set(served) else ()
        return BaseInfo(
            settings.model, fingerprint.result(), base.quantization, backend.device.type, served, limits.window,
            base.weight_bytes + sum(shard_bytes[1:]), labels, model.attention_shape, model.embedding_window,
            shard_bytes,
        )  # fmt: skip

    def _iterate(self) -> None:
        self._busy_since = time.monotonic()
        self._read_inbox()
        progress = self._steps.step()
        if progress is None:
            self._wait_for_work()
        elif self._shadows and self._scheduler.keeps_callers_waiting:
            for request in list(self._shadows):
                self._end(request, Overloaded(_NO_SPARE_TIME))
        for request, news in progress or ():
            if isinstance(news, Delta):
                self._outbox[request.emit].append(news)
            elif news is None:
                self._answer(request)
            else:
                self._end(request, news)
        self._read_inbox()

    def _wait_for_work(self) -> None:
        self._busy_since, since, action = None, time.monotonic(), None
        with contextlib.suppress(queue.Empty):
            action = self._inbox.get(timeout=_IDLE_SECONDS if self._requests else None)
        self._spare_time.record(time.monotonic() - since, 0, {})
        if action:
            action()

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        if time.monotonic() >= self._next_deadline:
            self._expire()
        outbox, self._outbox = self._outbox, defaultdict(list)
        for emit, events in outbox.items():
            if not self._stopped:
                emit(events)

    def _watch(self, deadline: float) -> None:
        self._next_deadline = min(self._next_deadline, deadline)

    def _expire(self) -> None:
        self._next_deadline, now = float("inf"), time.monotonic()
        with self._lock:
            requests = list(self._requests.values())
        for request in requests:
            if (timeout := request.job.timeout) is not None:
                if request.arrived + timeout <= now:
                    self._end(request, DeadlineExceeded("The deadline passed before the answer was ready."))
                else:
                    self._watch(request.arrived + timeout)

    def _enqueue(self, request: Request, error: Exception | None) -> None:
        request.enqueued = True
        if request.ended:
            self._release(request)
        elif error:
            self._end(request, error)
        elif request.job.background and not self._spare_time.allows(request.job.background):
            self._end(request, Overloaded(_NO_SPARE_TIME))
        elif request.sequences:
            self._scheduler.add(request.sequences)
            if request.job.background == "shadow":
                self._shadows.add(request)
        else:
            self._answer(request)

    def _end(self, request: Request, ending: Done | Exception) -> None:
        with self._lock:
            if self._requests.pop(request.job.id, None) is None:
                return
            if not request.cancelled:
                self._admission.leave(request.job, request.cost)
        request.ended = True
        self._shadows.discard(request)
        if request.enqueued:
            if request.unfinished:
                self._scheduler.finish(request.sequences)
            self._release(request)
        if not isinstance(ending, Done | LoramuxError):
            logger.error("A job failed.", exc_info=ending)
            ending = LoramuxError("The server failed while answering. Its log has the cause.")
        if isinstance(ending, Done):
            self._outbox[request.emit].append(ending)
        else:
            tokens = request.count_tokens() if request.started else (0, 0)
            self._outbox[request.emit].append(Failed(request.job.id, ending, *tokens, request.step_seconds))

    def _release(self, request: Request) -> None:
        if request.job.digest is not None:
            self._cache.release(request.owner)
        # Sequences point back at their request. Without the cycle, both are freed at once.
        request.sequences = []

    def _adapter_loaded(self, owner: Owner, error: Exception | None) -> None:
        if error is None:
            self._scheduler.loaded(owner)
            return
        for request in {sequence.request for sequence in self._scheduler.loading(owner)}:
            self._scheduler.finish(request.sequences)
            self._end(request, error)

    def _forget(self, matches: Callable[[Owner], bool]) -> None:
        self._cache.forget(matches)
        if self._pages:
            self._pages.forget(matches)


def _compute_alone() -> None:
    resources.compute_with(1)

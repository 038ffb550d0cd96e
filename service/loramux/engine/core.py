"""The engine's front: jobs come in from any thread, and one thread runs the steps and ends every job."""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from loramux import tasks
from loramux.adapters.adapter import Adapter
from loramux.engine import resources
from loramux.engine.adapter_cache import AdapterCache
from loramux.engine.admission import Admission, estimate_tokens
from loramux.engine.base import load_base
from loramux.engine.checkpoint import locate
from loramux.engine.layers.backend import choose_backend
from loramux.engine.library import Fetch, Library
from loramux.engine.pages import Owner
from loramux.engine.planning import Planner
from loramux.engine.sequence import Emit, Request
from loramux.engine.settings import EngineSettings
from loramux.engine.spill import Spill
from loramux.engine.stats import Observations
from loramux.engine.steps import Steps
from loramux.errors import Cancelled, DeadlineExceeded, LoramuxError, StartupError, Unavailable
from loramux.jobs import AdapterReport, BaseInfo, Delta, Done, EngineStats, Event, Failed, Job

logger = logging.getLogger(__name__)

_QUICK_TOKENS = 256  # Up to here, planning or answering takes less than a hand-over between threads.
_IDLE_SECONDS = 0.05  # how often deadlines are checked while jobs wait for their adapters


class Engine:
    def __init__(self, settings: EngineSettings, fetch: Fetch) -> None:
        """Blocks until the base is loaded. `fetch(tenant, digest)` is called on loader threads."""
        self._settings = settings
        self._requests: dict[str, Request] = {}
        self._admission = Admission(settings.max_queued_tokens)
        self._lock = threading.Lock()  # guards the two above, and `_stopped`
        self._stopped: Unavailable | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: dict[Emit, list[Event]] = defaultdict(list)
        self._observations = Observations()
        self._busy_since: float | None = None
        self._workers = ThreadPoolExecutor(4, "loramux-text", _compute_alone)
        self._loaders = ThreadPoolExecutor(4, "loramux-load", _compute_alone)
        self._admitters = ThreadPoolExecutor(2, "loramux-admit", _compute_alone)

        # The loop's thread loads the model too: OpenMP slows down once two threads each have a team.
        loaded: Future[BaseInfo] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(fetch, loaded), name="loramux-step", daemon=True
        )
        self._thread.start()
        self.info = loaded.result()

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
            self._on_text_thread(self._plan, request, None)
        else:
            self._cache.acquire(request.owner, functools.partial(self._on_text_thread, self._plan, request))

    def cancel(self, job_id: str) -> None:
        """Frees the job's room at once, or during a long step dead jobs would get live ones refused."""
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
        return self._admitters.submit(self._library.admit, source, destination, task, labels).result()

    def forget(self, tenant_id: str, digest: str | None) -> None:
        """Erases what is cached of one adapter, or of a whole tenant. Running jobs keep theirs until they end."""

        def matches(owner: Owner) -> bool:
            return owner[0] == tenant_id and digest in (None, owner[1])

        self._cache.forget(matches)
        self._post(self._steps.forget, matches)

    def take_stats(self) -> EngineStats:
        with self._lock:
            running = sum(request.started is not None for request in self._requests.values())
            waiting = len(self._requests) - running
        cache = self._cache
        return EngineStats(
            waiting, running, self._steps.kv_usage, len(cache), cache.used_bytes, self._observations.take()
        )

    def check_health(self) -> None:
        """Raises once the loop has died or stalled, by when every waiting job has been failed."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > self._settings.stall_seconds:
            self._stop(f"The engine stalled: a step took more than {self._settings.stall_seconds:g} seconds.")
        if self._stopped:
            raise Unavailable(str(self._stopped))

    def close(self) -> None:
        self._stop("The engine is shutting down.")
        self._thread.join(timeout=10)
        self._cache.close()
        for pool in (self._workers, self._loaders, self._admitters):
            pool.shutdown(wait=False, cancel_futures=True)
        self._spill.close()

    # Any thread

    def _post(self, action: Callable[..., None], *args: object) -> None:
        self._inbox.put(functools.partial(action, *args))

    def _on_text_thread(self, action: Callable[..., None], request: Request, *args: object) -> None:
        if request.cost <= _QUICK_TOKENS and getattr(tasks.registry().get(request.job.task), "QUICK", False):
            action(request, *args)
        elif not self._stopped:
            self._workers.submit(action, request, *args)

    def _plan(self, request: Request, adapter: Adapter | Exception | None) -> None:
        error = adapter if isinstance(adapter, Exception) else None
        if not isinstance(adapter, Exception):
            request.adapter = adapter
            try:
                if not request.ended:
                    self._planner.plan(request)
            except Exception as failure:
                error = failure
        self._post(self._enqueue, request, error)

    def _answer(self, request: Request) -> None:
        try:
            self._post(self._end, request, self._planner.answer(request))
        except Exception as error:
            self._post(self._end, request, error)

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or Unavailable(reason)
            requests, self._requests = self._requests, {}
        self._post(lambda: None)
        for request in requests.values():
            request.ended = True
            request.emit([Failed(request.job.id, self._stopped)])

    # The loop's thread

    def _main(self, fetch: Fetch, loaded: "Future[BaseInfo]") -> None:
        try:
            _compute_with(self._settings.threads or resources.usable_cores())
            with torch.no_grad():
                loaded.set_result(self._load(fetch))
        except Exception as error:
            reason = " ".join(str(error).split())[:400]
            failure = StartupError(
                f"{self._settings.model} could not be loaded: {type(error).__name__}: {reason}"
            )
            failure.__cause__ = error
            loaded.set_exception(error if isinstance(error, StartupError) else failure)
            return
        try:
            with torch.inference_mode():
                while not self._stopped:
                    self._turn()
        except BaseException:
            logger.exception("The engine's loop died.")
            self._stop("The engine failed, and is being replaced. Try again shortly.")

    def _load(self, fetch: Fetch) -> BaseInfo:
        settings = self._settings
        backend = choose_backend(settings.device, settings.kernels)
        checkpoint = locate(settings.model, settings.revision)
        base = load_base(checkpoint, settings, backend)
        capacity = resources.adapter_cache_bytes(settings, backend)
        self._steps = Steps(base, settings, self._observations)
        self._planner = Planner(base, self._steps.window, settings.max_text_characters)
        self._library = Library(base, self._planner, fetch, settings.max_rank, capacity)
        self._spill = Spill(settings.adapter_spill_bytes)
        on_load = functools.partial(self._observations.add, "adapter_load_seconds")
        self._cache = AdapterCache(
            self._library.load, capacity, self._spill, backend.device, self._loaders, on_load
        )
        self._next_deadline = float("inf")
        served = tasks.served_by(self._planner.model(None))
        return BaseInfo(
            settings.model, checkpoint.fingerprint(), base.quantization, backend.device.type, served,
            self._steps.window, base.weight_bytes,
        )  # fmt: skip

    def _turn(self) -> None:
        if not self._steps.scheduler.busy:
            self._busy_since = None
            with contextlib.suppress(queue.Empty):
                self._inbox.get(timeout=_IDLE_SECONDS if self._requests else None)()
        self._busy_since = time.monotonic()
        self._read_inbox()
        for request, progress in self._steps.step():
            if isinstance(progress, Delta):
                self._outbox[request.emit].append(progress)
            elif progress is None:
                self._on_text_thread(self._answer, request)
            else:
                self._end(request, progress)
        self._read_inbox()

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
        else:
            self._steps.scheduler.add(request.sequences)

    def _end(self, request: Request, ending: Done | Exception) -> None:
        with self._lock:
            if self._requests.pop(request.job.id, None) is None:
                return
            if not request.cancelled:
                self._admission.leave(request.job, request.cost)
        request.ended = True
        if request.enqueued:
            if request.unfinished:
                self._steps.scheduler.remove(request.sequences)
            self._release(request)
        if not isinstance(ending, Done | LoramuxError):
            logger.error("A job failed.", exc_info=ending)
            ending = LoramuxError("The server failed while answering. Its log has the cause.")
        self._outbox[request.emit].append(
            ending if isinstance(ending, Done) else Failed(request.job.id, ending)
        )

    def _release(self, request: Request) -> None:
        if request.adapter:
            self._cache.release(request.owner)
        # Sequences point back at their request. Without the cycle, an evicted adapter is freed at once.
        request.sequences = []


def _compute_with(threads: int) -> None:
    """For the calling thread. torch sets a thread's count on first use, so that must have happened."""
    torch.get_num_threads()
    torch.set_num_threads(threads)


def _compute_alone() -> None:
    _compute_with(1)

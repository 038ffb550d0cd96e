"""The step loop's work: choose, run, record. Only the loop's thread touches it."""

import logging
import time
from collections.abc import Callable

import numpy as np
import torch

from loramux.engine import resources
from loramux.engine.base import Base
from loramux.engine.families import Shape, kv_shape_of
from loramux.engine.layers.attention import KvStore
from loramux.engine.padded.runner import PaddedRunner
from loramux.engine.padded.trunk import PaddedTrunk
from loramux.engine.pages import Owner, PagePool
from loramux.engine.runner import Outcome, PackedRunner, Runner
from loramux.engine.scheduler import PaddedScheduler, PagedScheduler, Scheduler
from loramux.engine.sequence import Chunk, Request
from loramux.engine.settings import EngineSettings
from loramux.engine.stats import Observations
from loramux.engine.trunk import PackedTrunk
from loramux.errors import LoramuxError, Overloaded, StartupError
from loramux.jobs import Delta

logger = logging.getLogger(__name__)

# What a step has for a request: a streamed token, an error that ends it, or None once all its sequences are done.
Progress = tuple[Request, Delta | Exception | None]


class Steps:
    def __init__(self, base: Base, settings: EngineSettings, observations: Observations) -> None:
        self._base, self._observe = base, observations.add
        self.window = base.blueprint.window
        trunk = base.trunk
        # On a CPU, larger steps are hardly more efficient, and a newcomer waits for two of them.
        on_cpu = 256 if trunk.shape is Shape.ENCODER else 192
        step_tokens = settings.max_batch_tokens or (on_cpu if base.backend.device.type == "cpu" else 8192)
        self._pool = None if trunk.shape is Shape.ENCODER else _make_pool(base, settings)
        self.scheduler = Scheduler(step_tokens)
        store = None
        if pool := self._pool:
            self.window = min(self.window, pool.size * pool.page_tokens)  # so that any one sequence fits
            if isinstance(trunk, PackedTrunk):
                self.scheduler = PagedScheduler(step_tokens, settings.max_sequences, pool)
                store = KvStore(kv_shape_of(trunk.model.config), pool.size, pool.page_tokens, base.backend)
            else:
                self.scheduler = PaddedScheduler(step_tokens, settings.max_sequences, pool)
        self.runner: Runner
        if isinstance(trunk, PackedTrunk):
            self.runner = PackedRunner(base, trunk, store)
        else:
            assert isinstance(trunk, PaddedTrunk)
            self.runner = PaddedRunner(base, trunk)

    @property
    def kv_usage(self) -> float:
        return 1 - self._pool.free / self._pool.size if self._pool else 0.0

    def forget(self, matches: Callable[[Owner], bool]) -> None:
        self._base.trunk.release()
        if self._pool:
            self._pool.forget(matches)

    def step(self) -> list[Progress]:
        chunks = self.scheduler.schedule()
        if not chunks:
            self.runner.release()
            return []
        started = time.monotonic()
        requests = {chunk.sequence.request for chunk in chunks}
        for request in requests:
            request.started = request.started or started
        failures: dict[Request, Exception] = {}
        progress: list[Progress] = []
        for outcome in self._run(chunks, failures):
            request = outcome.chunk.sequence.request
            if request not in failures:
                try:
                    progress += self._record(outcome)
                except Exception as error:
                    failures[request] = error
        self._observe("batch_requests", len(requests))
        self._observe("batch_tokens", sum(chunk.tokens for chunk in chunks))
        self._observe("batch_adapters", len({request.adapter for request in requests} - {None}))
        self._observe("step_duration_seconds", time.monotonic() - started)
        return [*progress, *failures.items()]

    def _run(self, chunks: list[Chunk], failures: dict[Request, Exception]) -> list[Outcome]:
        """A step that fails is halved until the failure has an owner, so that nobody else pays for it."""
        try:
            return self.runner.run(chunks)
        except torch.AcceleratorError:
            raise  # The CUDA context is lost, and with it the engine.
        except Exception as error:
            out_of_memory = isinstance(
                error, torch.OutOfMemoryError | MemoryError
            ) or "allocate memory" in str(error)
            if len(chunks) == 1:
                if not out_of_memory:
                    logger.exception("A step failed.")
                failure = Overloaded("The model ran out of memory on this input. Shorten it, or try again.")
                failures[chunks[0].sequence.request] = (
                    failure if out_of_memory else LoramuxError("The model failed on this input.")
                )
        # Out here, the traceback no longer holds the failed step's tensors.
        self.runner.release()
        if self._base.backend.device.type == "cuda":
            torch.cuda.empty_cache()
        half = len(chunks) // 2
        return self._run(chunks[:half], failures) + self._run(chunks[half:], failures) if half else []

    def _record(self, outcome: Outcome) -> list[Progress]:
        sequence = outcome.chunk.sequence
        request, writer = sequence.request, sequence.work.writer
        if not all(part is None or np.isfinite(part).all() for part in (outcome.read, outcome.choice)):
            raise LoramuxError(
                "The model's output is not finite: the adapter's weights overflow on this input."
            )
        self.scheduler.advance(outcome.chunk)
        if outcome.read is not None:
            sequence.reads.append(outcome.read)
            sequence.rows_read += outcome.rows_read

        progress: list[Progress] = []
        if writer and outcome.choice is not None:
            written = writer.accept(outcome.choice, sequence.read())
            if not writer.done:
                sequence.ids.append(writer.ids[-1])
            now = time.monotonic()
            histogram = (
                "inter_token_latency_seconds" if sequence.last_token_at else "time_to_first_token_seconds"
            )
            self._observe(histogram, now - (sequence.last_token_at or request.arrived))
            sequence.last_token_at = now
            if request.job.stream:
                progress += [
                    (request, Delta(request.job.id, sequence.index + offset, token, finished))
                    for offset, token, finished in written
                ]
        if not sequence.remaining:
            self.scheduler.finish(sequence)
            request.unfinished -= 1
            if not request.unfinished:
                progress.append((request, None))
        return progress


def _make_pool(base: Base, settings: EngineSettings) -> PagePool:
    backend = base.backend
    page_tokens = settings.kv_page_tokens or (256 if backend.varlen else 16)
    if backend.varlen and page_tokens % 256:
        raise StartupError("On this GPU, `kv_page_tokens` must be a multiple of 256.")
    token_bytes = 2 * int(np.prod(kv_shape_of(base.trunk.model.config))) * backend.dtype.itemsize
    longest = base.blueprint.window + page_tokens
    if isinstance(base.trunk, PaddedTrunk):  # Padding may double what is held, and a source comes on top.
        token_bytes, longest = 2 * token_bytes, 2 * longest
    pages = resources.kv_pool_tokens(settings, backend, token_bytes, longest) // page_tokens
    if pages < 1:
        raise StartupError(
            f"Too little memory for a KV pool: a page needs {page_tokens * token_bytes} bytes."
        )
    return PagePool(pages, page_tokens)

"""One step: schedule, build the batch, run it, record. Only the engine's own thread comes here.

On a GPU, a step is launched before the one before it is recorded, so the host works while the device does. A token
that the host has not yet seen is then taken from the device's own copy: see `Batch.token_ids`.
"""

import logging
import time
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import torch

from loramux.engine import beam_layout
from loramux.engine.batch import Batch, BatchFormat, StepOutput, build_batch, rows_due
from loramux.engine.model_runner import ModelRunner, RunningStep
from loramux.engine.parallel.group import WorkerLost
from loramux.engine.scheduler import Scheduler
from loramux.engine.sequence import NO_ADAPTER, Chunk, Request, Sequence
from loramux.engine.spare_time import SpareTime
from loramux.engine.speculation import Speculator, matching
from loramux.engine.stats import Observations
from loramux.errors import InvalidAdapter, LoramuxError, Overloaded
from loramux.jobs import Background, Delta

logger = logging.getLogger(__name__)

# What a step has for a request: a streamed token, an error that ends it, or None once all its sequences are done.
Progress = tuple[Request, Delta | Exception | None]

# A step spends about this long on each tenant's JSON schemas. Its other constrained sequences sit the step out.
_PREPARE_SECONDS = 0.02


@dataclass(slots=True)
class _Launched:
    chunks: list[Chunk]
    batch: Batch
    running: RunningStep
    started: float
    overlaps: bool  # whether the next step can be built before this one is recorded


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        form: BatchFormat,
        overlap: bool,
        observations: Observations,
        spare_time: SpareTime,
        speculator: Speculator | None,
    ) -> None:
        self.scheduler, self._runner, self._form = scheduler, runner, form
        self._overlap, self._observations = overlap, observations
        self._spare_time, self._speculator = spare_time, speculator
        self._unrecorded: _Launched | None = None
        self._recorded_at = 0.0
        self._unprepared: dict[str, deque[Sequence]] = defaultdict(deque)  # by tenant
        self._progress: list[Progress] = []

    def step(self) -> list[Progress] | None:
        """None if there was nothing to do."""
        self._prepare()
        chunks = sorted(self.scheduler.schedule(), key=lambda chunk: chunk.sequence.adapter_slot)
        if self._speculator:
            chunks = self._speculator.add_drafts(chunks)
        earlier, self._unrecorded = self._unrecorded, None
        if not (chunks or earlier or self._progress or self._unprepared):
            self._runner.release()
            return None
        launched = self._launch(chunks) if chunks else None
        if earlier:
            self._record(earlier)
        if isinstance(launched, _Launched) and launched.overlaps:
            self._unrecorded = launched
        elif launched:
            self._complete(chunks, launched)
        progress, self._progress = self._progress, []
        return progress

    def _prepare(self) -> None:
        for tenant, sequences in list(self._unprepared.items()):
            until = time.monotonic() + _PREPARE_SECONDS
            while sequences:
                sequence = sequences.popleft()
                sequence.unprepared = False
                try:
                    if sequence.work.state and not sequence.finished:
                        sequence.work.state.lines(0)
                except LoramuxError as error:
                    self._fail(sequence, error)
                if self.scheduler.can_skip and time.monotonic() >= until:
                    break
            if not sequences:
                del self._unprepared[tenant]

    def _launch(self, chunks: list[Chunk]) -> _Launched | LoramuxError:
        started = time.monotonic()
        try:
            batch = build_batch(chunks, self._form)
            running = self._runner.run(batch)
        except (torch.AcceleratorError, WorkerLost):
            raise  # The CUDA context or a worker is lost, and with it the engine.
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
                return Overloaded("The model ran out of memory on this input. Shorten it, or try again.")
            if len(chunks) == 1:
                logger.exception("A step failed.")
            return LoramuxError("The model failed on this input.")

        for chunk in chunks:
            sequence = chunk.sequence
            sequence.request.started = sequence.request.started or started
            if sequence.rows_read < len(sequence.rows):
                sequence.rows_read = rows_due(chunk)
            self.scheduler.advance(chunk)
        overlaps, place = self._overlap, 0
        for group in batch.sampling:
            for number, width in zip(group.chunks, group.widths, strict=True):
                sequence = chunks[number].sequence
                if len(sequence.ids) + 1 < sequence.max_length:
                    sequence.ids.append(~place)
                    sequence.unseen += 1
                place += width
                overlaps = overlaps and sequence.work.state is not None and sequence.work.state.runs_ahead
        overlaps = overlaps and not (self._speculator and self._speculator.needs_tokens(chunks))
        return _Launched(chunks, batch, running, started, overlaps)

    def _complete(self, chunks: list[Chunk], launched: _Launched | LoramuxError) -> None:
        """A failed step is split in half and run again until the failing request is found. Only that one fails."""
        if isinstance(launched, _Launched):
            self._record(launched)
            return
        self._runner.recover()
        if len(chunks) == 1:
            self._fail(chunks[0].sequence, launched)
            return
        chunks = [self._again(chunk) for chunk in chunks]
        for half in (chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]):
            if half := [chunk for chunk in half if not chunk.sequence.finished]:
                self._complete(half, self._launch(half))

    def _again(self, chunk: Chunk) -> Chunk:
        """The failed step may or may not have copied a beam's tail, so that is computed afresh."""
        sequence, page_tokens = chunk.sequence, self._form.page_tokens
        if not (page_tokens and chunk.last and sequence.has_forked):
            return chunk
        sequence.computed = max(beam_layout.tail_start(sequence, page_tokens), sequence.preset)
        return Chunk(sequence, sequence.remaining, True)

    def _record(self, launched: _Launched) -> None:
        chunks, batch, output = launched.chunks, launched.batch, launched.running.wait()
        now = time.monotonic()
        for read, rows in zip(batch.reads, output.reads, strict=True):
            sequence = chunks[read.chunk].sequence
            sequence.reads.append(rows)
            if not np.isfinite(rows).all():
                self._fail(sequence, _not_finite(sequence))
        self._record_tokens(launched, output, now)
        for sequence, _, last, _, _ in chunks:
            if last and not sequence.max_length and not sequence.finished:
                self._finish(sequence)

        observe = self._observations.add
        observe("batch_requests", len({chunk.sequence.request for chunk in chunks}))
        observe("batch_tokens", len(batch.token_ids))
        observe("batch_adapters", len({*batch.adapter_slots.tolist()} - {NO_ADAPTER}))
        # Steps overlap, so one's time starts no earlier than the last one's end.
        since, self._recorded_at = max(launched.started, self._recorded_at), time.monotonic()
        observe("step_duration_seconds", self._recorded_at - since)
        self._share_time(chunks, self._recorded_at - since)

    def _share_time(self, chunks: list[Chunk], seconds: float) -> None:
        rows = [c.tokens * (c.sequence.width if c.sequence.has_forked else 1) + len(c.draft) for c in chunks]
        row_seconds = seconds / sum(rows)
        spent: dict[Background | None, float] = defaultdict(float)
        for chunk, count in zip(chunks, rows, strict=True):
            request = chunk.sequence.request
            request.step_seconds += count * row_seconds
            spent[request.job.background] += count * row_seconds
        self._spare_time.record(seconds, self.scheduler.fullness(chunks), spent)

    def _record_tokens(self, launched: _Launched, output: StepOutput, now: float) -> None:
        firsts, gaps = [], []
        for group, choices in zip(launched.batch.sampling, output.choices, strict=True):
            rows, finite, stop = choices.tolist(), np.isfinite(choices).all(), 0
            for number, width in zip(group.chunks, group.widths, strict=True):
                chunk, start, stop = launched.chunks[number], stop, stop + width
                sequence = chunk.sequence
                # It may have ended at the token before, which had not been seen at this step's launch.
                if sequence.finished:
                    continue
                if sequence.last_token_at:
                    gaps.append(now - sequence.last_token_at)
                else:
                    firsts.append(now - sequence.request.arrived)
                    sequence.request.first_token_at = sequence.request.first_token_at or now
                sequence.last_token_at = now
                try:
                    used = start + 1 + matching(chunk.draft, rows[start:stop]) if chunk.draft else stop
                    if not (finite or np.isfinite(choices[start:used]).all()):
                        raise _not_finite(sequence)
                    if chunk.draft:
                        self._accept_draft(chunk, rows[start:used])
                        gaps += [0.0] * (used - start - 1)
                    else:
                        self._accept(sequence, rows[start:stop])
                except Exception as error:
                    self._fail(sequence, error)
        self._observations.extend("time_to_first_token_seconds", firsts)
        self._observations.extend("inter_token_latency_seconds", gaps)

    def _accept_draft(self, chunk: Chunk, rows: list[list[float]]) -> None:
        """Each row after the first follows a token of the draft that was right, whose key and value are stored."""
        assert self._speculator
        sequence = chunk.sequence
        self._speculator.learn(chunk, len(rows) - 1)
        self._observations.add("draft_tokens", len(chunk.draft))
        self._observations.add("accepted_draft_tokens", len(rows) - 1)
        for at, row in enumerate(rows):
            if at:
                sequence.computed += 1
                sequence.ids.append(~0)
                sequence.unseen += 1
            self._accept(sequence, [row])
            if sequence.finished:
                return

    def _accept(self, sequence: Sequence, rows: list[list[float]]) -> None:
        request, state = sequence.request, sequence.work.state
        assert state
        written = state.accept(rows, sequence.read() if sequence.reads else None)
        if request.job.stream:
            for offset, token, finished in written:
                self._progress.append(
                    (request, Delta(request.job.id, sequence.index + offset, token, finished))
                )
        if state.done:
            self._finish(sequence)
        else:
            sequence.ids[-sequence.unseen] = state.ids[-1]
            sequence.unseen -= 1
            if state.prepares and not sequence.unprepared:
                sequence.unprepared = True
                self._unprepared[request.job.tenant].append(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish([sequence])
        if sequence.work.condense:
            sequence.reads = [sequence.work.condense(np.concatenate(sequence.reads))]
        sequence.request.unfinished -= 1
        if not sequence.request.unfinished:
            self._progress.append((sequence.request, None))

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not sequence.finished:
            self.scheduler.finish(sequence.request.sequences)
            self._progress.append((sequence.request, error))


def _not_finite(sequence: Sequence) -> LoramuxError:
    if sequence.request.adapter is None:
        return LoramuxError("The model's output is not finite on this input. Serve it with a wider `dtype`.")
    return InvalidAdapter(
        "The adapter's weights overflow on this input, so the model's output is not finite. Check its `lora_alpha`, "
        "or upload an earlier checkpoint."
    )

"""A job's state inside the engine."""

import itertools
import time
from array import array
from collections.abc import Callable
from collections.abc import Sequence as Rows
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loramux.engine.attention.pages import Owner, PageName
from loramux.engine.lora.table import AdapterSpec
from loramux.jobs import Event, Job, Stage
from loramux.tasks.work import Pass, Plan

Emit = Callable[[list[Event]], None]

NO_ADAPTER = -1  # the adapter slot of the bare base, and of a sequence that has not pinned its own


@dataclass(eq=False, slots=True)
class Request:
    job: Job
    emit: Emit
    cost: int  # tokens, as estimated before tokenizing
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None  # its first step
    cached_tokens: int = 0  # of its first sequence's prompt, taken from the prefix cache
    first_token_at: float | None = None
    step_seconds: float = 0.0
    adapter: AdapterSpec | None = None
    plans: list[Plan] = field(default_factory=list)
    sequences: list["Sequence"] = field(default_factory=list)
    unfinished: int = 0
    answer_bytes: int = 0  # as far as planning could tell
    enqueued: bool = False  # planning is over, and the loop's thread has it
    cancelled: bool = False  # its room in the queue is given back, though it may not have ended yet
    ended: bool = False

    @property
    def owner(self) -> Owner:
        return self.job.tenant, self.job.digest

    @property
    def cold(self) -> bool:
        """Whether it waited for its adapter to load."""
        return bool(self.adapter and self.adapter.loads and self.adapter.loads[-1][1] > self.arrived)

    def count_tokens(self) -> tuple[int, int]:
        """Those of its prompts, and those generated so far."""
        read = sum(plan.prompt_tokens or sum(len(work.ids) for work in plan.passes) for plan in self.plans)
        passes = (work for plan in self.plans for work in plan.passes)
        return read, sum(work.state.generated for work in passes if work.state)

    def stages(self, ended: float) -> list[Stage]:
        started = self.started or ended
        stages = [("queue", self.arrived, started)]
        # A load that another request began counts from this one's arrival.
        for start, end in self.adapter.loads if self.adapter else ():
            if end > self.arrived and start < started:
                stages.append(("adapter_load", max(start, self.arrived), min(end, started)))
        if self.started:
            stages.append(("prefill", started, self.first_token_at or ended))
        if self.first_token_at:
            stages.append(("decode", self.first_token_at, ended))
        return [Stage(name, start - self.arrived, end - self.arrived) for name, start, end in stages]


@dataclass(eq=False, slots=True)
class Sequence:
    """Progress is one number, `computed`. A prefill, a decode step and a restart differ only in what remains."""

    request: Request
    index: int  # of its first answer, among the request's generated sequences
    work: Pass
    # Zeros for the adapter's virtual tokens, then the text, then what was generated. A token that the host has not
    # yet seen stands as ~n, where n is its place among those that its step sampled.
    ids: list[int]
    rows: Rows[int]  # positions in `ids` to read
    averaged: bool = False  # its rows are averaged before the head
    width: int = 1  # beams
    max_length: int = 0  # of `ids`, if it generates
    preset: int = 0  # leading positions whose keys and values come from the adapter
    computed: int = 0  # counted when a step is launched, as is `rows_read`
    rows_read: int = 0
    unseen: int = 0  # how many of `ids` the host has not yet seen
    reads: list[np.ndarray] = field(default_factory=list)
    adapter_slot: int = NO_ADAPTER
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    page_names: list[PageName] = field(default_factory=list)
    published: int = 0  # how many of its pages the prefix cache has been offered
    unprepared: bool = False  # its next token waits for `StepLoop` to have time for its state
    fresh: bool = True  # has not run since it last got its pages
    launched: bool = False  # an encoder's: the scheduler has let go of it
    finished: bool = False
    last_token_at: float | None = None
    key: int = field(default_factory=itertools.count().__next__)  # unique

    @property
    def remaining(self) -> int:
        return len(self.ids) - self.computed

    @property
    def prompt_length(self) -> int:
        """With the adapter's virtual tokens."""
        adapter = self.request.adapter
        return len(self.work.ids) + (adapter.traits.virtual_tokens if adapter else 0)

    @property
    def has_forked(self) -> bool:
        """Whether it is a beam search past its prompt. `ids` then only counts each beam's tokens."""
        return self.width > 1 and len(self.ids) > self.prompt_length

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from stored pages: a row that is still to be read must be run."""
        return self.rows[self.rows_read] if self.rows_read < len(self.rows) else len(self.ids) - 1

    def read(self) -> np.ndarray | None:
        if len(self.reads) > 1:
            self.reads = [np.concatenate(self.reads)]
        return self.reads[0] if self.reads else None


class Chunk(NamedTuple):
    """The next `tokens` tokens of a sequence, to run in one step."""

    sequence: Sequence
    tokens: int
    last: bool  # it reaches the end of the sequence's `ids`

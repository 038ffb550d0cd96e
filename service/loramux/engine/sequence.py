"""A job's state inside the engine."""

import time
from collections.abc import Callable
from collections.abc import Sequence as Rows
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loramux.adapters.adapter import Adapter
from loramux.engine.pages import Owner, PageName
from loramux.jobs import Event, Job
from loramux.tasks.work import Pass, Plan

Emit = Callable[[list[Event]], None]


@dataclass(eq=False, slots=True)
class Request:
    job: Job
    emit: Emit
    cost: int  # tokens, as estimated before tokenizing
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    adapter: Adapter | None = None  # pinned in the cache until the request ends
    plans: list[Plan] = field(default_factory=list)
    sequences: list["Sequence"] = field(default_factory=list)
    unfinished: int = 0
    enqueued: bool = False  # planning is over, and the loop's thread has it
    cancelled: bool = False  # its room in the queue is given back, though it may not have ended yet
    ended: bool = False

    @property
    def owner(self) -> Owner:
        return self.job.tenant, self.job.digest


@dataclass(eq=False, slots=True)
class Sequence:
    """Progress is one number, `computed`. A prompt, a new token and a restart differ only in what remains."""

    request: Request
    index: int  # of its first answer, among the request's generated sequences
    work: Pass
    ids: list[int]  # zeros for the adapter's virtual tokens, then the text, then what was generated
    rows: Rows[int]  # positions in `ids` to read
    averaged: bool = False  # its rows are averaged before the head
    width: int = 1  # beams
    preset: int = 0  # leading positions whose keys and values come from the adapter
    computed: int = 0
    rows_read: int = 0
    reads: list[np.ndarray] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    page_names: list[PageName] = field(default_factory=list)
    fresh: bool = True  # has not run since it last got its pages
    last_token_at: float | None = None

    @property
    def remaining(self) -> int:
        return len(self.ids) - self.computed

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

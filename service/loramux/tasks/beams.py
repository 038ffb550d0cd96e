"""Beam search, choosing as transformers does."""

from typing import NamedTuple

import numpy as np

from loramux.parameters import GenerationParameters
from loramux.tasks.rules import Rules
from loramux.tasks.work import IMPOSSIBLE, Choice, Line, Written
from loramux.tasks.writer import SequenceWriter


class _Beam(NamedTuple):
    score: float
    ids: list[int]
    logprobs: list[float]
    parent: int = 0


class BeamSearch:
    """When it ends, each of `writers` is given one of the best beams, and turns it into text."""

    def __init__(
        self, parameters: GenerationParameters, rules: Rules, lead: list[int], writers: list[SequenceWriter]
    ) -> None:
        self.width = parameters.num_beams or 1
        # Enough that `width` of them go on, however many end.
        self.candidates = max(2, 1 + len(rules.end_ids)) * self.width
        self.limit, self.runs_ahead, self.done = rules.limit, False, False
        self._parameters, self._rules, self._lead, self._writers = parameters, rules, lead, writers
        self._running = [_Beam(0.0, [], [])]
        self._finished: list[_Beam] = []  # best first, with the length penalty in their scores

    @property
    def ids(self) -> list[int]:
        return self._running[0].ids

    @property
    def generated(self) -> int:
        return sum(writer.generated for writer in self._writers)

    def lines(self, ahead: int) -> list[Line]:
        rules, lead, count = self._rules, self._lead, len(self.ids)
        return [
            Line(
                self._parameters,
                lead,
                ids,
                rules.banned(lead, ids, count),
                rules.forced(count),
                parent=parent,
            )
            for _, ids, _, parent in self._running
        ]

    def accept(self, rows: list[list[float]], read: np.ndarray | None) -> list[Written]:
        scores, ids, logprobs = np.split(np.array(rows, dtype=np.float32), 3, axis=1)
        totals = scores + np.array([beam.score for beam in self._running], dtype=np.float32)[:, None]
        length = len(self.ids) + 1
        penalty = length ** (
            1.0 if self._parameters.length_penalty is None else self._parameters.length_penalty
        )
        running = []
        for rank, place in enumerate(
            np.argsort(-totals, axis=None, kind="stable")[: self.candidates].tolist()
        ):
            at = parent, _ = divmod(place, totals.shape[1])
            if rank and totals[at] <= IMPOSSIBLE:
                break
            before = self._running[parent]
            beam = _Beam(
                float(totals[at]),
                [*before.ids, int(ids[at])],
                [*before.logprobs, float(logprobs[at])],
                parent,
            )
            ends = beam.ids[-1] in self._rules.end_ids and not self._parameters.ignore_eos
            if not ends and length < self._rules.limit:
                running.append(beam)
            elif rank < self.width:
                self._finished.append(beam._replace(score=beam.score / penalty))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: self.width]
        self.done = not running or (
            len(self._finished) == self.width
            and (
                bool(self._parameters.early_stopping)
                or running[0].score / penalty <= self._finished[-1].score
            )
        )
        if not self.done:
            self._running = running[: self.width]
            return []
        return [written for index in range(len(self._writers)) for written in self._write(index)]

    def _write(self, index: int) -> list[Written]:
        writer, beam = self._writers[index], self._finished[min(index, len(self._finished) - 1)]
        written = []
        for id, logprob in zip(beam.ids, beam.logprobs, strict=True):
            if not writer.done:  # A stop string may end it early.
                written.append((index, writer.add(Choice(id, logprob), None), writer.result))
        return written

"""Beam search, choosing as transformers does."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loramux.tasks.decoding import Decoding
from loramux.tasks.sequence_state import SequenceState
from loramux.tasks.work import IMPOSSIBLE, Choice, GenerationState, Line, NewToken


class _Beam(NamedTuple):
    score: float
    ids: list[int]
    logprobs: list[float]
    parent: int = 0


class BeamSearch:
    """When it ends, each of `states` is given one of the best beams, and turns it into text."""

    def __init__(
        self, decoding: Decoding, ignore_eos: bool, lead: list[int], states: list[SequenceState]
    ) -> None:
        self.width, rules = decoding.beams, decoding.rules
        # Enough that `width` of them go on, however many end.
        self.candidates = max(2, 1 + len(rules.end_ids)) * self.width
        self.limit, self.runs_ahead, self.prepares, self.done = rules.limit, False, False, False
        self._decoding, self._rules, self._lead, self._states = decoding, rules, lead, states
        self._end_ids = () if ignore_eos else rules.end_ids
        self._running = [_Beam(0.0, [], [])]
        self._finished: list[_Beam] = []  # best first, with the length penalty in their scores

    @property
    def ids(self) -> list[int]:
        return self._running[0].ids

    @property
    def generated(self) -> int:
        return sum(state.generated for state in self._states)

    def lines(self, ahead: int) -> list[Line]:
        rules, sampling, count = self._rules, self._decoding.sampling, len(self.ids)
        texts = [array("i", self._lead + beam.ids) for beam in self._running]
        return [
            Line(
                sampling,
                text,
                len(self._lead),
                rules.banned(text, count),
                rules.forced(count),
                parent=beam.parent,
            )
            for text, beam in zip(texts, self._running, strict=True)
        ]

    def lines_after(self, draft: Sequence[int]) -> list[Line]:
        return []

    def accept(self, rows: list[list[float]], read: np.ndarray | None) -> list[NewToken]:
        scores, ids, logprobs = np.split(np.array(rows, dtype=np.float32), 3, axis=1)
        totals = scores + np.array([beam.score for beam in self._running], dtype=np.float32)[:, None]
        length = len(self.ids) + 1
        exponent, early_stopping = self._decoding.length_penalty, self._decoding.early_stopping
        running: list[_Beam] = []
        for rank, place in enumerate(
            np.argsort(-totals, axis=None, kind="stable")[: self.candidates].tolist()
        ):
            at = parent, _ = divmod(place, totals.shape[1])
            if len(running) == self.width or (rank and totals[at] <= IMPOSSIBLE):
                break
            before = self._running[parent]
            beam = _Beam(
                float(totals[at]),
                [*before.ids, int(ids[at])],
                [*before.logprobs, float(logprobs[at])],
                parent,
            )
            if beam.ids[-1] not in self._end_ids and length < self._rules.limit:
                running.append(beam)
            elif rank < self.width:
                self._finished.append(beam._replace(score=beam.score / length**exponent))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: self.width]
        best_length = self.limit if early_stopping == "never" and exponent > 0 else length
        self.done = not running or (
            len(self._finished) == self.width
            and (
                early_stopping is True or running[0].score / best_length**exponent <= self._finished[-1].score
            )
        )
        if not self.done:
            self._running = running
            return []
        return [written for index in range(len(self._states)) for written in self._write(index)]

    def _write(self, index: int) -> list[NewToken]:
        state, beam = self._states[index], self._finished[min(index, len(self._finished) - 1)]
        written = []
        for id, logprob in zip(beam.ids, beam.logprobs, strict=True):
            if not state.done:  # A stop string may end it early.
                written.append((index, state.add(Choice(id, logprob), None), state.result))
        return written


def searching(
    decoding: Decoding, ignore_eos: bool, lead: list[int], states: list[SequenceState]
) -> list[GenerationState]:
    """What to run: each sequence by itself, or one beam search for them all."""
    return [BeamSearch(decoding, ignore_eos, lead, states)] if decoding.beams > 1 else list(states)

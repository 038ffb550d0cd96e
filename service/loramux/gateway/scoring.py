"""Scores a version on a gate's examples beside the live one, and gives the verdict."""

import asyncio
import json
import time
from typing import Any, cast

from loramux.datafiles.cases import Case
from loramux.datafiles.examples import ScoredTask
from loramux.datafiles.measures import measure_for
from loramux.errors import (
    DeadlineExceeded,
    InvalidAdapter,
    InvalidInput,
    LoramuxError,
    Overloaded,
    TooLarge,
    Unavailable,
)
from loramux.gateway import gate_examples
from loramux.gateway.shadows import RunInBackground
from loramux.gateway.types import InferenceRequest
from loramux.store.gates import GateContent, Verdict
from loramux.store.records import Regression, Tenant, Version

RETRY_SECONDS = 0.1
PATIENCE_SECONDS = 300.0  # for an example that gets no answer, as when a version's files are missing
_IN_FLIGHT = 8
_REGRESSIONS_KEPT = 20
_CHARACTERS_KEPT = 300
_ROUNDING = 1e-9  # so that a drop of exactly `max_drop` passes


class Scoring:
    def __init__(
        self, run: RunInBackground, tenant: Tenant, gate: GateContent, version: Version, live: Version | None
    ) -> None:
        self.scored = 0  # examples
        self._run, self._tenant, self._gate = run, tenant, gate
        self._version, self._live = version, live
        self._metric = gate_examples.metric_of(gate.task)
        self._cases = gate_examples.cases_of(gate)
        self._measure = measure_for(cast(ScoredTask, gate.task), self._cases)
        self._parameters = gate_examples.parameters_of(gate.task, self._measure.parameters | gate.parameters)
        # By version, for each example: a prediction, or the error with which the version refused it.
        self._answers: dict[int, dict[int, Any]] = {version.version: {}}
        self._live_error: LoramuxError | None = None

    async def verdict(self) -> Verdict:
        live_number = self._live.version if self._live else None
        remaining = iter(self._cases)

        async def work() -> None:
            for case in remaining:
                await asyncio.gather(self._ask(self._version, case), self._ask_live(case))
                self.scored += 1

        workers = [asyncio.create_task(work()) for _ in range(_IN_FLIGHT)]
        try:
            await asyncio.gather(*workers)
            score = self._score(self._version)
        except LoramuxError as error:
            return Verdict(f"It could not be scored. {error}", live_version=live_number)
        finally:
            for worker in workers:
                worker.cancel()
        live_score = self._live_score()
        lost = [case for case in self._cases if not self._is_right(self._version, case)]
        if live_score is not None:
            assert self._live is not None
            lost = [case for case in lost if self._is_right(self._live, case)]
        regressions = tuple(
            self._regression(case, live_score is not None) for case in lost[:_REGRESSIONS_KEPT]
        )
        return Verdict(
            self._failure(score, live_score), score, live_number, live_score, len(lost), regressions
        )

    async def _ask_live(self, case: Case) -> None:
        if self._live and not self._live_error:
            try:
                await self._ask(self._live, case)
            except LoramuxError as error:
                self._live_error = error

    async def _ask(self, version: Version, case: Case) -> None:
        """A busy or absent engine makes it wait. That must never count as a wrong answer."""
        task, answers = self._gate.task, self._answers.setdefault(version.version, {})
        inputs = [gate_examples.input_of(task, case.input)]
        request = InferenceRequest(
            f"{version.name}@{version.version}", task, inputs, self._parameters, "gate"
        )
        give_up_at = None
        while case.row not in answers:
            try:
                done = await self._run(self._tenant, version, request, "gate")
                answers[case.row] = self._measure.prediction(gate_examples.result_of(task, done.results[0]))
            except (InvalidInput, TooLarge, InvalidAdapter) as refusal:
                answers[case.row] = refusal
            except Overloaded:
                await asyncio.sleep(RETRY_SECONDS)
            except (Unavailable, DeadlineExceeded):
                give_up_at = give_up_at or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > give_up_at:
                    raise
                await asyncio.sleep(10 * RETRY_SECONDS)

    def _score(self, version: Version) -> float:
        """Raises if the version refused every example. Each that it refused counts as wrong."""
        answers = self._answers[version.version]
        answered = [case for case in self._cases if not isinstance(answers[case.row], LoramuxError)]
        if not answered:
            raise answers[0]
        score = self._measure.score(answered, [answers[case.row] for case in answered])[self._metric]
        return score * (len(answered) / len(self._cases))

    def _live_score(self) -> float | None:
        try:
            return self._score(self._live) if self._live and not self._live_error else None
        except LoramuxError as error:
            self._live_error = error
            return None

    def _is_right(self, version: Version, case: Case) -> bool:
        answer = self._answers[version.version][case.row]
        return (
            not isinstance(answer, LoramuxError) and self._measure.score([case], [answer])[self._metric] == 1
        )

    def _failure(self, score: float, live_score: float | None) -> str | None:
        gate, own = self._gate, f"Its {self._metric} is {score:.4f}"
        if gate.min_score is not None and score < gate.min_score - _ROUNDING:
            return f"{own}, and `min_score` is {gate.min_score:g}."
        if gate.max_drop is None or self._live is None:
            return None
        live = self._live.version
        if live_score is None:
            return f"Version {live} could not be scored, so `max_drop` cannot be checked. {self._live_error}"
        if live_score - score > gate.max_drop + _ROUNDING:
            return f"{own} against version {live}'s {live_score:.4f}, and `max_drop` is {gate.max_drop:g}."
        return None

    def _regression(self, case: Case, with_live: bool) -> Regression:
        def shown(answer: Any) -> str:
            if isinstance(answer, LoramuxError):
                return _text(f"(refused) {answer}")
            answer = self._measure.show(case, answer)
            return _text(", ".join(answer) if isinstance(answer, list) else answer)

        live = shown(self._answers[self._live.version][case.row]) if self._live and with_live else None
        own = self._answers[self._version.version][case.row]
        return Regression(case.row, _text(case.input), shown(case.expected), shown(own), live)


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CHARACTERS_KEPT else f"{text[:_CHARACTERS_KEPT]}…"

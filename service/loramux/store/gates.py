"""An adapter's gate, and the scoring of its versions from start to verdict.

A gateway holds a scoring for a few seconds at a time. If it dies, another takes the scoring up from the beginning.
The verdict and the change of traffic are one transaction, so neither happens without the other.
"""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from loramux.errors import NotFound
from loramux.store import schema
from loramux.store.database import Database
from loramux.store.records import Evaluation, Gate, Regression
from loramux.store.releases import AdapterEditor

HOLD_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class GateContent:
    task: str
    examples: list[dict[str, Any]]  # each with `inputs` and `expected`
    min_score: float | None = None
    max_drop: float | None = None
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Verdict:
    failure: str | None  # why it failed
    score: float | None = None
    live_version: int | None = None
    live_score: float | None = None
    regression_count: int = 0
    regressions: tuple[Regression, ...] = ()


def read_gate(database: Database, tenant_id: str, name: str) -> GateContent:
    own = {"tenant_id": tenant_id, "name": name}
    with database.reading() as connection:
        content = connection.execute(schema.gates.select().filter_by(**own)).first()
        if content is None:
            raise NotFound(f"`{name}` has no gate.")
        gate = Gate(**connection.execute(schema.adapters.select().filter_by(**own)).one().gate)
    return GateContent(gate.task, content.examples, gate.min_score, gate.max_drop, content.parameters)


class GateEditor(AdapterEditor):
    def set_gate(self, content: GateContent, metric: str) -> Gate:
        """Versions that are being scored begin again. Other verdicts stand."""
        self._require()
        self._erase_gate()
        stored = {"examples": content.examples, "parameters": content.parameters}
        self._execute(schema.gates.insert(), self._own | stored)
        self._gate = Gate(content.task, metric, len(content.examples), content.min_score, content.max_drop)
        self._forget_examples()
        self._save("set_gate", dataclasses.asdict(self._gate))
        return self._gate

    def delete_gate(self) -> None:
        """Versions that are being scored are left with no verdict and no traffic."""
        self._require()
        if self._gate is None:
            raise NotFound(f"`{self._name}` has no gate.")
        self._erase_gate()
        self._forget_examples()
        self._save("delete_gate", {})

    def take(self, number: int, scorer: str) -> bool:
        """Begin a scoring, unless another gateway holds it."""
        evaluation = self._running(number)
        if evaluation is None or evaluation.held_until > time.time():
            return False
        self._hold(number, dataclasses.replace(evaluation, scorer=scorer, scored=0), HOLD_SECONDS)
        return True

    def report(self, number: int, scorer: str, scored: int) -> bool:
        """Hold a scoring for longer. False if it is no longer this scorer's."""
        evaluation = self._running(number)
        if evaluation is None or evaluation.scorer != scorer:
            return False
        self._hold(number, dataclasses.replace(evaluation, scored=scored), HOLD_SECONDS)
        return True

    def conclude(self, number: int, scorer: str, verdict: Verdict) -> None:
        evaluation = self._running(number)
        if evaluation is None or evaluation.scorer != scorer:
            return
        live = self._read().live_beside(number)
        if verdict.live_version != (live and live.version):  # It must be compared with the new one.
            self._hold(number, dataclasses.replace(evaluation, scorer=None), 0)
            return
        evaluation = dataclasses.replace(
            evaluation,
            state="failed" if verdict.failure else "passed",
            reason=verdict.failure or evaluation.reason,
            scored=evaluation.total,
            score=verdict.score,
            live_version=verdict.live_version,
            live_score=verdict.live_score,
            regression_count=verdict.regression_count,
            regressions=verdict.regressions,
        )
        self._set_evaluation(number, evaluation)
        if not verdict.failure and (notice := self._release(number, evaluation.activate)):
            self._set_evaluation(number, evaluation := dataclasses.replace(evaluation, reason=notice))
        shown = ("metric", "score", "live_version", "live_score", "reason")
        detail = {name: value for name in shown if (value := getattr(evaluation, name)) is not None}
        self._save(f"gate_{evaluation.state}", {"version": number, **detail})

    def _running(self, number: int) -> Evaluation | None:
        evaluation = self._versions[number].evaluation if number in self._versions else None
        return evaluation if evaluation and evaluation.state == "running" else None

    def _hold(self, number: int, evaluation: Evaluation, seconds: float) -> None:
        """Gateways see it, but it is no change to the adapter: the ETag and the history stay as they are."""
        self._set_evaluation(number, dataclasses.replace(evaluation, held_until=time.time() + seconds))
        self._execute(
            schema.adapters.update().filter_by(**self._own).values(stamp=self._transaction.revision)
        )

    def _forget_examples(self) -> None:
        for number, version in self._versions.items():
            running = self._running(number)
            if running and self._gate:
                self._start_scoring(number, running.activate, running.started_at)
            elif running:
                self._set_evaluation(number, None)
            elif version.evaluation and version.evaluation.regressions:
                self._set_evaluation(number, dataclasses.replace(version.evaluation, regressions=()))

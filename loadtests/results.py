"""Everything that a run measured, and the rows that set it against the targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from loadtests.stats import Summary
from loadtests.workloads import Case

LORAMUX = "loramux"


@dataclass(frozen=True)
class Measurement:
    name: str
    system: str
    case: Case | None  # None for a load that its scenario makes itself
    summary: Summary


@dataclass
class Results:
    hardware: str
    measurements: list[Measurement] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)  # what is not a load's summary, by scenario
    finished: list[str] = field(default_factory=list)  # scenarios that loramux ran to their end
    failures: list[str] = field(default_factory=list)  # steps that did not finish
    step_seconds: dict[str, float] = field(default_factory=dict)

    def find(self, name: str, system: str = LORAMUX) -> Summary | None:
        return next((m.summary for m in self.measurements if (m.name, m.system) == (name, system)), None)

    def series(self, prefix: str) -> dict[str, list[Measurement]]:
        """The measurements whose names start so, by system."""
        series: dict[str, list[Measurement]] = {}
        for measurement in self.measurements:
            if measurement.name.startswith(prefix):
                series.setdefault(measurement.system, []).append(measurement)
        return series


@dataclass(frozen=True)
class Target:
    relation: Literal["at least", "at most"]
    bound: float

    def is_met(self, ratio: float) -> bool:
        return ratio >= self.bound if self.relation == "at least" else ratio <= self.bound


@dataclass(frozen=True)
class Row:
    work: str
    target_text: str
    measured: str
    ratio: float | None = None  # None if a side of it was not measured
    target: Target | None = None  # None if the figure is only reported
    ratio_format: str = "{:.2f}×"
    spoiled: str = ""  # why the ratio proves nothing, such as wrong answers

    @property
    def verdict(self) -> str:
        if self.spoiled:
            return f"void: {self.spoiled}"
        if self.ratio is None:
            return "not measured"
        if self.target is None:
            return "reported"
        return "met" if self.target.is_met(self.ratio) else "missed"


def spoiled_by(*summaries: Summary | None) -> str:
    errors = sum(summary.errors for summary in summaries if summary)
    return f"{errors} wrong, failed or refused" if errors else ""


Figure = Literal["requests/s", "tokens/s", "ms"]


def figure_of(summary: Summary | None, figure: Figure) -> float | None:
    if summary is None or summary.latency is None:
        return None
    return {
        "requests/s": summary.requests_per_second,
        "tokens/s": summary.generated_tokens_per_second,
        "ms": summary.latency.p50,
    }[figure]


def compare(
    work: str,
    target_text: str,
    target: Target | None,
    figure: Figure,
    ours: Summary | None,
    other: Summary | None,
) -> Row:
    values = figure_of(ours, figure), figure_of(other, figure)
    measured = " against ".join("–" if value is None else f"{value:,.1f}" for value in values)
    ratio = values[0] / values[1] if values[0] and values[1] else None
    return Row(work, target_text, f"{measured} {figure}", ratio, target, spoiled=spoiled_by(ours, other))


def against_fastest(
    work: str, times: float, figure: Figure, ours: Summary | None, peers: Sequence[tuple[str, Summary | None]]
) -> Row:
    """Its ratio is of speeds, so more is better even in ms. A slower peer's wrong answers are only noted."""
    names = [name for name, _ in peers]
    text, target = f"{times:g}× as fast as the faster of {' and '.join(names)}", Target("at least", times)
    rows = {name: compare(work, text, target, figure, ours, summary) for name, summary in peers}
    speeds = {name: row.ratio ** (-1 if figure == "ms" else 1) for name, row in rows.items() if row.ratio}
    if len(speeds) < len(rows):
        return next(rows[name] for name in rows if name not in speeds)
    name = min(speeds, key=speeds.__getitem__)
    notes = [f"{other} had {spoiled_by(own)}" for other, own in peers if other != name and spoiled_by(own)]
    return replace(
        rows[name], measured=f"{rows[name].measured} ({'; '.join([name, *notes])})", ratio=speeds[name]
    )

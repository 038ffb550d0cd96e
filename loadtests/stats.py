"""What happened to each request, and the figures that sum it up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np

# "wrong": answered, but not as the reference would; "refused": 429; "failed": any other error, or no answer.
Outcome = Literal["ok", "wrong", "refused", "failed"]


@dataclass(slots=True)
class Sample:
    """One request. Times are `time.perf_counter` seconds."""

    due: float  # when it should have been sent, so that a stalled sender hides no waiting
    finished: float = 0.0
    outcome: Outcome = "ok"
    error: str = ""
    prompt_tokens: int = 0
    token_times: list[float] = field(default_factory=list)  # when each generated token arrived
    repeated_tokens: int = 0  # of those, how many repeat the prompt; known once the stream is judged


@dataclass
class Run:
    """One timed stretch of load. It ends with its last answer, so every request's work lies inside it."""

    started: float
    samples: list[Sample]
    client_cpu_seconds: float = 0.0
    server_cpu_seconds: float = 0.0

    @property
    def answered(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.outcome == "ok"]

    @property
    def seconds(self) -> float:
        return max(sample.finished for sample in self.samples) - self.started

    def answered_between(self, start: float, end: float) -> list[Sample]:
        """The answers that arrived in a window, given in seconds after the run started."""
        return [sample for sample in self.answered if start <= sample.finished - self.started < end]


@dataclass(frozen=True)
class Percentiles:
    """Milliseconds."""

    p50: float
    p95: float
    p99: float


@dataclass(frozen=True)
class Summary:
    """Repeats of one load. Rates are the median repeat's, of right answers only; percentiles pool all."""

    outcomes: dict[Outcome, int]
    first_error: str
    requests_per_second: float
    requests_per_second_by_repeat: list[float]
    prompt_tokens_per_second: float
    generated_tokens_per_second: float
    repeated_share: float  # of generated tokens
    latency: Percentiles | None
    time_to_first_token: Percentiles | None
    time_between_tokens: Percentiles | None
    client_cpu_ms: float  # a request
    server_cpu_ms: float

    @property
    def faults(self) -> int:
        return self.outcomes.get("wrong", 0) + self.outcomes.get("failed", 0)

    @property
    def errors(self) -> int:
        return self.faults + self.outcomes.get("refused", 0)


def percentiles(seconds: Sequence[float]) -> Percentiles | None:
    if not seconds:
        return None
    return Percentiles(*(float(value) * 1000 for value in np.percentile(seconds, [50, 95, 99])))


def summarize(runs: Sequence[Run]) -> Summary:
    runs = [run for run in runs if run.samples]
    if not runs:
        raise ValueError("No request was sent. Give the run more time.")
    samples = [sample for run in runs for sample in run.samples]
    answered = [sample for run in runs for sample in run.answered]
    streams = [sample for sample in answered if sample.token_times]
    rates = [len(run.answered) / run.seconds for run in runs]
    prompt_rates = [sum(sample.prompt_tokens for sample in run.answered) / run.seconds for run in runs]
    token_rates = [sum(len(sample.token_times) for sample in run.answered) / run.seconds for run in runs]
    generated = sum(len(sample.token_times) for sample in streams)
    refusals_last = sorted(samples, key=lambda sample: sample.outcome == "refused")
    return Summary(
        outcomes=dict(Counter(sample.outcome for sample in samples)),
        first_error=next((sample.error for sample in refusals_last if sample.error), ""),
        requests_per_second=float(np.median(rates)),
        requests_per_second_by_repeat=rates,
        prompt_tokens_per_second=float(np.median(prompt_rates)),
        generated_tokens_per_second=float(np.median(token_rates)),
        repeated_share=sum(sample.repeated_tokens for sample in streams) / max(generated, 1),
        latency=percentiles([sample.finished - sample.due for sample in answered]),
        time_to_first_token=percentiles([sample.token_times[0] - sample.due for sample in streams]),
        time_between_tokens=percentiles(
            [later - earlier for sample in streams for earlier, later in pairwise(sample.token_times)]
        ),
        client_cpu_ms=1000 * sum(run.client_cpu_seconds for run in runs) / len(samples),
        server_cpu_ms=1000 * sum(run.server_cpu_seconds for run in runs) / len(samples),
    )


def fitted_growth(positions: Sequence[float], values: Sequence[float]) -> float:
    """How far a least-squares line through the points rises from the first position to the last."""
    slope, _ = np.polyfit(positions, values, 1)
    return float(slope) * (positions[-1] - positions[0])

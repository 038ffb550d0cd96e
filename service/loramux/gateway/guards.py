"""Judges a canary against its guard's bounds.

A trial is judged again whenever counts arrive, so each test is strict: the canary's best plausible figure must
be past the bound and past the live versions' worst plausible one. A fault that both share rolls nothing back.
"""

import math
from typing import NamedTuple

from loramux.store.records import Guard
from loramux.store.tallies import Tally, Trial

_Z = 3.0  # standard deviations
_MIN_ERRORS = 5
_MIN_TIMED = 30  # requests on each side


class Breach(NamedTuple):
    reason: str
    measured: dict[str, float]


def judge(guard: Guard, trial: Trial, has_live: bool) -> Breach | None:
    """`has_live` is false when the canary has all the traffic."""
    canary, live = trial.canary, trial.live
    counted = {"requests": canary.requests, "live_requests": live.requests}
    if guard.max_error_rate is not None and canary.errors >= _MIN_ERRORS:
        allowed = max(guard.max_error_rate, _error_rate(live, _Z) if has_live else 0)
        if _error_rate(canary, -_Z) > allowed:
            beside = f", against {live.errors} of {live.requests} on the rest" if has_live else ""
            return Breach(
                f"Version {guard.version} failed {canary.errors} of {canary.requests} requests{beside}, and "
                f"`max_error_rate` is {guard.max_error_rate:g}.",
                counted | {"errors": canary.errors, "live_errors": live.errors},
            )
    timed = min(canary.latency.total(), live.latency.total())
    ratio = guard.max_latency_ratio
    if ratio is not None and timed >= _MIN_TIMED and _median(canary, -_Z) > ratio * _median(live, _Z):
        own, other = _median(canary), _median(live)
        return Breach(
            f"Version {guard.version} took a median of {own * 1000:.0f} ms over {canary.requests} requests, against "
            f"{other * 1000:.0f} ms over {live.requests} on the rest, and `max_latency_ratio` is {ratio:g}.",
            counted | {"median_seconds": own, "live_median_seconds": other},
        )
    return None


def _error_rate(tally: Tally, z: float) -> float:
    """An end of Wilson's interval: the lower for a negative `z`."""
    errors, requests = tally.errors, tally.requests
    variance = errors * (requests - errors) / requests if requests else 0.0
    return (errors + z * z / 2 + z * math.sqrt(variance + z * z / 4)) / (requests + z * z)


def _median(tally: Tally, z: float = 0.0) -> float:
    """An end of the median's interval, which holds for any distribution of latency."""
    return tally.quantile(0.5 + z / 2 / math.sqrt(tally.latency.total())) or 0.0

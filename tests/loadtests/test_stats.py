import pytest

from loadtests.stats import Run, Sample, fitted_growth, percentiles, summarize


def run_of(answers: int, seconds: float) -> Run:
    return Run(10.0, [Sample(10.0, 10.0 + seconds, prompt_tokens=5) for _ in range(answers)])


def test_percentiles_are_in_milliseconds() -> None:
    found = percentiles([index / 1000 for index in range(101)])
    assert found and (found.p50, found.p95, found.p99) == pytest.approx((50, 95, 99))
    assert percentiles([]) is None


def test_the_rate_is_the_median_repeats() -> None:
    summary = summarize([run_of(10, 1), run_of(1000, 1), run_of(40, 2)])
    assert summary.requests_per_second == 20
    assert summary.prompt_tokens_per_second == 100


def test_only_right_answers_count_but_all_take_time() -> None:
    run = run_of(8, 1)
    run.samples += [
        Sample(10, 12, "wrong", "first"),
        Sample(10, 10.1, "refused"),
        Sample(10, 11, "failed", "x"),
    ]
    summary = summarize([run])
    assert summary.requests_per_second == 4
    assert (summary.faults, summary.errors, summary.first_error) == (2, 3, "first")
    assert summary.latency and summary.latency.p99 == pytest.approx(1000)


def test_token_gaps_stay_within_their_stream() -> None:
    streams = [Sample(0, 1, token_times=[0.5, 0.6, 0.7]), Sample(3, 4, token_times=[3.5, 3.6, 3.7])]
    summary = summarize([Run(0, streams)])
    assert summary.time_to_first_token and summary.time_to_first_token.p99 == pytest.approx(500)
    assert summary.time_between_tokens and summary.time_between_tokens.p99 == pytest.approx(100)
    assert summary.generated_tokens_per_second == 1.5


def test_a_window_holds_the_answers_that_arrived_in_it() -> None:
    run = Run(10, [Sample(10, 10.5), Sample(10, 11.5), Sample(11, 11.6, "refused"), Sample(11, 12.5)])
    assert [sample.finished for sample in run.answered_between(1, 2)] == [11.5]


def test_growth_follows_the_trend_and_not_a_spike() -> None:
    assert fitted_growth([0, 10, 20], [5, 7, 9]) == pytest.approx(4)
    assert fitted_growth([0, 10, 20], [5, 50, 5]) == pytest.approx(0, abs=1e-9)

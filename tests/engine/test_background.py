"""Work that no caller waits for, and how a step's time is shared."""

import pytest

from loramux.engine.spare_time import SpareTime
from loramux.errors import Overloaded
from loramux.jobs import Failed
from tests.support.engines import LocalEngine

TEXT = "The man went to the [MASK]."


def share_taken(kind, fullness):
    """Of a minute of 10 ms steps, each of which takes 5 ms of background work if it is allowed."""
    spare, taken, elapsed = SpareTime(), 0.0, 0.0
    while elapsed < 60:
        extra = 0.005 * spare.allows(kind)
        spare.record(0.01 + extra, fullness, {None: 0.01, kind: extra})
        taken, elapsed = taken + extra, elapsed + 0.01 + extra
    return taken / elapsed


def test_background_work_fills_spare_room_and_takes_a_small_share_of_a_busy_engine():
    assert share_taken("shadow", 0.3) == pytest.approx(1 / 3)
    assert 0.015 < share_taken("shadow", 1) < 0.03
    assert 0.15 < share_taken("gate", 1) < 0.21


@pytest.fixture(scope="module")
def engine(base_paths):
    with LocalEngine(base_paths["bert"], max_batch_tokens=64) as running:
        yield running


def test_a_steps_time_is_shared_among_its_rows(engine):
    engine.engine.take_stats()
    with engine.paused():
        calls = [engine.start("fill-mask", *[TEXT] * count) for count in (1, 2)]
    one, two = (call.done().step_seconds for call in calls)
    assert two == pytest.approx(2 * one)
    assert [one + two] == pytest.approx(engine.engine.take_stats().observations["step_duration_seconds"])


def test_callers_go_first_and_a_shadow_is_dropped_when_they_wait(engine):
    engine.engine._spare_time.record(60, 0, {})
    with engine.paused():
        shadow, gate = (engine.start("fill-mask", TEXT, background=kind) for kind in ("shadow", "gate"))
        live = engine.start("fill-mask", *[TEXT] * 12)
        requests = [engine.engine._requests[call.job.id] for call in (live, gate)]
    with pytest.raises(Overloaded, match="no time to spare"):
        shadow.done()
    assert gate.result() == live.result()
    order = [request.started for request in requests]
    assert order[0] < order[1]


def test_a_cancelled_generation_says_what_it_used(base_paths):
    with LocalEngine(base_paths["llama"]) as engine:
        whole = engine.start("text-generation", "Hello", max_new_tokens=1).done()
        call = engine.start("text-generation", "Hello", stream=True, max_new_tokens=200, ignore_eos=True)
        call.next_event()
        with engine.paused():
            engine.engine.cancel(call.job.id)
        while not isinstance(ending := call.next_event(), Failed):
            assert len(call.deltas) < 200
    assert (ending.prompt_tokens, ending.generated_tokens) == (whole.prompt_tokens, len(call.deltas))
    assert ending.step_seconds > 0

import dataclasses

import pytest

from loadtests.simulation import Parameters, simulate

THREE = Parameters(replicas=3, adapters=100, tenants=1, room=40, requests=6000, rate=1500)


def test_routing_by_adapter_finds_nine_in_ten_loaded_where_chance_does_not():
    routed, chance = simulate(THREE, "loramux"), simulate(THREE, "random")
    assert routed.hit_rate > 0.9 > 0.75 > chance.hit_rate
    assert routed.busiest < 1.4


def test_an_idle_fleet_answers_in_one_step_or_a_load_and_a_step():
    idle = dataclasses.replace(THREE, rate=0.1, requests=400, token_ms=0)
    outcome = simulate(idle, "loramux")
    assert (outcome.median_ms, outcome.p99_ms) == pytest.approx((idle.step_ms, idle.load_ms + idle.step_ms))

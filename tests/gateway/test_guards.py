import asyncio
import contextlib
import random

import numpy as np
import pytest

from loramux import errors
from loramux.gateway.guards import judge
from loramux.store.records import Guard
from loramux.store.tallies import Tally, Trial
from tests.gateway.rig import User, until

GUARD = Guard(max_error_rate=0.05, max_latency_ratio=2, version=2)


def rollout(chance, error_rate=0.01, slowdown=1.0, from_write=0):
    """How many writes pass before the guard trips, or None. Latency is heavy-tailed, and bursts hit both sides."""
    share, rate, trial = chance.choice([0.05, 0.1, 0.5]), chance.choice([10, 30, 100]), Trial(0)
    for write in range(30):
        batch, burst = Trial(0), chance.choice([1, 3, 10], p=[0.85, 0.1, 0.05])
        outage = chance.random() < 0.01
        for is_canary, side in ((True, batch.canary), (False, batch.live)):
            changed = is_canary and write >= from_write
            side.requests = int(chance.poisson(rate * (share if is_canary else 1 - share)))
            side.errors = int(
                chance.binomial(side.requests, 1 if outage else error_rate if changed else 0.01)
            )
            median = 0.02 * burst * (slowdown if changed else 1)
            for seconds in (median * chance.lognormal(0, 0.8, side.requests - side.errors)).tolist():
                side.observe(seconds)
        trial = Trial.read(trial.followed_by(batch).stored())
        if judge(GUARD, trial, has_live=True):
            return write
    return None


def test_healthy_canaries_are_left_alone_in_1000_noisy_rollouts():
    chance = np.random.default_rng(0)
    alarms = sum(rollout(chance, slowdown=chance.uniform(0.8, 1.5)) is not None for _ in range(1000))
    assert alarms <= 10


@pytest.mark.parametrize("fault", [{"error_rate": 1}, {"slowdown": 8}])
def test_bad_canaries_are_caught(fault):
    chance = np.random.default_rng(1)
    # The rest are those of the quietest rollouts, whose canary gets about 15 requests in all.
    assert sum(rollout(chance, **fault) is not None for _ in range(100)) >= 75


def test_a_good_past_does_not_hide_a_bad_present():
    trial = Trial(0)
    for _ in range(1000):
        trial = trial.followed_by(Trial(0, Tally(100), Tally(900)))
    for _ in range(3):
        trial = trial.followed_by(Trial(0, Tally(100, 100), Tally(900)))
    assert judge(GUARD, trial, has_live=True)


@pytest.mark.parametrize(
    ("canary", "live"), [((4, 4), (90, 0)), ((100, 100), (900, 900)), ((50, 50), (0, 0))]
)
def test_too_few_requests_or_a_shared_fault_prove_nothing(canary, live):
    assert judge(GUARD, Trial(0, Tally(*canary), Tally(*live)), has_live=True) is None


async def ask_until_rolled_back(users, text="hello", rounds=100):
    for _ in range(rounds):
        await asyncio.gather(*(user.ask("intent", text) for user in users * 20), return_exceptions=True)
        if (await users[0].adapter("intent")).guard is None:
            return True
    return False


@pytest.mark.anyio
@pytest.mark.parametrize(("word", "measured"), [("broken", "errors"), ("slow", "median_seconds")])
async def test_a_failing_canary_is_rolled_back_once_with_two_gateways(rig, user, word, measured):
    random.seed(0)
    for each in ("zero", "one", word):  # The last goes live, and is then made a canary in two stages.
        await user.upload("intent", each)
    await user.route("intent", {2: 90, 3: 10})
    await user.route("intent", {2: 60, 3: 40}, guard=Guard(0.05, 2))
    far = await User.of(await rig.add_gateway(), user.secret)
    assert await ask_until_rolled_back([user, far])
    await far.stats("intent", 3)
    await user.stats("intent", 3)

    [line] = [each for each in await user.history("intent") if each.action == "rollback"]
    assert (line.actor, line.detail["version"], line.detail["traffic"]) == ("server", 3, {"2": 100})
    assert line.detail["measured"][measured] > 0
    assert f"{line.detail['measured']['requests']} requests" in line.detail["reason"]
    assert (await far.adapter("intent")).previous_traffic == {1: 100}
    assert (await user.upload("intent", word)).traffic == {2: 100}


@pytest.mark.anyio
async def test_a_canary_with_all_the_traffic_gives_it_back(user):
    await user.upload("intent", "one")
    await user.upload("intent", "broken")
    await user.route("intent", None, guard=Guard(0.05))
    assert await ask_until_rolled_back([user])
    assert await user.traffic("intent") == {1: 100}


@pytest.mark.anyio
async def test_mistakes_pinned_requests_and_a_lost_base_do_not_count(rig, user):
    await user.upload("intent", "one")
    await user.upload("intent", "two")
    await user.route("intent", None, guard=Guard(0))
    assert not await ask_until_rolled_back([user], text="", rounds=3)
    for _ in range(10):
        with contextlib.suppress(errors.DeadlineExceeded):
            await user.ask("intent@2", "sleep 1", timeout=0.001)
    rig.replica.kill()
    await until(lambda: rig.gateway._pools["toy"].state != "ready")
    assert not await ask_until_rolled_back([user], rounds=3)
    stats = await user.stats("intent", 2)
    assert (stats.requests, stats.errors) == (130, 10)
    assert (await user.adapter("intent")).guard

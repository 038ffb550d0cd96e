"""Bases that scale to zero, and bases that come and go."""

import asyncio

import pytest

from loramux import errors
from tests.gateway.rig import LocalFleet, Rig, metric, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def idle(tmp_path):
    """A rig whose base has given up its replica, and a user with an adapter for it."""
    async with Rig(tmp_path, bases={"toy": {"model": "first", "replicas": {"min": 0, "max": 1}}}) as rig:
        user = await rig.user()
        await user.upload("intent", "one")
        rig.replica.kill()
        await until(lambda: rig.gateway._pools["toy"].state == "idle")
        yield rig, user


async def test_requests_and_uploads_wake_an_idle_base_and_wait_for_it(idle):
    rig, user = idle
    assert metric(rig.gateway, "base_up", base="toy") == 1
    assert not rig.fleets["toy"].woken.is_set()
    waiting = asyncio.gather(user.ask("intent"), user.ask("toy"), user.upload("other", "two"))
    await rig.fleets["toy"].woken.wait()
    rig.add_replica()
    assert (await waiting)[:2] == [("intent@1", "one"), ("toy", "base")]
    assert await user.ask("other") == ("other@1", "two")


async def test_a_request_waits_only_until_its_deadline_and_the_base_still_wakes(idle):
    rig, user = idle
    with pytest.raises(errors.DeadlineExceeded, match="was idle, and had not loaded"):
        await user.ask("intent", timeout=0.05)
    replica = await rig.join_replica()
    assert replica.engine.seen == []
    assert await user.ask("intent") == ("intent@1", "one")


async def test_a_base_that_wakes_with_other_weights_serves_no_old_adapter(idle):
    rig, user = idle
    waiting = asyncio.create_task(user.ask("intent"))
    await rig.fleets["toy"].woken.wait()
    rig.add_replica(model="second")
    with pytest.raises(errors.BaseChanged):
        await waiting


async def test_a_base_that_cannot_wake_fails_its_callers(idle):
    rig, user = idle
    waiting = asyncio.create_task(user.ask("intent"))
    await rig.fleets["toy"].woken.wait()
    rig.fleets["toy"].failed = True
    with pytest.raises(errors.Unavailable, match="has no replica"):
        await waiting
    assert metric(rig.gateway, "base_up", base="toy") == 0


async def test_a_removed_base_finishes_its_requests_and_its_adapters_return_with_it(tmp_path):
    async with Rig(tmp_path, bases={"toy": {"model": "first"}, "other": {"model": "second"}}) as rig:
        user = await rig.user()
        await user.upload("intent", "one")
        running = asyncio.create_task(user.ask("intent", "sleep 0.2"))
        await until(lambda: rig.replica.engine.running)
        rig.gateway.set_bases({"other": rig.fleets["other"]})
        with pytest.raises(errors.LoramuxError, match="`toy`"):
            await user.ask("intent")
        assert await user.ask("other") == ("other", "base")
        assert await running == ("intent@1", "one")

        rig.fleets["toy"] = LocalFleet()
        rig.add_replica()
        rig.gateway.set_bases(rig.fleets)
        await until(lambda: "toy" in rig.gateway.base_tasks())
        assert await user.ask("intent") == ("intent@1", "one")

import asyncio
import contextlib
import random
import sqlite3

import pytest

from loramux.errors import Overloaded
from loramux.store.records import Shadow
from tests.gateway.rig import metric, until

pytestmark = pytest.mark.anyio


async def shadowed(rig, user, word, percent=100):
    await user.upload("intent", "echo")
    await user.upload("intent", word, activate=False)
    await user.route("intent", None, shadow=Shadow(2, percent))


async def settled(rig, user):
    await until(lambda: not rig.gateway.inference._shadows._tasks)
    stats = await user.stats("intent", 2)
    return stats.compared, stats.agreed, stats.dropped


async def test_agreement_is_counted_and_no_text_is_kept(rig, user):
    await shadowed(rig, user, "echo but private-b")
    for text in ("private-a", "private-b", "private-c"):
        assert await user.ask("intent", text) == ("intent@1", text)
    await user.infer("intent", inputs=["private-a", "private-b"])
    await user.ask("intent@1")  # A caller that names a version is not the name's traffic.
    assert await settled(rig, user) == (5, 3, 0)
    assert metric(rig.gateway, "requests_total") == 5
    usage = (await rig.gateway.usage.list(user.caller, ["version"])).items
    assert [(row["requests"], row["prompt_tokens"]) for row in usage] == [(5, 15), (0, 0)]
    assert usage[1]["compute_seconds"] > 0
    with contextlib.closing(sqlite3.connect(rig.config.data_dir / "catalog.sqlite")) as database:
        assert "private" not in "".join(database.iterdump())


async def test_only_its_share_is_copied(rig, user):
    random.seed(0)
    await shadowed(rig, user, "echo 2", percent=25)
    for _ in range(100):
        await asyncio.gather(*(user.ask("intent") for _ in range(4)))
    compared, agreed, dropped = await settled(rig, user)
    assert 70 < compared + dropped < 130
    assert agreed == compared


async def test_a_stream_is_compared_as_a_whole(rig, user):
    await shadowed(rig, user, "other")
    async with user.stream("intent", 3) as stream:
        assert (
            "".join([delta.token.text async for deltas in stream for delta in deltas]) == "echo0 echo1 echo2 "
        )
    assert await settled(rig, user) == (1, 0, 0)


async def test_a_shadow_that_fails_disagrees_and_harms_no_caller(rig, user):
    await shadowed(rig, user, "broken")
    assert await user.ask("intent") == ("intent@1", "hello")
    assert await settled(rig, user) == (1, 0, 0)


async def test_shadows_that_hang_take_none_of_the_tenants_places(rig, monkeypatch):
    user, engine = await rig.user(max_concurrent_requests=1), rig.replica.engine
    await shadowed(rig, user, "two")
    step = engine._step
    monkeypatch.setattr(engine, "_step", lambda each: [] if each.job.background else step(each))
    for _ in range(20):
        assert await user.ask("intent") == ("intent@1", "hello")
    assert sum(job.background == "shadow" for job in engine.seen) == 8
    assert (await user.stats("intent", 2)).dropped == 12
    monkeypatch.undo()


async def test_a_busy_engine_is_left_alone_for_a_while(rig, user, monkeypatch):
    def submit(job, emit):
        if job.background:
            refused.append(job)
            raise Overloaded
        accept(job, emit)

    refused, accept = [], rig.replica.engine.submit
    await shadowed(rig, user, "two")
    monkeypatch.setattr(rig.replica.engine, "submit", submit)
    monkeypatch.setattr("loramux.gateway.shadows._PAUSE_SECONDS", 60)
    for _ in range(10):
        await user.ask("intent")
        await settled(rig, user)
    assert (await settled(rig, user), len(refused)) == ((0, 0, 10), 1)

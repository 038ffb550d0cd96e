"""Envelopes, streams, deadlines, and replicas that come and go."""

import asyncio
import itertools
import pickle
import random

import pytest

from loramux import errors
from loramux.gateway import engine_client
from loramux.serving import host
from tests.gateway.rig import Rig, User, metric, until

pytestmark = pytest.mark.anyio


def envelopes(replica):
    return [call[2] for call in replica.peer.calls if call[0] == "post" and call[2].jobs]


async def test_requests_that_wait_together_travel_together(rig, user):
    await user.ask("toy")
    await asyncio.gather(*(user.ask("toy") for _ in range(50)))
    assert [len(envelope.jobs) for envelope in envelopes(rig.replica)] == [1, 50]


async def test_a_slow_job_holds_back_neither_its_envelope_nor_the_next(rig, user):
    slow, quick = (asyncio.create_task(user.ask("toy", text)) for text in ("sleep 60", "hello"))
    await quick
    await user.ask("toy")
    assert len(envelopes(rig.replica)[0].jobs) == 2
    assert not slow.done()
    slow.cancel()


async def test_a_bad_job_fails_alone(user):
    deep = []
    for _ in range(5000):
        deep = [deep]
    texts = ["hello", "", deep, "\ud800", "hello"]
    outcomes = await asyncio.gather(*(user.ask("toy", text) for text in texts), return_exceptions=True)
    assert [isinstance(each, errors.InvalidInput) for each in outcomes] == [False, True, True, False, False]


async def test_the_first_token_goes_at_once_and_later_ones_wait_for_company(rig, user, monkeypatch):
    monkeypatch.setattr(host, "COALESCE_SECONDS", 60)
    async with user.stream("toy", 30) as stream:
        batches = [deltas async for deltas in stream]
    assert len(batches) == 2
    assert len(batches[0]) < 30
    assert (
        "".join(delta.token.text for delta in itertools.chain(*batches)) == stream.answer.results[0][0].text
    )


async def test_streams_share_messages(rig, user):
    async def read():
        async with user.stream("toy", 60) as stream:
            return [delta.token.id async for deltas in stream for delta in deltas]

    assert await asyncio.gather(*(read() for _ in range(8))) == [list(range(60))] * 8
    messages = [pickle.loads(call[3]) for call in rig.peers[rig.gateway].calls if call[0] == "deliver"]
    assert 3 < len(messages) < 8 * 60 / 4


@pytest.mark.parametrize("streamed", [False, True])
async def test_leaving_stops_the_job_and_frees_the_slot(rig, streamed):
    user = await rig.user(max_concurrent_requests=1)
    if streamed:
        async with user.stream("toy", 100_000) as stream:
            await anext(aiter(stream))
    else:
        call = asyncio.create_task(user.ask("toy", "sleep 60"))
        await until(lambda: rig.replica.engine.running)
        with pytest.raises(errors.RateLimited, match="max_concurrent_requests"):
            await user.ask("toy")
        call.cancel()
    await until(lambda: not rig.replica.engine.running)
    await user.ask("toy")
    assert metric(rig.gateway, "requests_total", status="cancelled") == 1
    assert (metric(rig.gateway, "generation_tokens_total") > 0) == streamed


async def test_a_deadline_reaches_the_engine_and_holds_even_if_it_ignores_it(rig, user):
    with pytest.raises(errors.DeadlineExceeded):
        await user.ask("toy", "sleep 60", timeout=0.2)
    assert rig.replica.engine.seen[-1].timeout == 0.2
    await until(lambda: not rig.replica.engine.running)
    await user.ask("toy", timeout=1e300)
    assert rig.replica.engine.seen[-1].timeout == rig.config.limits.max_timeout_seconds


async def test_requests_on_a_killed_replica_are_retried_on_a_living_one(rig, user):
    await rig.join_replica()
    calls = asyncio.gather(*(user.ask("toy", "sleep 0.3") for _ in range(20)))
    await until(lambda: len(rig.replica.engine.running) >= 5)
    rig.replica.kill()
    assert await calls == [("toy", "base")] * 20


async def test_a_stream_that_has_begun_is_failed_rather_than_repeated(rig, user):
    with pytest.raises(errors.Unavailable, match="stopped"):
        async with user.stream("toy", 100_000) as stream:
            spare = await rig.join_replica()
            rig.replica.kill()
            async for _ in stream:
                pass
    assert not spare.engine.seen


async def test_a_request_that_stalls_engines_is_tried_on_two_at_most(rig, user):
    replicas = [rig.replica, await rig.join_replica(), await rig.join_replica()]
    with pytest.raises(errors.Unavailable):
        await user.ask("toy", "stall")
    assert sum(replica.engine.stalled for replica in replicas) == 2
    assert await user.ask("toy") == ("toy", "base")


@pytest.mark.parametrize("fault", ["killed", "stalled", "frozen"])
async def test_with_no_replica_callers_are_told_and_service_returns(rig, user, fault, monkeypatch):
    monkeypatch.setattr(engine_client, "SILENCE_SECONDS", 0.3)
    waiting = asyncio.create_task(user.ask("toy", "sleep 60"))
    await until(lambda: rig.replica.engine.running)
    if fault == "killed":
        rig.replica.kill()
    elif fault == "stalled":
        rig.replica.engine.stalled = True
    else:
        rig.replica.peer.open.clear()
        rig.fleets["toy"].replicas.clear()
    with pytest.raises(errors.Unavailable):
        await waiting
    with pytest.raises(errors.Unavailable, match="no replica"):
        await user.ask("toy")
    readiness = await rig.gateway.readiness()
    assert (readiness.ready, readiness.bases) == (False, {"toy": "unavailable"})

    await rig.join_replica()
    assert await user.ask("toy") == ("toy", "base")
    assert (await rig.gateway.readiness()).ready


async def test_one_base_down_leaves_the_gateway_ready(tmp_path):
    async with Rig(tmp_path, bases={"toy": {"model": "first"}, "other": {"model": "second"}}) as rig:
        rig.replica.kill()
        await until(lambda: not metric(rig.gateway, "base_up", base="toy"))
        assert (await rig.gateway.readiness()).ready


async def test_a_replica_that_is_scaled_away_finishes_its_work_and_gets_no_more(rig, user):
    async with user.stream("toy", 100) as stream:
        spare = await rig.join_replica()
        closing = asyncio.create_task(rig.replica.host.close(30))
        await asyncio.sleep(0.1)
        await asyncio.gather(*(user.ask("toy") for _ in range(10)))
        assert len([delta async for deltas in stream for delta in deltas]) == 100
    await closing
    assert (len(rig.replica.engine.seen), len(spare.engine.seen)) == (1, 10)


async def test_a_dead_gateways_jobs_are_cancelled(rig, user):
    async with user.stream("toy", 100_000):
        rig.peers[rig.gateway].dead = True
        await until(lambda: not rig.replica.engine.running)
        assert len(rig.replica.engine.seen) == 1


async def test_an_adapter_keeps_to_one_replica_until_that_is_busy(rig, user):
    replicas = [rig.replica, await rig.join_replica()]
    for index in range(12):
        await user.upload(f"name-{index}", f"word-{index}")
        await user.ask(f"name-{index}"), await user.ask(f"name-{index}")
    resident = [len(replica.engine.resident) for replica in replicas]
    assert sum(resident) == 12
    assert min(resident) > 0

    before = [len(replica.engine.seen) for replica in replicas]
    await asyncio.gather(*(user.ask("name-0") for _ in range(100)))
    assert min(len(each.engine.seen) - count for each, count in zip(replicas, before, strict=True)) > 40


@pytest.mark.parametrize("seed", range(3))
async def test_whatever_happens_each_request_ends_once_and_rightly(rig, user, seed):
    chance = random.Random(seed)
    words = {f"intent@{(await user.upload('intent', word)).version.version}": word for word in "abc"}
    await rig.gateway.adapters.set_traffic(user.caller, "intent", {1: 34, 2: 33, 3: 33})
    users = [user, await User.of(await rig.add_gateway(), user.secret)]
    replicas = rig.fleets["toy"].replicas

    async def generate(who, timeout):
        async with who.stream("intent", 8, timeout=timeout) as stream:
            text = "".join([delta.token.text async for deltas in stream for delta in deltas])
        assert text == "".join(f"{words[stream.model]}{index} " for index in range(8))

    async def classify(who, timeout):
        model, word = await who.ask("intent", f"sleep {chance.random() / 20}", timeout=timeout)
        assert words[model] == word

    calls = []
    for _ in range(300):
        work = chance.choice([generate, classify])(chance.choice(users), chance.choice([0.001, 0.02, 30, 30]))
        calls.append(asyncio.create_task(work))
        await asyncio.sleep(chance.random() / 300)
        if chance.random() < 0.2:
            chance.choice(calls[-10:]).cancel()
        if chance.random() < 0.03:
            rig.add_replica()
            chance.choice(replicas[:-1]).kill()
    outcomes = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 20)

    allowed = (type(None), asyncio.CancelledError, errors.DeadlineExceeded, errors.Unavailable)
    assert [each for each in outcomes if not isinstance(each, allowed)] == []
    assert outcomes.count(None) > 20
    assert sum(metric(each.gateway, "requests_total") for each in users) == len(calls)
    await until(lambda: not any(each.engine.running for each in replicas if not each.peer.dead))
    await rig.gateway.adapters.delete(user.caller, "intent")
    await until(lambda: not rig.blobs())  # A request left open would hold them.


async def test_a_small_job_is_sent_ahead_of_another_tenants_large_ones(rig, user):
    quiet, [client] = await rig.user("quiet"), rig.gateway._pools["toy"].clients.values()
    rig.replica.peer.open.clear()
    large = asyncio.gather(*(user.ask("toy", f"{n}" * 900_000) for n in range(9)))
    await until(lambda: len(client.jobs) == 9)
    small = asyncio.create_task(quiet.ask("toy", "small"))
    await until(lambda: len(client.jobs) == 10)
    already_sent = 10 - len(client._unsent)
    rig.replica.peer.open.set()
    await asyncio.gather(large, small)
    order = [job.inputs[0][0] for job in rig.replica.engine.seen]
    assert order.index("s") == already_sent < 8
    assert "".join(order).replace("s", "") == "012345678"

"""Which replica gets a job."""

import asyncio
import random
from collections import Counter

import pytest

from loramux.gateway.router import ReplicaLoad, Router
from loramux.gateway.types import InferenceRequest
from loramux.jobs import Job
from loramux.parameters import Chat, GenerationParameters, Message
from tests.gateway.rig import User, until


def job(adapter):
    return Job("", "acme", "text-classification", ["hello"], None, f"adapter-{adapter}")


def replicas(count):
    return [ReplicaLoad(f"replica-{n}") for n in range(count)]


def send(loads, adapter, tokens=100):
    chosen = Router().choose(loads, job(adapter), tokens, None)
    chosen.add(job(adapter), tokens)
    return chosen.name


def test_adapters_spread_evenly_and_only_those_of_a_lost_replica_move():
    def homes(loads):
        return [Router().choose(loads, job(adapter), 100, None).name for adapter in range(5000)]

    before, after = homes(replicas(5)), homes(replicas(4)[::-1])
    assert list(Counter(before).values()) == pytest.approx([1000] * 5, rel=0.1)
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"replica-4"}
    assert list(Counter(after).values()) == pytest.approx([1250] * 4, rel=0.1)


@pytest.mark.parametrize("adapter", range(5))
def test_a_hot_adapter_spreads_in_its_own_order_whichever_replica_is_idlest(adapter):
    def order(seed):
        loads, chance = replicas(10), random.Random(seed)
        for load in loads:
            load.others = chance.randrange(2000, 2200)
        return list(dict.fromkeys(send(loads, adapter) for _ in range(60)))[:3]

    assert len(order(0)) == 3
    assert all(order(seed) == order(0) for seed in range(10))


def test_one_adapter_alone_loads_every_replica_alike():
    loads = replicas(3)
    for _ in range(300):
        send(loads, 0)
    assert max(load.own for load in loads) <= 1.2 * 10_000


def test_an_adapter_is_hot_though_each_gateway_sees_little_of_it():
    loads = replicas(2)
    home = send(loads, 0)
    next(load for load in loads if load.name == home).others = 300
    assert send(loads, 0) != home


def test_a_large_job_does_not_wait_behind_another_to_save_a_load():
    loads = replicas(2)
    first = [send(loads, 0, tokens=50_000) for _ in range(3)]
    assert set(first) == {"replica-0", "replica-1"}


def test_load_is_tokens_and_not_requests():
    loads = replicas(2)
    home = send(loads, 0, tokens=5)
    assert {send(loads, 0, tokens=100) for _ in range(2)} == {home}
    loads = replicas(2)
    next(load for load in loads if load.name == home).add(job(1), 10_000)
    assert send(loads, 0) != home


@pytest.mark.anyio
async def test_a_chat_stays_with_its_prefix_on_either_gateway(rig, user):
    async def say(who, *texts):
        messages = [Message(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
        parameters = GenerationParameters(max_new_tokens=1)
        request = InferenceRequest("toy", "text-generation", [Chat(messages)], parameters, "rest")
        await who.gateway.inference.infer(who.caller, request)
        return next(one for one in both if request.inputs in [job.inputs for job in one.engine.seen])

    both = [rig.replica, await rig.join_replica()]
    other = await User.of(await rig.add_gateway(), user.secret)
    pool = other.gateway._pools["toy"]
    await until(lambda: len(pool.clients) == 2)
    home = await say(user, "first")
    busy = asyncio.create_task(user.ask("toy", "sleep 60 " + "word " * 3000))
    await until(lambda: home.engine.running)
    away = await say(user, "second")
    busy.cancel()
    assert away is not home
    await until(lambda: not home.engine.running and len(pool._router._chats) == 2)
    await until(lambda: not any(client.load.others for client in pool.clients.values()))

    for who in (user, other):
        assert await say(who, "second", "a reply", f"and {id(who)}") is away
        assert await say(who, f"a new chat {id(who)}") is home

"""Calls over the Unix socket, on the loop that replicas use and on asyncio's own."""

import asyncio
import contextlib
import os
import random

import pytest
import uvloop

from loramux.gateway.wire import PeerLost
from loramux.serving import local_calls

pytestmark = pytest.mark.skipif(not local_calls.AVAILABLE, reason="needs Linux")


class Target:
    def __init__(self):
        self.heard = []

    def echo(self, value):
        self.heard.append(value)
        return value

    def fail(self):
        raise ValueError


@pytest.fixture(params=[uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def run(request):
    """Runs `test(caller, target)`, with the target listening."""

    async def main(test):
        name, target = local_calls.new_name(), Target()
        with contextlib.closing(await local_calls.listen(name, target)):
            async with asyncio.timeout(30):
                await test(local_calls.Caller(name), target)

    return lambda test: request.param(main(test))


def test_calls_made_together_keep_their_order_and_get_their_own_replies(run):
    draw = random.Random(0)
    values = [draw.randbytes(size) for size in [20 << 20, 0, *(2 ** draw.randrange(21) for _ in range(50))]]

    async def test(caller, target):
        assert await asyncio.gather(*(caller.call("echo", value) for value in values)) == values
        assert target.heard == values

    run(test)


@pytest.mark.parametrize("size", [1, 5 << 20])
def test_a_cancelled_call_never_answers_the_next(run, size):
    async def test(caller, _):
        for turns in range(12):
            abandoned = asyncio.create_task(caller.call("echo", bytes(size)))
            for _ in range(turns):
                await asyncio.sleep(0)
            abandoned.cancel()
            assert await caller.call("echo", turns) == turns

    run(test)


def test_a_method_that_raises_loses_its_call_only(run):
    async def test(caller, _):
        with pytest.raises(PeerLost):
            await caller.call("fail")
        assert await caller.call("echo", 1) == 1

    run(test)


def test_a_name_that_nobody_has_is_told_apart_from_a_lost_call():
    with pytest.raises(local_calls.NotListening):
        asyncio.run(local_calls.Caller(local_calls.new_name()).call("echo", 1))


@pytest.mark.parametrize(("stranger", "error"), [(0, local_calls.NotListening), (1, PeerLost)])
def test_each_side_refuses_another_user(run, monkeypatch, stranger, error):
    """The caller checks first, and then the listener. One of them takes itself for another user."""
    users = [os.geteuid(), os.geteuid()]
    users[stranger] += 1

    async def test(caller, target):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(os, "geteuid", iter(users).__next__)
            await caller.call("echo", 1)
        assert target.heard == []

    run(test)

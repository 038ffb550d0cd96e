"""A flooder with a backlog, whose own connections are read only in bursts."""

import asyncio
import random
import socket
import struct

import pytest

from loramux.api import shedding
from loramux.gateway import throttle
from tests.gateway.floods import ROUTE, listening, post, refused
from tests.gateway.rig import ADMIN, until
from tests.support.certificates import make_certificate

pytestmark = pytest.mark.anyio

BARE_BASE = ROUTE.replace("intent", "toy")


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    """Parking reads beneath the loop's transports, and the two differ."""
    return "asyncio", {"use_uvloop": request.param}


@pytest.fixture(autouse=True)
def one_request_is_a_backlog(monkeypatch):
    monkeypatch.setattr(throttle, "BACKLOG_REQUESTS", 0)


@pytest.fixture
async def flood(tmp_path, monkeypatch):
    async with listening(tmp_path, monkeypatch) as flood:
        await flood.start()
        yield flood


def parked(flood) -> int:
    return len(list(flood.listeners._api.config.http.shedder.parking))


async def refused_once(flood):
    """A connection that has carried the flooder's key alone."""
    connection = await flood.open()
    assert (await connection.ask(post(flood.user.secret))).status == 429
    return connection


async def stop_bursts(monkeypatch):
    monkeypatch.setattr(shedding, "BURST_SECONDS", 600)
    await asyncio.sleep(2 * throttle.BURST_SECONDS)  # for the last one


async def test_a_parked_connection_is_refused_as_any_other_and_served_once_there_is_room(flood):
    connection = await refused_once(flood)
    reply = await connection.ask(post(flood.user.secret))
    assert (reply.status, reply.body, parked(flood)) == (429, flood.by_route.body, 1)
    assert (refused(flood.rig.gateway), flood.routed) == (4, 1)

    await flood.rig.gateway.tenants.update(ADMIN, "acme", {"max_concurrent_requests": 2})
    for _ in range(2):
        assert (await connection.ask(post(flood.user.secret))).body[0][0]["label"] == "loud"
    await until(lambda: parked(flood) == 1)


@pytest.mark.parametrize("ending", ["backlog", "refusals"])
async def test_parking_ends_with_the_flood(flood, monkeypatch, ending):
    connection = await refused_once(flood)
    assert parked(flood) == 1
    if ending == "refusals":
        monkeypatch.setattr(shedding, "_FLOODER_SECONDS", 0.01)
        await connection.ask(post(flood.user.secret))
        await until(lambda: not parked(flood))
    flood.occupant.cancel()
    await asyncio.wait([flood.occupant])
    await until(lambda: not parked(flood))
    await stop_bursts(monkeypatch)
    assert (await connection.ask(post(flood.user.secret))).status == 200


async def test_a_flooder_without_a_backlog_is_not_parked(flood, monkeypatch):
    """Its few places would stand empty between bursts."""
    monkeypatch.setattr(throttle, "BACKLOG_REQUESTS", 1)
    await refused_once(flood)
    assert not parked(flood)


async def test_other_tenants_connections_and_shared_ones_wait_for_no_burst(flood, monkeypatch):
    quiet = await flood.rig.user("quiet")
    await refused_once(flood)
    own, shared = await flood.open(), await flood.open()
    for connection in (own, shared):
        assert (await connection.ask(post(quiet.secret, path=BARE_BASE))).status == 200
    for _ in range(2):
        assert (await shared.ask(post(flood.user.secret))).status == 429
    assert parked(flood) == 1

    await stop_bursts(monkeypatch)
    for connection in (own, shared):
        assert (await connection.ask(post(quiet.secret, path=BARE_BASE))).status == 200


async def test_a_proxy_that_shares_its_connections_delays_another_tenant_once(flood, monkeypatch):
    quiet = await flood.rig.user("quiet")
    pool = [await refused_once(flood) for _ in range(3)]
    assert parked(flood) == 3
    assert (await pool[0].ask(post(quiet.secret, path=BARE_BASE))).status == 200
    pool.append(await refused_once(flood))

    await stop_bursts(monkeypatch)
    for connection in pool:
        assert (await connection.ask(post(quiet.secret, path=BARE_BASE))).status == 200


async def test_a_deleted_key_is_unknown_at_once(flood):
    connection = await refused_once(flood)
    await flood.rig.gateway.tenants.delete_key(ADMIN, "acme", flood.user.caller.actor)
    assert (await connection.ask(post(flood.user.secret))).status == 401


async def test_stopping_answers_what_has_arrived_and_closes_the_idle(flood, monkeypatch):
    asking, idle = await refused_once(flood), await refused_once(flood)
    await stop_bursts(monkeypatch)
    asked = asyncio.create_task(asking.ask(post(flood.user.secret)))
    assert not (await asyncio.wait([asked], timeout=0.1))[0]
    await flood.listeners.drain()
    assert (await asked).status == 429
    assert await asyncio.wait_for(idle.reader.read(), 10) == b""


async def test_tls_connections_are_shed_and_never_parked(tmp_path, monkeypatch):
    async with listening(tmp_path, monkeypatch, tls=make_certificate(tmp_path)) as flood:
        await flood.start()
        connection = await refused_once(flood)
        assert (await connection.ask(post(flood.user.secret))).status == 429
        assert (parked(flood), flood.routed) == (0, 1)


@pytest.mark.parametrize("seed", range(2))
async def test_callers_that_come_and_go_get_their_own_answers_in_order(flood, seed):
    """New connections take the descriptors of those that left while parked."""
    quiet, loud = await flood.rig.user("quiet"), flood.user.secret
    kinds = {
        loud: [
            *[(429, {})] * 6,
            (429, {"chunked": True}),
            (429, {"text": "a" * 200_000}),
            (404, {"path": "/nowhere"}),
        ],
        quiet.secret: [(200, {"path": BARE_BASE})],
    }
    most_parked = 0

    async def call(chance):
        nonlocal most_parked
        for _ in range(4):
            connection, key = await flood.open(), chance.choice([loud, loud, quiet.secret])
            for _ in range(3):
                sent = [
                    (f"{chance.random()}", *chance.choice(kinds[key]))
                    for _ in range(chance.choice([1, 1, 2]))
                ]
                data = b"".join(post(key, request_id, **options) for request_id, _, options in sent)
                cut = chance.choice([len(data), chance.randrange(180, 400)])
                await connection.send_in_two(data, cut, chance)
                for request_id, status, _ in sent:
                    reply = await connection.reply()
                    assert (reply.headers["x-request-id"], reply.status) == (request_id, status)
                most_parked = max(most_parked, parked(flood))
            connection.writer.write(chance.choice([b"", post(key)]))
            if chance.random() < 0.5:  # leaves with a reset
                own_socket = connection.writer.get_extra_info("socket")
                own_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.writer.close()

    await asyncio.gather(*(call(random.Random(f"{seed} {caller}")) for caller in range(12)))
    assert most_parked > 2
    await until(lambda: not parked(flood))

"""A flood's refusals, which skip ASGI, held against the route's own. On real listeners and sockets."""

import asyncio
import random

import pytest

from loramux.api import shedding
from loramux.api.http import MAX_PIPELINED_REQUESTS
from tests.gateway.floods import ROUTE, listening, post, refused
from tests.gateway.rig import ADMIN, metric, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def flood(log_lines, tmp_path, monkeypatch):
    async with listening(tmp_path, monkeypatch) as flood:
        await flood.start()
        yield flood


@pytest.fixture
def no_bursts(monkeypatch):
    """Whatever is held stays held."""
    monkeypatch.setattr(shedding, "BURST_SECONDS", 600)


async def test_a_shed_request_is_answered_counted_and_logged_as_the_route_would(flood, log_lines):
    for reply in (flood.by_route, flood.shed):
        assert reply.headers.pop("date")
    assert flood.shed == flood.by_route
    assert (flood.shed.status, flood.shed.body["code"]) == (429, "rate_limited")

    labels = {"tenant": "acme", "status": "rate_limited"}
    route = {"base": "toy", "task": "text-classification", "protocol": "rest"}
    assert metric(flood.rig.gateway, "requests_total", **labels, **route) == 2
    assert metric(flood.rig.gateway, "adapter_requests_total", **labels, adapter="intent", version="1") == 2
    by_route, shed = [line | {"time": 0, "seconds": 0} for line in log_lines() if line["event"] == "request"]
    assert shed == by_route


async def test_a_burst_counts_each_refusal_under_its_model_and_answers_each_with_its_id(flood):
    models = ["intent", "toy", "unknown"] * 50  # more than one turn takes
    connections = [await flood.connect() for _ in models]
    asks = [
        connection.ask(post(flood.user.secret, f"id-{index}", ROUTE.replace("intent", model)))
        for index, (connection, model) in enumerate(zip(connections, models, strict=True))
    ]
    replies = [(reply.status, reply.headers["x-request-id"]) for reply in await asyncio.gather(*asks)]
    assert replies == [(429, f"id-{index}") for index in range(150)]
    assert flood.routed == 1

    gateway, status = flood.rig.gateway, "rate_limited"
    assert metric(gateway, "adapter_requests_total", status=status, adapter="intent") == 2 + 50
    assert metric(gateway, "requests_total", status=status, base="toy") == 2 + 100
    assert refused(gateway) == 2 + 150


async def test_each_refusal_of_a_burst_is_logged_under_its_own_id(flood, log_lines):
    connections = {f"id-{index}": await flood.connect() for index in range(5)}
    await asyncio.gather(*(each.ask(post(flood.user.secret, name)) for name, each in connections.items()))
    logged = [line["request_id"] for line in log_lines() if line["event"] == "request"]
    assert sorted(logged[-5:]) == list(connections)


async def test_a_connection_that_began_with_refusals_goes_on_to_be_served(flood):
    connection = await flood.open()
    for _ in range(2):
        assert (await connection.ask(post(flood.user.secret))).body == flood.by_route.body
    assert flood.routed == 1

    flood.occupant.cancel()
    await asyncio.wait([flood.occupant])
    assert (await connection.ask(post(flood.user.secret))).body[0][0]["label"] == "loud"


async def test_a_body_that_follows_its_head_joins_it(flood, monkeypatch):
    monkeypatch.setattr(shedding, "BURST_SECONDS", 1)
    head, gap, body = post(flood.user.secret).partition(b"\r\n\r\n")
    flood.connection.writer.write(head + gap)
    await asyncio.sleep(0.05)
    assert (await flood.connection.ask(body)).status == 429
    assert flood.routed == 1


@pytest.mark.parametrize("begun", [False, True])
async def test_a_body_that_looks_like_a_flooders_request_stays_a_body(flood, begun):
    lookalike = post(flood.user.secret, "inner")
    connection = flood.connection if begun else await flood.open()
    head = f"POST /nowhere HTTP/1.1\r\nx-request-id: outer\r\ncontent-length: {len(lookalike)}\r\n\r\n"
    assert (await connection.ask(head.encode())).status == 404
    connection.writer.write(lookalike)
    await asyncio.sleep(0.15)
    assert (await connection.ask(post(flood.user.secret, "next"))).headers["x-request-id"] == "next"
    assert refused(flood.rig.gateway) == 3


@pytest.mark.parametrize("seed", range(3))
async def test_mixed_callers_on_shared_connections_get_their_own_answers_in_order(flood, seed):
    quiet = await flood.rig.user("quiet")
    await quiet.upload("intent", "calm")
    manager = await flood.rig.gateway.tenants.create_key(ADMIN, "acme", ["manage"])
    loud = flood.user.secret
    kinds = [
        *[(429, {"key": loud})] * 6,
        (429, {"key": loud, "chunked": True}),
        (429, {"key": loud, "text": "a" * 200_000}),
        (429, {"key": loud, "path": "/v1/models/%69ntent/text-classification"}),
        (400, {"key": loud, "path": f"{ROUTE}?unknown=1"}),
        (404, {"key": loud, "path": "/v1/models/intent/no-such-task"}),
        (403, {"key": manager.secret}),
        (401, {"key": "unknown"}),
        (401, {"key": None}),
        (200, {"key": quiet.secret}),
        (200, {"key": quiet.secret, "headers": f"authorization: Bearer {loud}\r\n"}),  # The last one counts.
    ]
    refusals = []

    async def call(chance):
        connection = await flood.connect()
        for _ in range(12):
            sent = [(f"{chance.random()}", *chance.choice(kinds)) for _ in range(chance.choice([1, 1, 1, 3]))]
            data = b"".join(post(request_id=request_id, **options) for request_id, _, options in sent)
            cut = chance.choice([len(data), chance.randrange(min(len(data), 400))])
            await connection.send_in_two(data, cut, chance)
            for request_id, status, _ in sent:
                reply = await connection.reply()
                assert (reply.headers["x-request-id"], reply.status) == (request_id, status)
                assert status != 200 or reply.body[0][0]["label"] == "calm"
                refusals.append(status == 429)

    await asyncio.gather(*(call(random.Random(f"{seed} {caller}")) for caller in range(8)))
    assert refused(flood.rig.gateway) == 2 + sum(refusals)
    answered = metric(flood.rig.gateway, "requests_total", tenant="quiet", status="ok")
    assert 20 < 2 + sum(refusals) - (flood.routed - answered) < sum(refusals), "both ways were taken"


async def test_only_a_request_without_room_is_held(flood, no_bursts):
    quiet = await flood.rig.user("quiet")
    assert (await flood.connection.ask(post(quiet.secret, path=ROUTE.replace("intent", "toy")))).status == 200

    held = asyncio.create_task((await flood.connect()).ask(post(flood.user.secret)))
    assert not (await asyncio.wait([held], timeout=0.2))[0]
    held.cancel()

    flood.occupant.cancel()
    await asyncio.wait([flood.occupant])
    assert (await flood.connection.ask(post(flood.user.secret))).body[0][0]["label"] == "loud"


async def test_held_requests_take_the_room_that_has_come_and_the_rest_are_shed(flood, monkeypatch):
    monkeypatch.setattr(shedding, "BURST_SECONDS", 1)
    connections = [await flood.connect() for _ in range(5)]
    asks = [asyncio.create_task(each.ask(post(flood.user.secret, text="sleep 0.5"))) for each in connections]
    await asyncio.sleep(0.1)
    flood.occupant.cancel()
    assert sorted(reply.status for reply in await asyncio.gather(*asks)) == [200, 429, 429, 429, 429]
    assert flood.routed == 2


async def test_a_key_that_has_stopped_flooding_is_forgotten(tmp_path, monkeypatch, no_bursts):
    async with listening(tmp_path, monkeypatch) as flood:
        monkeypatch.setattr(shedding, "_FLOODER_SECONDS", 0.01)
        await flood.start()
        await asyncio.sleep(0.05)
        assert (await flood.connection.ask(post(flood.user.secret))).status == 429


async def test_a_deleted_key_is_unknown_at_once(flood):
    await flood.rig.gateway.tenants.delete_key(ADMIN, "acme", flood.user.caller.actor)
    assert (await flood.connection.ask(post(flood.user.secret))).status == 401


async def test_a_caller_that_leaves_while_held_costs_the_others_nothing(flood):
    leaver = await flood.connect()
    leaver.writer.write(post(flood.user.secret))
    leaver.writer.close()
    for _ in range(2):
        assert (await flood.connection.ask(post(flood.user.secret))).status == 429


async def test_stopping_answers_what_is_held(flood, no_bursts):
    asked = asyncio.create_task(flood.connection.ask(post(flood.user.secret)))
    await asyncio.sleep(0.1)
    await flood.listeners.drain()
    assert (await asked).status == 429


async def test_a_caller_that_will_close_or_waits_to_continue_is_told_that_the_connection_ends(flood):
    for header in ("connection: close", "expect: 100-continue"):
        connection = await flood.connect()
        reply = await connection.ask(post(flood.user.secret, headers=f"{header}\r\n"))
        assert (reply.status, reply.headers["connection"]) == (429, "close")


async def test_a_refusal_does_not_overtake_the_answer_before_it(flood):
    quiet = await flood.rig.user("quiet")
    flood.connection.writer.write(post(quiet.secret, path=ROUTE.replace("intent", "toy"), text="sleep 0.5"))
    await until(lambda: len(flood.rig.replica.engine.running) == 2)
    replies = [await flood.connection.ask(post(flood.user.secret)), await flood.connection.reply()]
    assert [reply.status for reply in replies] == [200, 429]


async def test_a_pipelined_flood_is_still_dropped(flood):
    flood.connection.writer.write(post(flood.user.secret) * 5000)
    with pytest.raises((ConnectionError, asyncio.IncompleteReadError)):
        for _ in range(MAX_PIPELINED_REQUESTS + 2):
            await flood.connection.reply()


async def test_a_tenant_past_its_rate_is_shed_too(tmp_path, monkeypatch):
    async with listening(tmp_path, monkeypatch) as flood:
        user, connection = await flood.rig.user(requests_per_second=0.001), await flood.connect()
        request = post(user.secret, path=ROUTE.replace("intent", "toy"))
        replies = [await connection.ask(request) for _ in range(4)]
    assert [reply.status for reply in replies] == [200, 429, 429, 429]
    assert "requests_per_second" in replies[-1].body["error"]
    assert flood.routed == 2

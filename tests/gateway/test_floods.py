"""A tenant that sends more than its limits allow, on real listeners and sockets."""

import asyncio
import contextlib
import gc
import json
import logging
import random
import weakref
from dataclasses import dataclass

import grpc
import pytest

from loramux.v1.inference_pb2 import ClassifyRequest
from loramux.v1.inference_pb2_grpc import InferenceServiceStub
from tests.gateway.rig import ADMIN, Rig, User, metric, until
from tests.gateway.test_listeners import listening

pytestmark = pytest.mark.anyio

ROUTE = "/v1/models/intent/text-classification"


def post(key, request_id="id", path=ROUTE, headers="", body=None, chunked=False) -> bytes:
    text = json.dumps(body or {"inputs": "hello"})
    head = f"POST {path} HTTP/1.1\r\nhost: h\r\nx-request-id: {request_id}\r\n{headers}"
    head += f"Authorization: Bearer {key}\r\n" if key else ""
    if chunked:
        return f"{head}transfer-encoding: chunked\r\n\r\n{len(text):x}\r\n{text}\r\n0\r\n\r\n".encode()
    return f"{head}content-length: {len(text)}\r\n\r\n{text}".encode()


@dataclass
class Reply:
    status: int
    headers: dict
    body: object


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def ask(self, request: bytes) -> Reply:
        self.writer.write(request)
        return await self.reply()

    async def reply(self) -> Reply:
        async with asyncio.timeout(20):
            status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            body = await self.reader.readexactly(int(headers["content-length"]))
        return Reply(int(status.split()[1]), headers, json.loads(body))


@dataclass
class Flood:
    """`loud` may run one request at a time, and `occupant` is one that never ends."""

    rig: Rig
    loud: User
    quiet: User
    occupant: asyncio.Task
    stub: InferenceServiceStub
    closing: contextlib.AsyncExitStack

    async def connect(self) -> Connection:
        connection = Connection(*await asyncio.open_connection("127.0.0.1", self.rig.config.http_port))
        self.closing.callback(connection.writer.close)
        return connection

    async def classify_rpc(self, user: User) -> grpc.StatusCode:
        metadata = [("authorization", f"Bearer {user.secret}")]
        request = ClassifyRequest(model="intent", texts=["hello"])
        return await self.stub.Classify(request, metadata=metadata, timeout=20).code()

    def refused(self, name="requests_total", **labels) -> float:
        return metric(self.rig.gateway, name, status="rate_limited", **labels)


@pytest.fixture
async def flood(log_lines, tmp_path):
    async with listening(tmp_path) as rig, contextlib.AsyncExitStack() as closing:
        loud, quiet = await rig.user("loud", max_concurrent_requests=1), await rig.user("quiet")
        await loud.upload("intent", "loud")
        await quiet.upload("intent", "calm")
        occupant = asyncio.create_task(loud.ask("intent", "sleep 600"))
        closing.callback(occupant.cancel)
        await until(lambda: rig.replica.engine.running)
        channel = await closing.enter_async_context(
            grpc.aio.insecure_channel(f"127.0.0.1:{rig.config.grpc_port}")
        )
        yield Flood(rig, loud, quiet, occupant, InferenceServiceStub(channel), closing)


async def test_each_protocol_is_refused_counted_and_logged_alike_until_there_is_room(flood, log_lines):
    connection, key = await flood.connect(), flood.loud.secret
    rest = await connection.ask(post(key, "first"))
    openai = await connection.ask(
        post(key, "second", "/v1/completions", body={"model": "intent", "prompt": "a"})
    )
    assert (rest.status, rest.body["code"], rest.headers["retry-after"]) == (429, "rate_limited", "1")
    assert (openai.status, openai.body["error"]["message"]) == (429, rest.body["error"])
    assert await flood.classify_rpc(flood.loud) == grpc.StatusCode.RESOURCE_EXHAUSTED

    for protocol in ("rest", "openai", "grpc"):
        assert flood.refused(tenant="loud", base="toy", protocol=protocol) == 1
    assert flood.refused("adapter_requests_total", adapter="intent", version="1") == 3
    assert [line["request_id"] for line in log_lines() if line["event"] == "request"][:2] == [
        "first",
        "second",
    ]

    flood.occupant.cancel()
    await asyncio.wait([flood.occupant])
    assert (await connection.ask(post(key))).body[0][0]["label"] == "loud"


async def test_a_flood_leaves_nothing_in_memory_and_another_tenant_is_served(flood):
    connections = [await flood.connect() for _ in range(50)]

    async def wave() -> int:
        """Gives the number of live objects afterwards."""
        *replies, calm = await asyncio.gather(
            *(each.ask(post(flood.loud.secret)) for each in connections[1:]),
            connections[0].ask(post(flood.quiet.secret)),
        )
        *codes, calm_code = await asyncio.gather(*map(flood.classify_rpc, [*[flood.loud] * 49, flood.quiet]))
        assert ({reply.status for reply in replies}, calm.body[0][0]["label"]) == ({429}, "calm")
        assert (set(codes), calm_code) == ({grpc.StatusCode.RESOURCE_EXHAUSTED}, grpc.StatusCode.OK)
        flood.rig.replica.peer.calls.clear()  # The rig's own record of pings grows with time.
        gc.collect()
        # pytest keeps log records, and dead weak references are swept a few hundred at a time.
        kept = (one for one in gc.get_objects() if type(one) is not logging.LogRecord)
        return sum(type(one) is not weakref.ref or one() is not None for one in kept)

    gc.freeze()  # so that only new objects are counted
    try:
        objects = [await wave() for _ in range(10)]
    finally:
        gc.unfreeze()
    assert flood.refused() == 10 * 98
    assert min(objects[-3:]) - min(objects[1:4]) < 300  # one object for each refusal would be about 600
    assert len(flood.rig.replica.engine.seen) == 1 + 10 * 2


async def test_mixed_callers_on_shared_connections_get_their_own_answers_in_order(flood):
    manager = await flood.rig.gateway.tenants.create_key(ADMIN, "loud", ["manage"])
    loud, quiet = flood.loud.secret, flood.quiet.secret
    long, upgrade = {"inputs": "a" * 200_000}, "connection: upgrade\r\nupgrade: h2c\r\n"
    kinds = [
        *[(429, {"key": loud})] * 3,
        (429, {"key": loud, "chunked": True}),
        (429, {"key": loud, "body": long}),
        (429, {"key": loud, "path": "/v1/models/%69ntent/text-classification"}),
        (400, {"key": loud, "path": f"{ROUTE}?unknown=1"}),
        (404, {"key": loud, "path": "/v1/models/intent/no-such-task"}),
        (403, {"key": manager.secret}),
        (401, {"key": "unknown"}),
        (401, {"key": None}),
        (200, {"key": quiet}),
        (200, {"key": quiet, "body": long}),
        (200, {"key": quiet, "headers": upgrade}),
        (200, {"key": quiet, "headers": upgrade, "chunked": True}),
    ]
    statuses = []

    async def call(chance):
        connection = await flood.connect()
        for _ in range(12):
            sent = [(f"{chance.random()}", *chance.choice(kinds)) for _ in range(chance.choice([1, 1, 3]))]
            data = b"".join(post(request_id=request_id, **options) for request_id, _, options in sent)
            cut = chance.choice([len(data), chance.randrange(min(len(data), 400))])
            for piece in (data[:cut], data[cut:]):
                connection.writer.write(piece)
                await asyncio.sleep(chance.choice([0, 0.002]))
            for request_id, status, _ in sent:
                reply = await connection.reply()
                assert (reply.headers["x-request-id"], reply.status) == (request_id, status)
                assert status != 200 or reply.body[0][0]["label"] == "calm"
                statuses.append(status)

    await asyncio.gather(*(call(random.Random(caller)) for caller in range(16)))
    assert flood.refused() == statuses.count(429)


async def test_a_refused_body_that_looks_like_a_request_stays_a_body(flood):
    lookalike, connection = post(flood.loud.secret, "inner"), await flood.connect()
    head = f"POST /nowhere HTTP/1.1\r\nhost: h\r\ncontent-length: {len(lookalike)}\r\n\r\n"
    assert (await connection.ask(head.encode())).status == 404
    reply = await connection.ask(lookalike + post(flood.loud.secret, "next"))
    assert (reply.headers["x-request-id"], flood.refused()) == ("next", 1)


async def test_a_connection_that_pipelines_without_end_is_dropped(flood):
    connection = await flood.connect()
    connection.writer.write(post(flood.quiet.secret) * 50_000)
    with pytest.raises((ConnectionError, asyncio.IncompleteReadError)):
        for _ in range(100):
            await connection.reply()


async def test_a_tenant_past_its_rate_is_refused(flood):
    user, connection = await flood.rig.user(requests_per_second=0.001), await flood.connect()
    request = post(user.secret, path=ROUTE.replace("intent", "toy"))
    replies = [await connection.ask(request) for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 429, 429]
    assert "requests_per_second" in replies[-1].body["error"]

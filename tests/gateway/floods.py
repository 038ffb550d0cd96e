"""A flooding tenant, on real listeners and sockets."""

import asyncio
import contextlib
import json
import ssl
from dataclasses import dataclass

from loramux.api import shedding
from loramux.gateway.core import Gateway
from loramux.serving.listeners import Listeners
from tests.gateway.rig import Rig, metric, until
from tests.support.server import free_port

ROUTE = "/v1/models/intent/text-classification"


def post(key, request_id="id", path=ROUTE, headers="", text="hello", chunked=False) -> bytes:
    body = json.dumps({"inputs": text})
    head = f"POST {path} HTTP/1.1\r\nhost: h\r\nx-request-id: {request_id}\r\n{headers}"
    head += f"Authorization: Bearer {key}\r\n" if key else ""
    if chunked:
        return f"{head}transfer-encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n".encode()
    return f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()


def refused(gateway) -> float:
    return metric(gateway, "requests_total", status="rate_limited")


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

    async def send_in_two(self, data: bytes, cut: int, chance) -> None:
        """The pauses are none, shorter than a burst, or longer."""
        for piece in (data[:cut], data[cut:]):
            self.writer.write(piece)
            await asyncio.sleep(chance.choice([0, 0.002, 0.06]))

    async def reply(self) -> Reply:
        async with asyncio.timeout(10):
            status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            body = await self.reader.readexactly(int(headers["content-length"]))
        return Reply(int(status.split()[1]), headers, json.loads(body))


class Flood:
    """A tenant with no room, whose key the listeners have come to know as a flooder's."""

    def __init__(self, rig, closing):
        self.rig, self.closing = rig, closing
        self.listeners = Listeners(rig.gateway, share_ports=False)
        self.routed = 0  # requests that reached a task's route with a good key

    async def open(self) -> Connection:
        config = self.rig.config
        tls = config.tls and ssl.create_default_context(cafile=config.tls.certificate)
        connection = Connection(*await asyncio.open_connection("127.0.0.1", config.http_port, ssl=tls))
        self.closing.callback(connection.writer.close)
        return connection

    async def connect(self) -> Connection:
        """One that has had an answer, as a flooder's have."""
        connection = await self.open()
        await connection.ask(b"GET /healthz HTTP/1.1\r\nhost: h\r\n\r\n")
        return connection

    async def start(self):
        self.user = await self.rig.user(max_concurrent_requests=1)
        await self.user.upload("intent", "loud")
        self.occupant = asyncio.create_task(self.user.ask("intent", "sleep 600"))
        self.closing.callback(self.occupant.cancel)
        await until(lambda: self.rig.replica.engine.running)
        self.connection = await self.connect()
        self.by_route = await self.connection.ask(post(self.user.secret))
        self.shed = await self.connection.ask(post(self.user.secret))
        assert self.routed == 1


@contextlib.asynccontextmanager
async def listening(tmp_path, monkeypatch, **settings):
    ports = {name: free_port() for name in ("http_port", "grpc_port", "metrics_port")}
    async with (
        Rig(tmp_path, drain_seconds=0.5, **ports, **settings) as rig,
        contextlib.AsyncExitStack() as closing,
    ):
        flood, check_room = Flood(rig, closing), Gateway.check_room

        async def counted(gateway, caller):
            flood.routed += 1
            await check_room(gateway, caller)

        monkeypatch.setattr(Gateway, "check_room", counted)
        # However slow the machine, the second refusal follows the first closely, and the key stays known.
        monkeypatch.setattr(Gateway, "flooded", property(lambda gateway: refused(gateway) > 0))
        monkeypatch.setattr(shedding, "_FLOODER_SECONDS", 600)
        await flood.listeners.start()
        closing.push_async_callback(flood.listeners.drain)
        yield flood

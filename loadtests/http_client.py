"""A keep-alive HTTP/1.1 client for loopback, on httptools.

The load generator shares its cores with the server, so what it spends is taken from the figure it measures.
"""

import asyncio
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, cast

import httptools
import orjson

from loadtests.arrivals import LEAVE_AT, TICK_SECONDS, Refused

LOOPBACK = "127.0.0.1"
MAX_IDLE_SECONDS = (
    2.0  # servers close idle connections, and one closed as it is reused would look like a fault
)


class HttpError(Exception):
    pass


@dataclass(slots=True)
class Response:
    status: int = 0
    chunks: list[tuple[float, bytes]] = field(default_factory=list)  # each with the time it arrived

    @property
    def body(self) -> bytes:
        return b"".join(chunk for _, chunk in self.chunks)

    def json(self) -> Any:
        return orjson.loads(self.body)

    def events(self) -> list[tuple[float, Any]]:
        """The JSON of each server-sent event, with the time that its last byte arrived."""
        events = []
        rest = b""
        for arrived, chunk in self.chunks:
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    events.append((arrived, orjson.loads(data)))
        return events


def encode_post(path: str, body: Any, headers: dict[str, str]) -> bytes:
    content = orjson.dumps(body)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return (
        f"POST {path} HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n{lines}\r\n"
    ).encode() + content


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.response = Response()
        self.answer: asyncio.Future[Response] | None = None
        self.leaving: asyncio.TimerHandle | None = None
        self.last_used = 0.0

    def exchange(self, request: bytes) -> asyncio.Future[Response]:
        loop = asyncio.get_running_loop()
        self.response, self.answer = Response(), loop.create_future()
        if (early := LEAVE_AT.get() - perf_counter()) > 0:
            self.leaving = loop.call_later(early + TICK_SECONDS, self.transport.write, request)
        else:
            self.transport.write(request)
        return self.answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.last_used = perf_counter()
        self.parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.leaving:
            self.leaving.cancel()
        if self.answer and not self.answer.done():
            self.answer.set_exception(exc or ConnectionError("The server closed the connection."))

    def on_body(self, body: bytes) -> None:
        self.response.chunks.append((self.last_used, body))

    def on_message_complete(self) -> None:
        self.response.status = self.parser.get_status_code()
        if not self.parser.should_keep_alive():
            self.transport.close()
        if self.answer and not self.answer.done():
            self.answer.set_result(self.response)


class HttpClient:
    """Opens as many connections as there are requests in flight."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.idle: list[Connection] = []

    async def send(self, request: bytes) -> Response:
        connection = await self._connection()
        try:
            response = await connection.exchange(request)
        except BaseException:
            connection.transport.abort()
            raise
        self.idle.append(connection)
        if response.status != 200:
            kind = Refused if response.status == 429 else HttpError
            raise kind(f"{response.status} {response.body[:300].decode(errors='replace')}")
        return response

    def close(self) -> None:
        while self.idle:
            self.idle.pop().transport.close()

    async def _connection(self) -> Connection:
        while self.idle:
            connection = self.idle.pop()
            fresh = perf_counter() - connection.last_used < MAX_IDLE_SECONDS
            if fresh and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        _, connection = await asyncio.get_running_loop().create_connection(Connection, LOOPBACK, self.port)
        return connection

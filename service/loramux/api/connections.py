"""uvicorn's settings, and the limits that it has no setting for: on stalled clients and on pipelining.

A connection is watched through two standard interfaces only: asyncio's protocol callbacks, and ASGI.
"""

import asyncio
from typing import Any, cast

import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEADER_BYTES = 64 << 10
MAX_BUFFERED_BYTES = 1 << 20  # of unfinished headers, or of pipelined requests
MIN_BODY_BYTES = 1024  # in each `stall_seconds`
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection, so that they close it first
_CHECKS = 5  # in each `stall_seconds`


def server_config(app: ASGIApp, stall_seconds: float, **settings: Any) -> uvicorn.Config:
    watchdogs: dict[object, _Watchdog] = {}  # by the connection's two addresses

    # h11, because httptools has no limit on headers, and loses the body of a request that offers an upgrade.
    class WatchedProtocol(H11Protocol):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            transport = cast(asyncio.Transport, transport)
            super().connection_made(transport)
            self.addresses = tuple(
                (transport.get_extra_info(end) or ())[:2] for end in ("peername", "sockname")
            )
            self.watchdog = watchdogs[self.addresses] = _Watchdog(transport, stall_seconds)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self.watchdog.count_received(len(data))

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self.watchdog.timer.cancel()
            if watchdogs.get(self.addresses) is self.watchdog:
                del watchdogs[self.addresses]

    async def watched_app(scope: Scope, receive: Receive, send: Send) -> None:
        header_bytes = sum(len(name) + len(value) for name, value in scope["headers"])
        if header_bytes + len(scope["raw_path"]) + len(scope["query_string"]) > MAX_HEADER_BYTES:
            await Response(None, 431, {"connection": "close"})(scope, receive, send)
        elif watchdog := watchdogs.get((scope["client"], scope["server"])):  # Otherwise the client has left.
            await watchdog.run(app, scope, receive, send)

    return uvicorn.Config(
        watched_app,
        http=WatchedProtocol,
        h11_max_incomplete_event_size=MAX_BUFFERED_BYTES,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        **settings,
    )


class _Watchdog:
    """Drops a client that takes `stall_seconds` to send its headers, to send a kilobyte of body, or to read.

    It counts the checks of one slow timer, so that a request needs no timer of its own.
    """

    def __init__(self, transport: asyncio.Transport, stall_seconds: float) -> None:
        self._transport = transport
        self._interval = stall_seconds / _CHECKS
        self._requests = 0  # in the application; the next may start before the last has returned
        self._awaiting_client = True  # for headers or for body
        self._body_complete = False
        self._pipelined_bytes = self._unsent_bytes = 0
        self._checks_without_input = self._checks_without_output = 0
        self.timer = asyncio.get_running_loop().call_later(self._interval, self._check)

    def count_received(self, size: int) -> None:
        if not self._requests:  # These are headers, or the rest of a body that was refused.
            self._awaiting_client, self._pipelined_bytes = True, 0
        elif self._body_complete:
            self._pipelined_bytes += size
            if self._pipelined_bytes > MAX_BUFFERED_BYTES:
                self._transport.abort()

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        body_bytes = 0

        async def watched_receive() -> Message:
            nonlocal body_bytes
            self._awaiting_client = not self._body_complete
            message = await receive()
            if message["type"] == "http.request":
                self._awaiting_client, self._body_complete = False, not message["more_body"]
                body_bytes += len(message["body"])
                if body_bytes >= MIN_BODY_BYTES or self._body_complete:
                    body_bytes = self._checks_without_input = 0
            return message

        self._requests += 1
        self._awaiting_client, self._body_complete, self._checks_without_input = False, False, 0
        try:
            await app(scope, watched_receive, send)
        finally:
            self._requests -= 1

    def _check(self) -> None:
        unsent_bytes = self._transport.get_write_buffer_size()
        stuck = 0 < unsent_bytes == self._unsent_bytes
        self._unsent_bytes = unsent_bytes
        self._checks_without_output = self._checks_without_output + 1 if stuck else 0
        self._checks_without_input += self._awaiting_client
        if max(self._checks_without_input, self._checks_without_output) > _CHECKS:
            self._transport.abort()
        else:
            self.timer = asyncio.get_running_loop().call_later(self._interval, self._check)

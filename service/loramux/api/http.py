"""uvicorn's HTTP protocol, with the limits that it lacks: on stalled clients, on headers, on pipelining."""

import asyncio
import enum
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED_REQUESTS = 32
MIN_BODY_BYTES = 1024  # in each `stall_seconds`

_HEADERS_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
)


class _Expecting(enum.Enum):
    NOTHING = enum.auto()
    HEADERS = enum.auto()
    BODY = enum.auto()


class _HeadWithBody:
    """One response's transport. A head that gives a length waits for the body: each write wakes the client."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._write, self.close, self.is_closing = transport.write, transport.close, transport.is_closing
        self._head: bytes | None = None  # empty once there is none to hold

    def write(self, data: bytes) -> None:
        if self._head is None and b"\r\ncontent-length: " in data:
            self._head = data
        else:
            self._write(self._head + data if self._head else data)
            self._head = b""


class GuardedProtocol(HttpToolsProtocol):
    """Drops a client that takes `stall_seconds` over its headers, over a kilobyte of body, or to read.

    One slow timer for each connection does the watching, so that a request costs no timer of its own.
    """

    stall_seconds = 30.0

    @classmethod
    def with_stall_seconds(cls, seconds: float) -> type["GuardedProtocol"]:
        """uvicorn takes a class and passes it no settings of ours."""
        return type(cls.__name__, (cls,), {"stall_seconds": seconds})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unanswered: list[RequestResponseCycle] = []
        self._unsent_bytes = 0
        self._unframed_bytes = 0  # received since the parser last gave a request's head or body
        self._wrote_at = self.loop.time()
        self._expect(_Expecting.HEADERS)
        self._timer = self.loop.call_later(self.stall_seconds / 5, self._watch)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        # uvicorn tells only the newest request, which under pipelining is not the one that is running.
        for cycle in self._unanswered:
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._expecting is _Expecting.NOTHING:
            self._expect(_Expecting.HEADERS)
        self._unframed_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            if not self.transport.is_closing():
                self.send_400_response("Invalid HTTP request received.")
        if self._unframed_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()

    def on_message_begin(self) -> None:
        self._expecting = _Expecting.HEADERS
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            self._refuse_headers()
        elif len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self.transport.abort()
        if self.transport.is_closing():
            raise ConnectionAbortedError  # stops the parser
        if self.parser.should_upgrade():
            return

        self._unframed_bytes = 0
        self._expect(_Expecting.BODY)
        super().on_headers_complete()
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        if self.cycle is not None:
            self._unanswered.append(self.cycle)
            if self.scope["method"] != "HEAD":
                self.cycle.transport = cast(asyncio.Transport, _HeadWithBody(self.transport))

    def on_body(self, body: bytes) -> None:
        self._unframed_bytes = 0
        self._body_bytes += len(body)
        # A body that was refused is read and dropped for a while, so that its sender gets to see why.
        if self._body_bytes >= MIN_BODY_BYTES and not self.cycle.response_complete:
            self._expect(_Expecting.BODY)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._expect(_Expecting.NOTHING)
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._heard_at = self.loop.time()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._wrote_at = self.loop.time()
        super().resume_writing()

    def _parse(self, data: bytes) -> None:
        """Declines every offer to upgrade, such as the h2c one that Java's client makes with each request.

        httptools stops at such a request's head and drops its body, so it is parsed again without the offer.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                method = self.parser.get_method()
                if method == b"CONNECT":
                    raise httptools.HttpParserError from None
                lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
                lines += [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def _expect(self, expecting: _Expecting) -> None:
        self._expecting = expecting
        self._heard_at = self.loop.time()
        self._body_bytes = 0

    def _refuse_headers(self) -> None:
        if not self.transport.is_closing():
            if all(cycle.response_complete for cycle in self._unanswered):
                self.transport.write(_HEADERS_TOO_LARGE)
            self.transport.close()

    def _watch(self) -> None:
        now = self.loop.time()
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes == 0 or unsent_bytes < self._unsent_bytes:
            self._wrote_at = now
        self._unsent_bytes = unsent_bytes
        if self._is_our_turn():
            self._heard_at = now

        patience = self.stall_seconds
        if self._expecting is _Expecting.NOTHING:
            patience += self.timeout_keep_alive  # uvicorn forgets this timer after a body that it dropped
        if now - self._wrote_at > self.stall_seconds or now - self._heard_at > patience:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.stall_seconds / 5, self._watch)

    def _is_our_turn(self) -> bool:
        """Whether the client's silence is the server's doing."""
        if self._expecting is _Expecting.BODY:
            return self.flow.read_paused or self.cycle.waiting_for_100_continue
        return self._unsent_bytes > 0 or not all(cycle.response_complete for cycle in self._unanswered)

"""One HTTP request and its response, directly on ASGI."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import orjson
from pydantic import ConfigDict
from starlette.types import Receive, Scope, Send

from loramux.api.json_text import parse_json
from loramux.api.request_ids import choose_request_id
from loramux.api.validation import StrictModel
from loramux.errors import Cancelled, InvalidInput, TooLarge
from loramux.gateway.core import Gateway
from loramux.gateway.names import quoted
from loramux.gateway.types import Caller

W = TypeVar("W", bound=StrictModel)


class Query(StrictModel):
    """A query string, where every value arrives as text."""

    model_config = ConfigDict(strict=False)


class Exchange:
    caller: Caller  # set before the handler runs, on routes that need a key

    def __init__(self, gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
        self.gateway = gateway
        self.path: dict[str, str] = scope.get("path_params", {})
        self.began_at = time.perf_counter()
        self.responding = False
        self._scope = scope
        self._receive = receive
        self._send = send
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._asked_for_body = False
        self.request_id = choose_request_id(self.header(b"x-request-id"))

    def header(self, name: bytes) -> str | None:
        value = self._headers.get(name)
        return None if value is None else value.decode("latin-1")

    @property
    def declared_bytes(self) -> int:
        """The body's Content-Length, which the HTTP parser has checked. Zero when it is chunked."""
        return int(self._headers.get(b"content-length", 0))

    @property
    def has_query(self) -> bool:
        return bool(self._scope["query_string"])

    def query(self, kind: type[W]) -> W:
        values: dict[str, str] = {}
        for name, value in parse_qsl(self._scope["query_string"].decode("latin-1"), keep_blank_values=True):
            if name in values:
                raise InvalidInput(f"The query gives {quoted(name)} more than once.")
            values[name] = value
        return kind.parse(values)

    async def read(self) -> tuple[bytes, bool]:
        """The body's next bytes, and whether more follow."""
        self._asked_for_body = True
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise Cancelled("The caller left before sending the whole request.")
        return message.get("body", b""), message.get("more_body", False)

    async def json(self, kind: type[W]) -> W:
        """The body, whatever its Content-Type says. An empty one counts as `{}`."""
        limit = self.gateway.limits.max_body_bytes
        chunks: list[bytes] = []
        size, more = 0, True
        while more and max(size, self.declared_bytes) <= limit:
            chunk, more = await self.read()
            chunks.append(chunk)
            size += len(chunk)
        if more or size > limit:
            raise TooLarge(
                f"The request body is larger than the limit of {limit:,} bytes. Send less at once."
            )
        return kind.parse(parse_json(b"".join(chunks)) if size else {})

    @contextlib.asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Cancels the block, and raises `Cancelled`, if the caller leaves. End the response after it."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            block.reschedule(0)

        block = asyncio.timeout(None)
        try:
            async with block:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if block.expired():
                raise Cancelled("The caller left.") from None
            raise

    async def reply(self, content: Any, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        body = orjson.dumps(content)
        await self.start(
            status, {"content-type": "application/json", "content-length": str(len(body)), **headers}
        )
        await self.end(body)

    async def reply_empty(self) -> None:
        await self.start(204, {})
        await self.end()

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        raw += [(b"x-request-id", self.request_id.encode()), (b"x-content-type-options", b"nosniff")]
        if b"expect" in self._headers and not self._asked_for_body:
            raw.append((b"connection", b"close"))  # the body it announced may now never come
        self.responding = True
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": data})

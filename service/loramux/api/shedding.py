"""Refuses a flood on the task routes as they would, for a fraction of the time that it takes from the engines.

A request that finds its tenant at a limit is left unparsed until the next burst, when the processor's caches serve
many. If there is still no room, it is answered from its head, without ASGI. Anything unusual goes to the route.
"""

import asyncio
import re
from collections.abc import Callable

import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from loramux.api.http import GuardedProtocol
from loramux.api.request_ids import choose_request_id
from loramux.api.rest.failures import error_body
from loramux.api.statuses import RETRY_AFTER_SECONDS
from loramux.api.tasks import find_tasks
from loramux.errors import LoramuxError
from loramux.gateway.core import Gateway
from loramux.gateway.throttle import BURST_SECONDS
from loramux.gateway.types import Caller

_MAX_HELD_BYTES = 64 << 10
_FLOODER_SECONDS = 1.0  # for which a refused key is remembered
# Only a guess at the key, since nothing is parsed yet. A wrong one costs time, and changes no answer.
_AUTHORIZATION = re.compile(rb"\r\nauthorization: ([^\r]*)", re.IGNORECASE)
_REFUSAL = (
    b"content-type: application/json\r\ncontent-length: %d\r\nretry-after: %d\r\n"
    b"x-request-id: %b\r\nx-content-type-options: nosniff\r\n\r\n%b"
)

# Parses what a connection holds, and says whether that started a request in the application.
Reader = Callable[[], bool]


class Shedder:
    """What a server's connections share."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        tasks = "|".join(re.escape(task.name) for task in find_tasks())
        self._task_path = re.compile(rf"/v1/models/([\w.@-]+)/({tasks})", re.ASCII)  # no escapes, no query
        self._flooders: dict[bytes, Caller] = {}  # by `Authorization`
        self._readers: list[Reader] = []
        self._burst: asyncio.Task[None] | None = None

    def hold(self, data: bytes, read: Reader) -> bool:
        """Whether `data` begins a request that has no room just now. If so, the next burst calls `read`."""
        if not self._flooders or not data.startswith(b"POST /v1/models/"):
            return False
        found = _AUTHORIZATION.search(data)
        caller = self._flooders.get(found[1] if found else b"")
        if caller is None or self._gateway.refusal(caller) is None:
            return False
        self._readers.append(read)
        self._burst = self._burst or asyncio.create_task(self._read_in_bursts())
        return True

    def refuse(self, url: bytes, headers: list[tuple[bytes, bytes]]) -> bytes | None:
        """Counts a POST's refusal, and gives its own headers and its body. None leaves it to the route."""
        gateway = self._gateway
        if not (self._flooders or gateway.flooded):
            return None
        path, named = self._task_path.fullmatch(url.decode("latin-1")), dict(headers)
        if path is None or b"sec-fetch-site" in named:
            return None
        authorization = named.get(b"authorization", b"")
        try:
            caller = gateway.identify(authorization.decode("latin-1"))
            error = gateway.refusal(caller)
        except LoramuxError:
            return None
        if error is None:
            return None
        if authorization not in self._flooders:
            asyncio.get_running_loop().call_later(_FLOODER_SECONDS, self._flooders.pop, authorization)
        self._flooders[authorization] = caller

        request_id = choose_request_id(named.get(b"x-request-id", b"").decode("latin-1"))
        gateway.count_refusal(
            caller, error, protocol="rest", task=path[2], model=path[1], request_id=request_id
        )
        body = orjson.dumps(error_body(error, "rest"))
        return _REFUSAL % (len(body), RETRY_AFTER_SECONDS, request_id.encode(), body)

    async def _read_in_bursts(self) -> None:
        while self._readers:
            await asyncio.sleep(BURST_SECONDS)
            readers, self._readers = self._readers, []
            for count, read in enumerate(readers, 1):
                # A request that found room takes it before the next is judged, and a long burst lets others in.
                if read() or count % 64 == 0:
                    await asyncio.sleep(0)
        self._burst = None


class SheddingProtocol(GuardedProtocol):
    shedder: Shedder

    @classmethod
    def with_shedder(cls, shedder: Shedder) -> type["SheddingProtocol"]:
        return type(cls.__name__, (cls,), {"shedder": shedder})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._held = b""
        self._first_in_read = True  # Pipelined requests are left to the limit on them.

    def connection_lost(self, exc: Exception | None) -> None:
        self._held = b""
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        holding = self._held or (self._between_requests and self.shedder.hold(data, self._read))
        self._held += data
        if not holding or len(self._held) > _MAX_HELD_BYTES:
            self._read()

    def start_request(self) -> None:
        first, self._first_in_read = self._first_in_read, False
        if first and self._is_plain_post() and (refusal := self.shedder.refuse(self.url, self.headers)):
            usual = b"".join([b"%b: %b\r\n" % header for header in self.server_state.default_headers])
            self.transport.write(STATUS_LINE[429] + usual + refusal)
        else:
            super().start_request()

    def shutdown(self) -> None:
        self._read()
        super().shutdown()

    @property
    def _between_requests(self) -> bool:
        """Needs an answered request: while uvicorn holds that one, it drops the body of one that we refuse."""
        return self.cycle is not None and self.cycle.response_complete

    def _is_plain_post(self) -> bool:
        return (
            self._between_requests
            and not (self.expect_100_continue or self.flow.write_paused)
            and self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
            and self.parser.should_keep_alive()
        )

    def _read(self) -> bool:
        data, self._held, earlier = self._held, b"", self.cycle
        if data and not self.transport.is_closing():
            self._first_in_read = True
            super().data_received(data)
        return self.cycle is not earlier

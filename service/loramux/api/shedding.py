"""Refuses a flood on the task routes as they would, for a fraction of the time that it takes from the engines.

A request that finds its tenant at a limit is left unparsed until the next burst, when the processor's caches serve
many. If there is still no room, it is answered without ASGI. Anything unusual goes to the route.
"""

import asyncio
import re
from collections import deque
from dataclasses import dataclass, field

import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from loramux.api.http import GuardedProtocol
from loramux.api.request_ids import choose_request_id
from loramux.api.rest.failures import error_body
from loramux.api.statuses import RETRY_AFTER_SECONDS
from loramux.api.tasks import find_tasks
from loramux.api.whole_post import WholePostParser
from loramux.errors import LoramuxError
from loramux.gateway.core import Gateway
from loramux.gateway.throttle import BURST_SECONDS
from loramux.gateway.types import Caller

_MAX_HELD_BYTES = 64 << 10
_MAX_IN_A_TURN = 128  # of the event loop, so that a long burst lets other tenants in
_FLOODER_SECONDS = 1.0  # for which a refused key is remembered
# Only a guess at the key, since nothing is parsed yet. A wrong one costs time, and changes no answer.
_AUTHORIZATION = re.compile(rb"\r\nauthorization: ([^\r]*)", re.IGNORECASE)
_REFUSAL = (
    b"content-type: application/json\r\ncontent-length: %d\r\nretry-after: %d\r\n"
    b"x-request-id: %b\r\nx-content-type-options: nosniff\r\n\r\n%b"
)


@dataclass(slots=True)
class _Verdict:
    """A key's refusal. It holds for one turn of the event loop."""

    caller: Caller
    error: LoramuxError
    body: bytes
    request_ids: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # by model and task


class Shedder:
    """What a server's connections share."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        tasks = "|".join(re.escape(task.name) for task in find_tasks())
        self._task_path = re.compile(rf"/v1/models/([\w.@-]+)/({tasks})", re.ASCII)  # no escapes, no query
        self._parser = WholePostParser()
        self._flooders: dict[bytes, Caller] = {}  # by `Authorization`
        self._holders: deque[SheddingProtocol] = deque()
        self._burst: asyncio.Task[None] | None = None

    @property
    def active(self) -> bool:
        return bool(self._flooders) or self._gateway.flooded

    def take(self, connection: "SheddingProtocol", data: bytes) -> bool:
        """Takes over `data` if it seems to begin a request that has no room just now."""
        if not data.startswith(b"POST /v1/models/") or len(data) > _MAX_HELD_BYTES:
            return False
        found = _AUTHORIZATION.search(data)
        authorization = found[1] if found else b""
        if caller := self._flooders.get(authorization):
            if self._gateway.refusal(caller) is None:
                return False
            connection.held = data
            self._holders.append(connection)
            self._burst = self._burst or asyncio.create_task(self._settle_in_bursts())
        elif verdict := self._judge(authorization):
            self._flooders[authorization] = verdict.caller
            asyncio.get_running_loop().call_later(_FLOODER_SECONDS, self._flooders.pop, authorization)
            connection.held = data
            self.settle(deque([connection]))
        else:
            return False
        return True

    def settle(self, holders: "deque[SheddingProtocol]") -> None:
        """Refuses what the first holders hold. One that must go to its route ends the turn, to take its room."""
        verdicts: dict[bytes, _Verdict | None] = {}
        refused: list[tuple[SheddingProtocol, bytes]] = []
        while holders and len(refused) < _MAX_IN_A_TURN:
            connection = holders.popleft()
            if refusal := self._refusal(connection.held, verdicts):
                connection.held = b""
                refused.append((connection, refusal))
            elif connection.held:
                connection.release()
                break
        for verdict in filter(None, verdicts.values()):
            for (model, task), request_ids in verdict.request_ids.items():
                self._gateway.count_refusals(
                    verdict.caller,
                    verdict.error,
                    protocol="rest",
                    task=task,
                    model=model,
                    request_ids=request_ids,
                )
        # Last and together, because a client on this machine wakes at each write, and takes the caches.
        for connection, refusal in refused:
            connection.refuse(refusal)

    def _refusal(self, data: bytes, verdicts: dict[bytes, _Verdict | None]) -> bytes | None:
        """The refusal's own headers and its body. None leaves the request to the route."""
        url, headers = self._parser.parse(data) or (b"", {})
        path = self._task_path.fullmatch(url.decode("latin-1"))
        if path is None or b"sec-fetch-site" in headers:
            return None
        authorization = headers.get(b"authorization", b"")
        verdict = verdicts[authorization] = verdicts.get(authorization) or self._judge(authorization)
        if verdict is None:
            return None
        request_id = choose_request_id(headers.get(b"x-request-id", b"").decode("latin-1"))
        verdict.request_ids.setdefault((path[1], path[2]), []).append(request_id)
        return _REFUSAL % (len(verdict.body), RETRY_AFTER_SECONDS, request_id.encode(), verdict.body)

    def _judge(self, authorization: bytes) -> _Verdict | None:
        try:
            caller = self._gateway.identify(authorization.decode("latin-1"))
            error = self._gateway.refusal(caller)
        except LoramuxError:
            return None
        return _Verdict(caller, error, orjson.dumps(error_body(error, "rest"))) if error else None

    async def _settle_in_bursts(self) -> None:
        while self._holders:
            await asyncio.sleep(BURST_SECONDS)
            holders, self._holders = self._holders, deque()
            while holders:
                self.settle(holders)
                await asyncio.sleep(0)
        self._burst = None


class SheddingProtocol(GuardedProtocol):
    shedder: Shedder
    held = b""  # from the start of a request, and unseen by this connection's own parser

    @classmethod
    def with_shedder(cls, shedder: Shedder) -> type["SheddingProtocol"]:
        return type(cls.__name__, (cls,), {"shedder": shedder})

    def connection_lost(self, exc: Exception | None) -> None:
        self.held = b""
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self.held:
            self.held += data
            if len(self.held) > _MAX_HELD_BYTES:
                self.release()
        elif not (self.shedder.active and self.between_requests and self.shedder.take(self, data)):
            super().data_received(data)

    def shutdown(self) -> None:
        self.shedder.settle(deque([self]))
        super().shutdown()

    def release(self) -> None:
        """Lets what is held go the usual way."""
        data, self.held = self.held, b""
        if not self.transport.is_closing():
            super().data_received(data)

    def refuse(self, refusal: bytes) -> None:
        usual = b"".join([b"%b: %b\r\n" % header for header in self.server_state.default_headers])
        self.answer_directly(STATUS_LINE[429] + usual + refusal)

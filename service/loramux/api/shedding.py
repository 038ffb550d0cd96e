"""Refuses a flood on the task routes as they would, for a fraction of the time that it takes from the engines.

A request that finds its tenant at a limit is held until the next burst, when the processor's caches serve many. If
there is still no room, it is refused there. Anything unusual goes to the route.

While that tenant also has a backlog, connections that are its alone are parked: they are read only in bursts. A
request that joins the backlog loses nothing by that, since it would queue for longer.
"""

import asyncio
import re
from collections import deque
from typing import NamedTuple

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from loramux.api.http import GuardedProtocol
from loramux.api.parking import Parking
from loramux.api.refusals import Refusals
from loramux.gateway.core import Gateway
from loramux.gateway.throttle import BURST_SECONDS
from loramux.gateway.types import Caller

_MAX_HELD_BYTES = 64 << 10
_MAX_IN_A_TURN = 128  # of the event loop, so that a long burst lets other tenants in
_FLOODER_SECONDS = 1.0  # for which a refused key is remembered
_AUTHORIZATION = re.compile(rb"\r\nauthorization: ([^\r]*)", re.IGNORECASE)


class _Flooder(NamedTuple):
    caller: Caller
    expiry: asyncio.TimerHandle


class Shedder:
    """What a server's connections share. A key, here, is the value of an `Authorization` header."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._refusals = Refusals(gateway)
        self._flooders: dict[bytes, _Flooder] = {}  # by key
        self._holders: deque[SheddingProtocol] = deque()
        self._burst: asyncio.Task[None] | None = None
        self.parking: Parking[SheddingProtocol] = Parking()
        self._parked_keys: set[bytes] = set()
        self._proxies: set[str] = set()  # hosts that sent another key on a parked connection, in this flood

    @property
    def active(self) -> bool:
        return bool(self._flooders) or self._gateway.flooded

    def take(self, connection: "SheddingProtocol", data: bytes) -> bool:
        """Takes over `data` if it seems to begin a request that has no room just now."""
        if not data.startswith(b"POST /v1/models/") or len(data) > _MAX_HELD_BYTES:
            return False
        key = _guess_key(data)
        if flooder := self._flooders.get(key):
            if self._gateway.refusal(flooder.caller) is None:
                return False
            connection.held = data
            self._holders.append(connection)
            self._burst = self._burst or asyncio.create_task(self._settle_in_bursts())
        elif verdict := self._refusals.judge(key):
            self._remember(key, verdict.caller)
            connection.held = data
            self._settle(deque([connection]))
        else:
            return False
        return True

    def place(self, connection: "SheddingProtocol") -> None:
        """Parks a connection, or gives it back to the event loop."""
        if (
            connection.only_key in self._parked_keys
            and connection.parkable
            and connection.host not in self._proxies
        ):
            self.parking.add(connection)
        else:
            self.parking.discard(connection)

    def settle_now(self, connection: "SheddingProtocol") -> None:
        if connection in self.parking:
            connection.hold(self.parking.read(connection))
        self._settle(deque([connection]))

    async def _settle_in_bursts(self) -> None:
        while self._holders or self._parked_keys:
            await asyncio.sleep(BURST_SECONDS)
            holders, self._holders = self._holders, deque()
            for connection in self.parking.readable():
                connection.hold(self.parking.read(connection))
                holders.append(connection)
            self._choose_parked_keys()  # now, when backlogs are at their shortest
            while holders:
                self._settle(holders)
                await asyncio.sleep(0)
        self._proxies.clear()
        self._burst = None

    def _settle(self, holders: "deque[SheddingProtocol]") -> None:
        """Refuses what the first holders hold. One that must go to its route ends the turn, to take its room."""
        refused: list[tuple[SheddingProtocol, bytes, bytes]] = []
        while holders and len(refused) < _MAX_IN_A_TURN:
            connection = holders.popleft()
            if refusal := self._refusals.make(connection.held):
                connection.held = b""
                refused.append((connection, *refusal))
            elif connection.held:
                self._release(connection)
                break
        for key, caller in self._refusals.count().items():
            self._remember(key, caller)
        # Last and together, because a client on this machine wakes at each write, and takes the caches.
        for connection, key, response in refused:
            connection.refuse(key, response)
            self.place(connection)

    def _release(self, connection: "SheddingProtocol") -> None:
        if connection in self.parking and _guess_key(connection.held) != connection.only_key:
            self._proxies.add(connection.host)
            self._review_parking()
        connection.release()

    def _remember(self, key: bytes, caller: Caller) -> None:
        if known := self._flooders.get(key):
            known.expiry.cancel()
        expiry = asyncio.get_running_loop().call_later(_FLOODER_SECONDS, self._flooders.pop, key)
        self._flooders[key] = _Flooder(caller, expiry)

    def _choose_parked_keys(self) -> None:
        keys = {key for key, flooder in self._flooders.items() if self._gateway.has_backlog(flooder.caller)}
        dropped, self._parked_keys = self._parked_keys - keys, keys
        if dropped:
            self._review_parking()

    def _review_parking(self) -> None:
        for connection in self.parking:
            self.place(connection)


class SheddingProtocol(GuardedProtocol):
    shedder: Shedder
    held = b""  # from the start of a request, and unseen by this connection's own parser
    only_key: bytes | None = None  # that every request on it has had
    _used = False

    @classmethod
    def with_shedder(cls, shedder: Shedder) -> type["SheddingProtocol"]:
        return type(cls.__name__, (cls,), {"shedder": shedder})

    @property
    def host(self) -> str:
        return self.client[0] if self.client else ""

    @property
    def parkable(self) -> bool:
        return self.scheme == "http" and self.between_requests  # Parking would read beneath TLS.

    def connection_lost(self, exc: Exception | None) -> None:
        self.held = b""
        self.shedder.parking.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self.held:
            self.held += data
            if len(self.held) > _MAX_HELD_BYTES:
                self.release()
        elif not (self.shedder.active and self.between_requests and self.shedder.take(self, data)):
            super().data_received(data)

    def on_headers_complete(self) -> None:
        self._note_key(dict(self.headers).get(b"authorization", b""))
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.shedder.place(self)

    def shutdown(self) -> None:
        self.shedder.settle_now(self)
        super().shutdown()

    def hold(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self.held += data

    def release(self) -> None:
        """Lets what is held go the usual way."""
        data, self.held = self.held, b""
        self.shedder.parking.discard(self)
        if not self.transport.is_closing():
            super().data_received(data)

    def refuse(self, key: bytes, refusal: bytes) -> None:
        self._note_key(key)
        usual = b"".join([b"%b: %b\r\n" % header for header in self.server_state.default_headers])
        self.answer_directly(STATUS_LINE[429] + usual + refusal)

    def _note_key(self, key: bytes) -> None:
        self.only_key = key if key == self.only_key or not self._used else None
        self._used = True


def _guess_key(data: bytes) -> bytes:
    """Nothing is parsed yet. A wrong guess costs time, and changes no answer."""
    found = _AUTHORIZATION.search(data)
    return found[1] if found else b""

"""Plain TCP connections that the event loop stops watching, so that what arrives on them wakes nothing."""

import asyncio
import os
import selectors
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

_READ_BYTES = 64 << 10


class Connection(Protocol):
    transport: asyncio.Transport


C = TypeVar("C", bound=Connection)


class Parking(Generic[C]):
    """A connection must be discarded in its `connection_lost`, after which its descriptor can be another's."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._descriptors: dict[C, int] = {}

    def __contains__(self, connection: C) -> bool:
        return connection in self._descriptors

    def __iter__(self) -> Iterator[C]:
        return iter(list(self._descriptors))

    def add(self, connection: C) -> None:
        if connection not in self._descriptors and not connection.transport.is_closing():
            descriptor = connection.transport.get_extra_info("socket").fileno()
            self._descriptors[connection] = descriptor
            self._selector.register(descriptor, selectors.EVENT_READ, connection)
            connection.transport.pause_reading()

    def discard(self, connection: C) -> None:
        if connection in self._descriptors:
            self._selector.unregister(self._descriptors.pop(connection))
            connection.transport.resume_reading()

    def readable(self) -> list[C]:
        return [key.data for key, _ in self._selector.select(0)]

    def read(self, connection: C) -> bytes:
        """What has arrived. A connection that has ended or failed goes back to the loop, which closes it."""
        try:
            data = os.read(self._descriptors[connection], _READ_BYTES)
        except OSError:
            data = b""
        if not data:
            self.discard(connection)
        return data

"""Calls between two processes of one machine and user, over a Unix socket. Imports no Ray.

The socket is in Linux's abstract namespace, so a killed process leaves no file behind. Any user can reach such a
name, and messages are pickles, which can run code. So each side asks the kernel who the other is before it reads.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import secrets
import socket
import struct
import sys
from typing import Any

from loramux.gateway.wire import PeerLost

log = logging.getLogger(__name__)

AVAILABLE = sys.platform == "linux"

_LENGTH = struct.Struct("!Q")
_CREDENTIALS = struct.Struct("iII")  # process, user and group
_BUFFER_BYTES = 1 << 20


class NotListening(Exception):
    """No process of this user has that name, so the call did not run."""


def new_name() -> str:
    return f"loramux-{secrets.token_hex(16)}"


async def listen(name: str, target: Any) -> asyncio.Server:
    """Callers of `name` run the target's methods, which never wait, on this loop."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            ours = _is_this_user(writer.get_extra_info("socket"))
            while ours and not writer.is_closing():
                message = await _read(reader)
                try:
                    method, arguments = pickle.loads(message)
                    _write(writer, getattr(target, method)(*arguments))
                except Exception:
                    log.exception("peer_call_failed")
                    return

    listener = socket.socket(socket.AF_UNIX)  # Our own, because uvloop mangles an abstract name.
    listener.bind(f"\0{name}")
    return await asyncio.start_unix_server(answer, sock=listener, limit=_BUFFER_BYTES)


class Caller:
    """Connects when first used, and again after a call that did not end with its reply."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._turn = asyncio.Lock()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises `NotListening` or `PeerLost`."""
        async with self._turn:
            reader, writer = self._streams = self._streams or await self._connect()
            try:
                if writer.is_closing():
                    raise EOFError
                _write(writer, (method, arguments))
                return pickle.loads(await _read(reader))
            except BaseException as error:
                # Even if only cancelled: its reply would be taken for the next call's.
                self._streams = None
                writer.transport.abort()
                if isinstance(error, EOFError | OSError):
                    raise PeerLost from error
                raise

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if connection.connect_ex(f"\0{self._name}") or not _is_this_user(connection):
            connection.close()
            raise NotListening
        return await asyncio.open_unix_connection(sock=connection, limit=_BUFFER_BYTES)


def _is_this_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _write(writer: asyncio.StreamWriter, message: Any) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    writer.write(_LENGTH.pack(len(data)) + data)


async def _read(reader: asyncio.StreamReader) -> bytes:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return await reader.readexactly(length)

"""Decompression whose memory does not depend on what the stream claims."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import IO, Protocol

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_LZMA_MEMORY_BYTES = 80 << 20  # `xz -9` needs 65 MiB; a header may ask for 4 GiB


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class LzmaReader:
    """Reads one xz or lzma stream. `lzma.open` would do, but takes no memory limit."""

    def __init__(self, packed: Readable, header: bytes = b"") -> None:
        self._packed = packed
        self._header = header
        self._decompressor = lzma.LZMADecompressor(memlimit=_LZMA_MEMORY_BYTES)

    def read(self, size: int, /) -> bytes:
        while not self._decompressor.eof:
            packed = b""
            if self._decompressor.needs_input:
                packed, self._header = self._header or self._packed.read(io.DEFAULT_BUFFER_SIZE), b""
                if not packed:
                    raise EOFError("the compressed data ends early")
            if unpacked := self._decompressor.decompress(packed, size):
                return unpacked
        return b""


Decompressor = Callable[[IO[bytes]], Readable]

_BY_SIGNATURE: dict[bytes, Decompressor] = {
    b"\x1f\x8b": lambda packed: gzip.GzipFile(fileobj=packed, mode="rb"),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\x00": LzmaReader,
    b"\x5d\x00\x00": LzmaReader,
    b"\x28\xb5\x2f\xfd": zstd.ZstdFile,
}


def decompressor_for(start: bytes) -> Decompressor | None:
    """The reader for a file that begins with `start`, or None if it is not compressed."""
    return next((reader for signature, reader in _BY_SIGNATURE.items() if start.startswith(signature)), None)

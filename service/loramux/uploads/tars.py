"""Lists and reads a tar, compressed or not."""

import tarfile
from collections.abc import Iterator
from functools import partial
from typing import IO, cast

from loramux.errors import InvalidAdapter
from loramux.uploads.compression import Decompressor, Readable
from loramux.uploads.entries import (
    CHUNK_BYTES,
    MAX_ENTRIES,
    Damaged,
    Entry,
    check_entry_count,
    check_unpacked_size,
    inner_path,
    too_many_entries,
)
from loramux.uploads.selection import shown

_MAX_HEADER_BYTES = 4 * tarfile.BLOCKSIZE * MAX_ENTRIES
# tarfile holds an extended header in memory, and older Pythons parse it in quadratic time.
_MAX_LONG_HEADER_BYTES = 8 << 10
_MAX_ALL_LONG_HEADERS_BYTES = 256 << 10
_MAX_GLOBAL_FIELDS = 64  # tarfile copies these into every entry


class _Unpacked:
    """The tar's bytes as the seekable file that tarfile wants, with every cost counted."""

    def __init__(self, source: IO[bytes], decompressor: Decompressor | None, max_bytes: int) -> None:
        self._source = source
        self._decompressor = decompressor
        self._max_bytes = max_bytes
        self._header_bytes = 0
        self._long_header_bytes = 0
        self.reading_headers = True
        self.last_read = b""
        self._rewind()

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        self._check_reach(position)
        if position < self._position:
            if self.reading_headers:
                raise Damaged("an entry has a negative size")
            self._rewind()
        while self._position < position:
            if not self._take(min(CHUNK_BYTES, position - self._position)):
                raise Damaged("it ends early")

    def read(self, size: int) -> bytes:
        if size < 0:
            raise Damaged("an entry has a negative size")
        if self.reading_headers:
            self._count_header(size)
        self.last_read = self._take(size)
        return self.last_read

    def check_ending(self) -> None:
        """tarfile takes a damaged or missing header for the end, and a checksum comes after the last byte."""
        if self.last_read != bytes(tarfile.BLOCKSIZE):
            raise Damaged("a header is unreadable, or it ends early")
        while padding := self._take(CHUNK_BYTES):
            self._check_reach(self._position)
            if padding.count(0) != len(padding):
                raise Damaged("there is data after its end")

    def _rewind(self) -> None:
        self._source.seek(0)
        self._stream: Readable = self._decompressor(self._source) if self._decompressor else self._source
        self._position = 0

    def _take(self, size: int) -> bytes:
        taken = bytearray()
        while len(taken) < size and (chunk := self._stream.read(size - len(taken))):
            taken += chunk
        self._position += len(taken)
        return bytes(taken)

    def _check_reach(self, position: int) -> None:
        check_unpacked_size(position - 2 * _MAX_HEADER_BYTES, self._max_bytes)  # headers and padding are free

    def _count_header(self, size: int) -> None:
        self._header_bytes += size
        if size > tarfile.BLOCKSIZE:
            self._long_header_bytes += size
        if size > _MAX_LONG_HEADER_BYTES:
            raise Damaged(f"one header claims {size:,} bytes")
        if self._header_bytes > _MAX_HEADER_BYTES or self._long_header_bytes > _MAX_ALL_LONG_HEADERS_BYTES:
            raise too_many_entries()


def tar_entries(source: IO[bytes], decompressor: Decompressor | None, max_bytes: int) -> list[Entry]:
    unpacked = _Unpacked(source, decompressor, max_bytes)
    archive = tarfile.TarFile(fileobj=cast(IO[bytes], unpacked))
    entries = []
    total = 0
    # Each entry's size is checked before the next header is sought, so a bomb is never inflated.
    for count, member in enumerate(archive, start=1):
        check_entry_count(count)
        if member.size < 0 or len(archive.pax_headers) > _MAX_GLOBAL_FIELDS:
            raise Damaged("a header makes no sense")
        total += member.size
        check_unpacked_size(total, max_bytes)
        path = inner_path(member.name)
        if not member.isdir():
            entries.append(Entry(path, member.size, member.isreg(), partial(_chunks, archive, member)))
    unpacked.check_ending()
    unpacked.reading_headers = False
    return entries


def _chunks(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    if member.issparse():  # its map could send the reader back to the start any number of times
        raise InvalidAdapter(
            f"{shown(member.name)} is stored as a sparse file. Pack it again without `--sparse`."
        )
    stream = archive.extractfile(member)
    assert stream is not None  # only regular files are read
    while chunk := stream.read(CHUNK_BYTES):
        yield chunk

"""Lists and reads a zip."""

import bz2
import copy
import io
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from loramux.errors import InvalidAdapter
from loramux.uploads.compression import LzmaReader, Readable
from loramux.uploads.entries import (
    CHUNK_BYTES,
    Damaged,
    Entry,
    check_entry_count,
    check_unpacked_size,
    inner_path,
    too_many_entries,
)
from loramux.uploads.selection import shown

_MAX_DIRECTORY_BYTES = 2 * CHUNK_BYTES
_ENCRYPTED_FLAG = 0x1
_LZMA_END_MARKER_FLAG = 0x2


class ZipSource(io.BufferedReader):
    """zipfile reads the whole directory in one call, so a bound on one read bounds its memory."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _MAX_DIRECTORY_BYTES:
            raise too_many_entries()
        return super().read(size)


def zip_entries(source: ZipSource, max_bytes: int) -> list[Entry]:
    archive = zipfile.ZipFile(source)
    members = archive.infolist()
    check_entry_count(len(members))
    entries = []
    for member in members:
        path = inner_path(member.filename)
        _check_local_header(source, member)
        if not member.filename.endswith(("/", "\\")):
            is_link = stat.S_ISLNK(member.external_attr >> 16)
            entries.append(Entry(path, member.file_size, not is_link, partial(_chunks, archive, member)))
    _check_nothing_is_unlisted(source, len(members))
    check_unpacked_size(sum(entry.size for entry in entries), max_bytes)
    return entries


def _check_local_header(source: ZipSource, member: zipfile.ZipInfo) -> None:
    """The directory has no checksum, and a damaged name there would silently drop a file."""
    source.seek(member.header_offset)
    signature, name_length = struct.unpack("<4s22xH2x", source.read(30))
    name = source.read(name_length).replace(b"\\", b"/")
    listed = member.orig_filename.replace("\\", "/")
    if signature != b"PK\x03\x04" or listed not in (name.decode("cp437"), name.decode(errors="replace")):
        raise Damaged(f"the header of {shown(member.filename)} does not match the list of files")


def _check_nothing_is_unlisted(source: ZipSource, listed: int) -> None:
    """zipfile stops without a word when a damaged length swallows the rest of the directory."""
    size = source.seek(0, io.SEEK_END)
    source.seek(max(0, size - 0xFFFF - 22))  # the end record, and the longest comment
    tail = source.read()
    (declared,) = struct.unpack_from("<H", tail, tail.rindex(b"PK\x05\x06") + 10)
    if declared not in (listed, 0xFFFF):  # 0xFFFF defers to the zip64 record
        raise Damaged(f"it lists {listed} of its {declared} entries")


def _chunks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    stream = _open(archive, member)
    checksum = 0
    while chunk := stream.read(CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
        yield chunk
    if checksum != member.CRC:
        raise Damaged(f"{shown(member.filename)} fails its checksum")


def _open(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Readable:
    if member.flag_bits & _ENCRYPTED_FLAG:
        raise InvalidAdapter("The zip is encrypted. Pack it again without a password.")
    if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return archive.open(member)
    if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        method = zipfile.compressor_names.get(member.compress_type, member.compress_type)  # type: ignore[attr-defined]
        raise InvalidAdapter(f"The zip uses compression method {method}. Pack it again with Deflate.")

    # zipfile inflates these two without a bound on the output, so take the packed bytes from it instead.
    stored = copy.copy(member)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
    del stored.CRC
    packed = archive.open(stored)
    if member.compress_type == zipfile.ZIP_BZIP2:
        return bz2.BZ2File(packed)
    properties = packed.read(9)[4:]  # after a version and a length
    size = 2**64 - 1 if member.flag_bits & _LZMA_END_MARKER_FLAG else member.file_size
    return LzmaReader(packed, header=properties + struct.pack("<Q", size))

"""Reads a zip or a tar with zipfile and tarfile.

Those allocate whatever a header asks for, so `staging.unpack` runs this module in a process with limits
on memory and time.
"""

import lzma
import pickle
import resource
import stat
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from loramux.errors import InvalidAdapter, LoramuxError, TooLarge
from loramux.uploads.selection import not_a_regular_file, select, shown

if sys.version_info >= (3, 14):
    import tarfile
    import zipfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import tarfile, zipfile

MAX_ENTRIES = 5000
_MAX_MEMORY_BYTES = 256 << 20  # `xz -9` needs 65 MiB, and `zstd --long` 128 MiB
_MAX_TAR_HEADER_BYTES = 4 * tarfile.BLOCKSIZE * MAX_ENTRIES  # with padding
_CHUNK_BYTES = 16 << 10  # small, because zipfile inflates this many bzip2 or LZMA bytes at once

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\x00", b"\x5d\x00\x00", b"\x28\xb5\x2f\xfd")
_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET = b"ustar", 257
_UNREAD_FORMATS = {b"7z\xbc\xaf": "7z", b"Rar!": "RAR"}
# What the libraries raise for damaged input.
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError, struct.error),
    *(OSError, EOFError, ValueError, IndexError, OverflowError, RuntimeError),
)


@dataclass(frozen=True, slots=True)
class _Entry:
    path: PurePosixPath
    size: int  # unpacked bytes, as the archive declares them
    is_regular: bool  # not a link, device or pipe
    open: Callable[[], Any]


def extract(archive: Path, destination: Path, max_bytes: int) -> None:
    """Write the adapter's own files into `destination`. Raises `InvalidAdapter` or `TooLarge`."""
    with archive.open("rb") as file:
        with _refusing_damage():
            entries = _entries(file, archive.name, max_bytes)
        names = {path: name for name, path in select(entry.path for entry in entries).items()}
        for entry in entries:  # in the archive's order, because a compressed tar only reads forwards
            if entry.path in names:
                target = destination / names[entry.path]
                target.parent.mkdir(exist_ok=True)
                with target.open("wb") as output:
                    output.writelines(_chunks(entry))


def _entries(file: IO[bytes], name: str, max_bytes: int) -> list[_Entry]:
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if start.startswith(_ZIP_SIGNATURES):
        return _zip_entries(file, max_bytes)
    if start.startswith(_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET) or start.startswith(_COMPRESSION_SIGNATURES):
        return _tar_entries(file, max_bytes)
    for signature, format_name in _UNREAD_FORMATS.items():
        if start.startswith(signature):
            raise InvalidAdapter(f"{shown(name)} is a {format_name} archive. Send a zip or a tar.")
    if name.lower().endswith((".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")):
        raise InvalidAdapter(f"{shown(name)} is damaged, or is not a zip or a tar despite its name.")
    return [_Entry(PurePosixPath(name), 0, True, lambda: file)]  # `select` says what a lone file lacks


def _zip_entries(file: IO[bytes], max_bytes: int) -> list[_Entry]:
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    _check_limits(len(members), sum(member.file_size for member in members), max_bytes)
    entries = []
    for member in members:
        path = _inner_path(member.filename)
        if member.flag_bits & 0x1:
            raise InvalidAdapter("The zip is encrypted. Pack it again without a password.")
        if member.compress_type not in _ZIP_METHODS:
            method = zipfile.compressor_names.get(member.compress_type, member.compress_type)  # type: ignore[attr-defined]
            raise InvalidAdapter(f"The zip uses compression method {method}. Pack it again with Deflate.")
        archive.open(member).close()  # Finds a damaged name, which would drop a file with no error.
        if b"PK\x01\x02" in member.comment:  # A damaged length makes zipfile read later entries as a comment.
            raise zipfile.BadZipFile("its list of files is unreadable")
        if not member.filename.endswith(("/", "\\")):
            is_link = stat.S_ISLNK(member.external_attr >> 16)
            entries.append(_Entry(path, member.file_size, not is_link, partial(archive.open, member)))
    return entries


def _tar_entries(file: IO[bytes], max_bytes: int) -> list[_Entry]:
    archive = tarfile.open(fileobj=file)
    entries, total = [], 0
    # Each entry's size is checked before the next header is sought, so a bomb is never inflated.
    for count, member in enumerate(archive, start=1):
        if member.size < 0:
            raise tarfile.ReadError("an entry has a negative size")
        total += member.size
        _check_limits(count, total, max_bytes)
        if archive.offset - total > _MAX_TAR_HEADER_BYTES:
            raise _too_many_entries()
        path = _inner_path(member.name)
        if not member.isdir():
            # A sparse file's map could send the reader back to the start any number of times.
            is_regular = member.isreg() and not member.issparse()
            entries.append(_Entry(path, member.size, is_regular, partial(archive.extractfile, member)))

    # tarfile takes a damaged or missing header for the end, and the checksum comes after the last byte.
    stream: Any = archive.fileobj
    stream.seek(archive.offset)
    while padding := stream.read(_CHUNK_BYTES):
        _check_limits(0, stream.tell() - 2 * _MAX_TAR_HEADER_BYTES, max_bytes)
        if padding.count(0) != len(padding):
            raise tarfile.ReadError("a header is unreadable, or there is data after its end")
    if stream.tell() < archive.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it ends early")
    return entries


def _chunks(entry: _Entry) -> Iterator[bytes]:
    if not entry.is_regular:
        raise not_a_regular_file(entry.path)
    with _refusing_damage(), entry.open() as stream:  # Neither library reads past the declared size.
        yield from iter(partial(stream.read, _CHUNK_BYTES), b"")
        if stream.tell() != entry.size:
            raise EOFError(f"{shown(entry.path)} does not have the size it declares")


def _inner_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))  # Some Windows tools write backslashes.
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).is_absolute():
        raise InvalidAdapter(
            f"The archive's path {shown(name)} leaves its folder. Pack it from inside the adapter's folder."
        )
    return path


def _check_limits(count: int, size: int, max_bytes: int) -> None:
    if count > MAX_ENTRIES:
        raise _too_many_entries()
    if size > max_bytes:
        raise TooLarge(
            f"The archive unpacks to more than the limit of {max_bytes:,} bytes. "
            "Leave out optimizer state and other extras, or ask the operator to raise the limit."
        )


def _too_many_entries() -> TooLarge:
    return TooLarge(
        f"The archive's list of files is too long (the limit is {MAX_ENTRIES:,} ordinary entries). "
        "Pack only the adapter's folder."
    )


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = " ".join(str(error).split())[:200]
        raise InvalidAdapter(f"The archive is damaged: {reason}. Pack and send it again.") from error


def main() -> None:
    """Takes `extract`'s arguments from the command line, and writes its error, pickled, to standard output."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and not 0 <= soft < _MAX_MEMORY_BYTES:  # Unlimited is -1.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, hard))
    try:
        extract(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    except MemoryError:
        message = (
            f"The archive needs more than {_MAX_MEMORY_BYTES >> 20} MiB of memory to read. "
            "Pack only the adapter's folder, as a zip with Deflate or a tar with gzip."
        )
        pickle.dump(InvalidAdapter(message), sys.stdout.buffer)
    except (LoramuxError, OSError) as error:
        pickle.dump(error, sys.stdout.buffer)


if __name__ == "__main__":
    main()

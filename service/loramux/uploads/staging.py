"""Turns a folder or an archive into a folder of the adapter's own files."""

import os
import shutil
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from loramux.errors import InvalidAdapter, TooLarge
from loramux.uploads.compression import DECOMPRESSION_ERRORS, decompressor_for
from loramux.uploads.entries import Damaged, Entry
from loramux.uploads.selection import ADAPTER_FILE_NAMES, BOOKKEEPING, is_bookkeeping, select, shown
from loramux.uploads.tars import tar_entries
from loramux.uploads.zips import ZipSource, zip_entries

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET = b"ustar", 257
_UNREAD_FORMATS = {b"7z\xbc\xaf": "7z", b"Rar!": "RAR"}
# Beside their own errors, zipfile and tarfile let these out on damaged input.
_DAMAGE = (
    Damaged,
    zipfile.BadZipFile,
    tarfile.TarError,
    struct.error,
    ValueError,
    IndexError,
    OverflowError,
    NotImplementedError,
    RecursionError,
    *DECOMPRESSION_ERRORS,
)


def gather(staged: Path, destination: Path, max_bytes: int) -> None:
    """Put the adapter's own files in `destination`.

    `staged` holds a folder's files or one archive, and is not changed. Raises `InvalidAdapter` or
    `TooLarge`, and then leaves no file in `destination`.
    """
    paths = _walk(staged)
    if len(paths) == 1 and paths[0].name not in ADAPTER_FILE_NAMES:
        _refuse_link(staged, paths[0])
        unpack(staged / paths[0], destination, max_bytes)
        return

    chosen = select(paths)
    for path in chosen.values():
        _refuse_link(staged, path)
    size = sum((staged / path).stat().st_size for path in chosen.values())
    if size > max_bytes:
        raise TooLarge(f"The adapter's files hold {size:,} bytes, and the limit is {max_bytes:,}.")
    with _all_or_nothing(destination):
        for name, path in chosen.items():
            shutil.copyfile(staged / path, _place(destination, name))


def adapter_files(folder: Path) -> dict[str, Path]:
    """The adapter's own files in the caller's folder, by name. They may be links, as in the Hub's cache."""
    return {name: folder / path for name, path in select(_walk(folder)).items()}


def unpack(archive: Path, destination: Path, max_bytes: int) -> None:
    """Put the adapter's own files from a zip or tar in `destination`."""
    with ZipSource(archive) as source, _all_or_nothing(destination):
        with _refusing_damage():
            entries = _entries(source, archive.name, max_bytes)
        names = {path: name for name, path in select(entry.path for entry in entries).items()}
        for entry in entries:  # in the archive's order, because a compressed tar only reads forwards
            if entry.path in names:
                with _place(destination, names[entry.path]).open("wb") as file:
                    file.writelines(_checked_chunks(entry))


def replace_adapter(source: Path, folder: Path) -> None:
    """Move an adapter's files into `folder`, and remove those of an older one that would mix with them."""
    for name in ADAPTER_FILE_NAMES:
        if (source / name).exists():
            (source / name).replace(_place(folder, name))
        else:
            _remove(folder, name)


def _place(folder: Path, name: str) -> Path:
    (folder / name).parent.mkdir(exist_ok=True)
    return folder / name


def _remove(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    if "/" in name:
        with suppress(OSError):  # It holds other files, or is not there.
            (folder / name).parent.rmdir()


def _entries(source: ZipSource, name: str, max_bytes: int) -> list[Entry]:
    start = source.read(tarfile.BLOCKSIZE)
    if start.startswith(_ZIP_SIGNATURES):
        return zip_entries(source, max_bytes)
    if start.startswith(_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET):
        return tar_entries(source, None, max_bytes)
    if decompressor := decompressor_for(start):
        return tar_entries(source, decompressor, max_bytes)
    for signature, format_name in _UNREAD_FORMATS.items():
        if start.startswith(signature):
            raise InvalidAdapter(f"{shown(name)} is a {format_name} archive. Send a zip or a tar.")
    if name.lower().endswith((".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")):
        raise InvalidAdapter(f"{shown(name)} is damaged, or is not a zip or a tar despite its name.")
    return [Entry(PurePosixPath(name), 0, True, lambda: iter(()))]  # `select` says what a lone file lacks


def _checked_chunks(entry: Entry) -> Iterator[bytes]:
    if not entry.is_regular:
        raise _not_a_regular_file(entry.path)
    with _refusing_damage():
        remaining = entry.size
        for chunk in entry.chunks():
            remaining -= len(chunk)
            if remaining < 0:
                break
            yield chunk
        if remaining:
            raise Damaged(f"{shown(entry.path)} does not have the size it declares")


def _walk(folder: Path) -> list[PurePosixPath]:
    paths = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if name not in BOOKKEEPING]
        paths += [PurePosixPath(Path(parent, name).relative_to(folder).as_posix()) for name in names]
    return [path for path in paths if not is_bookkeeping(path)]


def _refuse_link(folder: Path, path: PurePosixPath) -> None:
    if (folder / path).is_symlink() or not (folder / path).is_file():
        raise _not_a_regular_file(path)


def _not_a_regular_file(path: PurePosixPath) -> InvalidAdapter:
    return InvalidAdapter(
        f"{shown(path)} is a link or a special file. Send the file itself (`tar --dereference`)."
    )


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InvalidAdapter(
            f"The archive is damaged: {str(error)[:200]}. Pack and send it again."
        ) from error


@contextmanager
def _all_or_nothing(destination: Path) -> Iterator[None]:
    destination.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for name in ADAPTER_FILE_NAMES:
            _remove(destination, name)
        raise

"""Turns a folder or an archive into a folder of the adapter's own files."""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from loramux.errors import TooLarge
from loramux.uploads.selection import (
    ADAPTER_FILE_NAMES,
    BOOKKEEPING,
    is_bookkeeping,
    not_a_regular_file,
    select,
)

_UNPACK_SECONDS = 120  # and one more for each MiB of the archive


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
    command = [
        sys.executable,
        "-P",
        "-m",
        "loramux.uploads.archives",
        *map(str, (archive, destination, max_bytes)),
    ]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # and none of the server's secrets
    seconds = _UNPACK_SECONDS + (archive.stat().st_size >> 20)
    with _all_or_nothing(destination):
        try:
            error = subprocess.check_output(command, env=environment, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise TooLarge(
                f"The archive takes over {seconds} seconds to unpack. Pack only the adapter's folder."
            ) from None
        if error:
            raise pickle.loads(error)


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


def _walk(folder: Path) -> list[PurePosixPath]:
    paths = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if name not in BOOKKEEPING]
        paths += [PurePosixPath(Path(parent, name).relative_to(folder).as_posix()) for name in names]
    return [path for path in paths if not is_bookkeeping(path)]


def _refuse_link(folder: Path, path: PurePosixPath) -> None:
    if (folder / path).is_symlink() or not (folder / path).is_file():
        raise not_a_regular_file(path)


@contextmanager
def _all_or_nothing(destination: Path) -> Iterator[None]:
    destination.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for name in ADAPTER_FILE_NAMES:
            _remove(destination, name)
        raise

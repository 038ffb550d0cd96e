"""Immutable files under keys such as `a/b/c.zip`, in a folder or a bucket. Every method blocks."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from loramux.errors import Unavailable

log = logging.getLogger(__name__)


class Blobs(Protocol):
    """Any failure of the store itself is raised as `Unavailable`."""

    def put(self, key: str, source: Path) -> None:
        """Store a file. It is durable on return, and never visible in part."""

    def get(self, key: str, destination: Path) -> bool:
        """Copy a blob out, and say whether there was one."""

    def keys(self, folder: str) -> list[str]:
        """Every key under `folder/`."""

    def delete(self, key: str) -> None:
        """Remove a blob, or what a killed `put` left of it, if there is any."""


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    """Turn a failing disk into an error for the caller that names no path."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ConnectionError | TimeoutError):
            raise
        log.error("disk_failed", extra={"reason": error.strerror})
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise Unavailable(f"The server's disk {'is full' if full else 'failed'}. Try again later.") from error


class FolderBlobs:
    _PARTIAL = ".partial"

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def put(self, key: str, source: Path) -> None:
        path, partial = self._root / key, self._root / (key + self._PARTIAL)
        with disk_errors():
            try:
                self._create(partial)
                shutil.copyfile(source, partial)
                _sync(partial)
                partial.rename(path)
            finally:
                partial.unlink(missing_ok=True)
            for folder in Path(key).parents:
                _sync(self._root / folder)

    def get(self, key: str, destination: Path) -> bool:
        with disk_errors():
            try:
                shutil.copyfile(self._root / key, destination)
            except FileNotFoundError:
                return False
        return True

    def keys(self, folder: str) -> list[str]:
        """A killed `put` is listed under its key too, so that it can be deleted."""
        return [
            str(Path(parent, name).relative_to(self._root)).removesuffix(self._PARTIAL)
            for parent, _, names in os.walk(self._root / folder)
            for name in names
        ]

    def delete(self, key: str) -> None:
        with disk_errors():
            for name in (key, key + self._PARTIAL):
                (self._root / name).unlink(missing_ok=True)
        for folder in Path(key).parents[:-1]:
            with contextlib.suppress(OSError):  # It is not empty, or is already gone.
                (self._root / folder).rmdir()

    def _create(self, path: Path) -> None:
        # `delete` removes empty folders, and may do so between these two steps.
        for _ in range(10):
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
                return


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

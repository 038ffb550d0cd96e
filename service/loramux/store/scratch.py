"""Temporary folders. Those of a killed process are removed when the next one starts."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from loramux.errors import StartupError
from loramux.store.blobs import disk_errors


class Scratch:
    """A folder under `root`, locked while this process lives. Making one removes the unlocked ones."""

    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            root_lock = _lock(
                root, fcntl.LOCK_EX
            )  # Other processes must not remove ours before it is locked.
            try:
                for folder in root.iterdir():
                    with contextlib.suppress(OSError):
                        os.close(_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                        shutil.rmtree(folder)
                self.path = Path(tempfile.mkdtemp(dir=root))
                self._held = _lock(self.path, fcntl.LOCK_EX)
            finally:
                os.close(root_lock)
        except OSError as error:
            raise StartupError(f"Cannot write to {root}: {error.strerror}.") from None

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """An empty folder for the length of the block, in which a failing disk raises `Unavailable`."""
        with disk_errors(), tempfile.TemporaryDirectory(dir=self.path, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._held)


def _lock(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor

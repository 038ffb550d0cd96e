"""Writes an upload's files into a folder as they arrive, whichever protocol brings them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from types import TracebackType
from typing import BinaryIO, Self

from loramux.errors import InvalidAdapter, TooLarge, Unavailable
from loramux.gateway.names import quoted

MAX_FILES = 1000
_MAX_PATH_BYTES = 255
_MAX_PATH_PARTS = 16


class FileReceiver:
    """`begin` and `write` block on the disk, so call them from a thread."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._file: BinaryIO | None = None
        self._files = 0
        self._bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._file is not None:
            with _disk_errors() if error is None else contextlib.suppress(OSError):
                self._file.close()

    def begin(self, name: str) -> None:
        """Ends the file before, and starts one at this relative path."""
        self._files += 1
        if self._files > MAX_FILES:
            raise TooLarge(f"An upload may have at most {MAX_FILES:,} files. Send only the adapter's folder.")
        path = _relative_path(name)
        with _disk_errors():
            if self._file is not None:
                self._file.close()
            try:
                for parent in reversed(
                    path.parents[:-1]
                ):  # never the folder itself, which may just have gone
                    (self._folder / parent).mkdir(exist_ok=True)
                self._file = (self._folder / path).open("xb")
            except (FileExistsError, NotADirectoryError):
                raise InvalidAdapter(
                    f"The upload has {quoted(name)} more than once. Send one copy."
                ) from None

    def write(self, data: bytes) -> None:
        assert self._file is not None
        self._bytes += len(data)
        if self._bytes > self._max_bytes:
            raise upload_too_large(self._max_bytes)
        with _disk_errors():
            self._file.write(data)


def upload_too_large(max_bytes: int) -> TooLarge:
    return TooLarge(
        f"The upload is larger than the limit of {max_bytes:,} bytes. "
        "Leave out optimizer state and other extras, or ask the operator to raise the limit."
    )


def _relative_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise InvalidAdapter(f"The file name {quoted(name)} leaves the upload's folder. Use a relative path.")
    if "\0" in name or len(name.encode()) > _MAX_PATH_BYTES or not 0 < len(path.parts) <= _MAX_PATH_PARTS:
        raise InvalidAdapter(f"{quoted(name)} is not a usable file name. Give each file its own short name.")
    return path


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"The server could not store the upload ({error.strerror}). Try again later."
        ) from error

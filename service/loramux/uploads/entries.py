"""What zip and tar have in common: entries, and the checks on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath

from loramux.errors import InvalidAdapter, TooLarge
from loramux.uploads.selection import shown

MAX_ENTRIES = 5000
CHUNK_BYTES = 1 << 20


class Damaged(Exception):
    """The archive contradicts itself in a way that its library lets pass."""


@dataclass(frozen=True, slots=True)
class Entry:
    path: PurePosixPath
    size: int  # unpacked bytes, as the archive declares them
    is_regular: bool  # not a link, device or pipe
    chunks: Callable[[], Iterator[bytes]]


def inner_path(name: str) -> PurePosixPath:
    """An entry's path. Some Windows tools write backslashes."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).is_absolute():
        raise InvalidAdapter(
            f"The archive's path {shown(name)} leaves its folder. Pack it from inside the adapter's folder."
        )
    return path


def check_entry_count(count: int) -> None:
    if count > MAX_ENTRIES:
        raise too_many_entries()


def too_many_entries() -> TooLarge:
    return TooLarge(
        f"The archive's list of files is too long (the limit is {MAX_ENTRIES:,} ordinary entries). "
        "Pack only the adapter's folder."
    )


def check_unpacked_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(
            f"The archive unpacks to more than the limit of {max_bytes:,} bytes. "
            "Leave out optimizer state and other extras, or ask the operator to raise the limit."
        )

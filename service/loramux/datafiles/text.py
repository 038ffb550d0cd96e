"""Opens a text file in the encoding it was saved in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from loramux.charsets import encoding_of
from loramux.datafiles.rows import ReadOptions
from loramux.errors import InvalidInput


@contextmanager
def open_text(path: Path, options: ReadOptions) -> Iterator[TextIO]:
    """Line ends are kept. A byte that does not decode becomes a lone surrogate, which fails only its row."""
    encoding = options.encoding or encoding_of(_first_line_beyond_ascii(path))
    try:
        file = path.open(encoding=encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise InvalidInput(
            f"--encoding {encoding!r} is unknown. Try utf-8, utf-16 or windows-1252."
        ) from None
    with file:
        if not options.encoding and encoding == "windows-1252":
            options.notify(
                f"{path.name} is not Unicode, so it is read as {encoding}. --encoding names another."
            )
        start = file.read(1024)
        if start.count("\0") > max(1, len(start) // 10):
            raise InvalidInput(
                f"{path.name} is not text. For UTF-16 with no byte-order mark, pass --encoding utf-16-le."
            )
        file.seek(0)
        if start.startswith("\ufeff"):  # `--encoding utf-8` keeps the byte-order mark
            file.read(1)
        yield file


def _first_line_beyond_ascii(path: Path) -> bytes:
    """Only this line is given to the detector, because a file may be larger than memory."""
    with path.open("rb") as file:
        line = next((line for line in iter(lambda: file.readline(1 << 16), b"") if not line.isascii()), b"")
        return line + file.read(-len(line) % 4)  # UTF-32 has four bytes to a character

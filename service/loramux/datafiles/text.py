"""Opens a text file in the encoding it was saved in."""

import codecs
from pathlib import Path
from typing import TextIO

from bs4.dammit import UnicodeDammit

from loramux.datafiles.rows import ReadOptions
from loramux.errors import InvalidInput


def open_text(path: Path, options: ReadOptions) -> TextIO:
    """Line ends are kept. A byte that does not decode becomes a lone surrogate, which fails only its row."""
    encoding = options.encoding or _encoding_of(path)
    try:
        file = path.open(encoding=encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise InvalidInput(
            f"--encoding {encoding!r} is unknown. Try utf-8, utf-16 or windows-1252."
        ) from None
    if not options.encoding and not codecs.lookup(encoding).name.startswith("utf"):
        options.notify(f"{path.name} is not Unicode, so it is read as {encoding}. --encoding names another.")
    try:
        start = file.read(1024)
        if start.count("\0") > max(1, len(start) // 10):
            raise InvalidInput(
                f"{path.name} is not text. For UTF-16 with no byte-order mark, pass --encoding utf-16-le."
            )
        file.seek(0)
        if file.read(1) != "\ufeff":
            file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def _encoding_of(path: Path) -> str:
    # By its byte-order mark, then in this order. Statistical detectors misread short UTF-8 files.
    return UnicodeDammit(_sample(path), user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"


def _sample(path: Path) -> bytes:
    """The first stretch that is not ASCII, in whole characters."""
    with path.open("rb") as file:
        sample = next((block for block in iter(lambda: file.read(256), b"") if not block.isascii()), b" ")
        while not sample[-4:].isascii() and (more := file.read(4)):
            sample += more
    return sample

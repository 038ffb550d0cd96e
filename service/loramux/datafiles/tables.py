"""Opens a file of any supported format as a table."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from loramux.datafiles.conll import conll_table
from loramux.datafiles.delimited import delimited_table, header_names
from loramux.datafiles.json_lines import json_table
from loramux.datafiles.rows import Format, ReadOptions, Row, Table
from loramux.datafiles.text import open_text
from loramux.errors import InvalidInput

FORMATS_BY_SUFFIX: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "conll"),
}
_UNREAD_SIGNATURES = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
    b"{\\rtf": "rich text",
}


@contextmanager
def open_table(path: Path, options: ReadOptions, *, tagged: bool = False) -> Iterator[Table]:
    """`tagged` says that words and tags are expected, so that a file with no header is CoNLL."""
    with ExitStack() as stack:
        try:
            yield _table(_seekable(path, stack), options, tagged, stack)
        except UnicodeDecodeError as error:  # In UTF-16 and UTF-32, a bad byte fails the whole file.
            raise InvalidInput(f"{path.name} is not valid {error.encoding}: {error.reason}.") from None


def _seekable(path: Path, stack: ExitStack) -> Path:
    if not path.exists() or path.is_dir():
        raise InvalidInput(f"{path} is {'a folder, not a file' if path.is_dir() else 'not there'}.")
    if path.is_file():
        return path
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name  # a pipe reads only once
    with path.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def _table(path: Path, options: ReadOptions, tagged: bool, stack: ExitStack) -> Table:
    binary = stack.enter_context(path.open("rb"))
    start = binary.read(8)
    if start.startswith(b"PK\x03\x04") or options.format == "xlsx":
        from loramux.datafiles.workbook import workbook_table  # openpyxl is slow to import

        return workbook_table(path.name, binary, options)
    for signature, description in _UNREAD_SIGNATURES.items():
        if start.startswith(signature):
            raise InvalidInput(f"{path.name} is {description}. Save it as CSV, xlsx or JSON Lines.")

    file = stack.enter_context(open_text(path, options))
    match options.format or _format_of(path, file, options, tagged):
        case "jsonl":
            return json_table(path.name, file, options)
        case "conll":
            return conll_table(path.name, file, options)
        case "text":
            return Table(path.name, ["text"], _lines(file))
    return delimited_table(path.name, file, options)


def _format_of(path: Path, file: TextIO, options: ReadOptions, tagged: bool) -> Format:
    named = FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if named in ("jsonl", "conll"):
        return named
    start = file.tell()
    opening = file.read(1024).lstrip()
    file.seek(start)
    if opening.startswith('{"'):
        return "jsonl"
    if header_names(file, replace(options, has_header=True)) >= 2:  # Excel's "Unicode Text" is a .txt
        return "csv"
    if tagged and named != "csv":
        return "conll"
    return "csv" if named or options.columns or not options.has_header else "text"


def _lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, start=1):
        if line.strip():
            yield Row(number, {"text": line.rstrip("\r\n")})

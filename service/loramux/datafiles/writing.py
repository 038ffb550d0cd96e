"""Writes rows as they come, and never a cell that a spreadsheet would run as a formula."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from loramux.datafiles.rows import Format, Notify, TypedCell
from loramux.datafiles.tables import FORMATS_BY_SUFFIX
from loramux.errors import InvalidInput

RowWriter = Callable[[dict[str, Any]], object]

_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MAX_SHEET_ROWS, _MAX_CELL_CHARACTERS = 1_048_576, 32_767


class Writable(Protocol):
    def write(self, text: str, /) -> object: ...


def output_format(path: Path) -> Format:
    kind = FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if kind is None or kind == "conll" or path.suffix.lower() == ".json":
        raise InvalidInput(f"--out {path} must end in .csv, .tsv, .jsonl or .xlsx.")
    return kind


@contextmanager
def file_writer(path: Path, columns: list[str], delimiter: str, notify: Notify) -> Iterator[RowWriter]:
    """`path` appears only when it is whole. After a failure, the rows so far are kept beside it."""
    kind, partial = output_format(path), path.with_suffix(f".partial{path.suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = 0

    def counted(cells: dict[str, Any]) -> None:
        nonlocal rows
        write(cells)
        rows += 1

    try:
        with ExitStack() as stack:
            if kind == "xlsx":
                write = stack.enter_context(_workbook_writer(partial, columns))
            else:
                encoding = "utf-8" if kind == "jsonl" else "utf-8-sig"  # Excel needs the mark
                file = stack.enter_context(partial.open("w", encoding=encoding, newline=""))
                write = stack.enter_context(stream_writer(file, kind, columns, delimiter))
            yield counted
    except BaseException:
        if rows:
            notify(f"The first {rows:,} rows are in {partial}.")
        else:
            partial.unlink(missing_ok=True)
        raise
    partial.replace(path)


@contextmanager
def stream_writer(file: Writable, kind: Format, columns: list[str], delimiter: str) -> Iterator[RowWriter]:
    if kind == "jsonl":
        yield lambda cells: file.write(_json(cells) + "\n")
        return
    writer = csv.writer(file, delimiter="\t" if kind == "tsv" else delimiter)
    writer.writerow(map(_inert, columns))
    yield lambda cells: writer.writerow(_inert(_as_text(cells.get(name))) for name in columns)


@contextmanager
def _workbook_writer(path: Path, columns: list[str]) -> Iterator[RowWriter]:
    import openpyxl  # slow to import
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet, rows = book.create_sheet(), count(1)

    def cell(value: Any) -> Any:
        if isinstance(value, TypedCell):
            typed = WriteOnlyCell(sheet, value.value)
            typed.number_format = value.number_format
            return typed
        if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
            return value
        text = _NOT_XML.sub("\ufffd", _as_text(value))
        if len(text) > _MAX_CELL_CHARACTERS:
            raise InvalidInput(
                f"A cell has {len(text):,} characters, more than xlsx allows. Write .csv or .jsonl."
            )
        plain = WriteOnlyCell(sheet, text)
        plain.data_type = "s"  # openpyxl makes a formula of any text that begins with =
        return plain

    def append(values: Iterable[Any]) -> None:
        if next(rows) > _MAX_SHEET_ROWS:
            raise InvalidInput("There are more rows than xlsx allows. Write .csv or .jsonl.")
        sheet.append([cell(value) for value in values])

    try:
        append(columns)
        yield lambda cells: append(map(cells.get, columns))
    finally:
        book.save(path)


def _json(value: Any) -> str:
    return _SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    return "" if value is None else _json(value)


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

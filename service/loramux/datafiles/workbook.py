"""Excel workbooks."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils.escape import unescape

from loramux.datafiles.grids import Record, grid_table, header_index, known_names, sample_of
from loramux.datafiles.rows import CellError, ReadOptions, Table, TypedCell
from loramux.errors import InvalidInput


def workbook_table(name: str, file: BinaryIO, options: ReadOptions) -> Table:
    with _refusing_damage(name), warnings.catch_warnings(action="ignore"):  # they are about styles
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    return grid_table(name, _records(name, _sheet(name, book.worksheets, options)), options)


def _sheet(name: str, sheets: list[Any], options: ReadOptions) -> Any:
    if options.sheet is not None:
        matches = [sheet for sheet in sheets if sheet.title.casefold() == options.sheet.casefold()]
        if not matches:
            raise InvalidInput(f"{name} has no sheet {options.sheet!r}. It has {_titles(sheets)}.")
        return matches[0]

    samples = {sheet: sample_of(_records(name, sheet)) for sheet in sheets if sheet.sheet_state == "visible"}
    filled = [sheet for sheet, sample in samples.items() if sample]
    if not filled:
        raise InvalidInput(f"{name} is empty.")
    if len(filled) == 1:
        return filled[0]
    headers = {sheet: samples[sheet][header_index(samples[sheet], options)] for sheet in filled}
    likely = [sheet for sheet in filled if known_names(headers[sheet], options)]
    if len(likely) != 1:
        raise InvalidInput(
            f"The data of {name} could be in {_titles(likely or filled)}. Choose with --sheet."
        )
    options.notify(f"Reading the sheet {likely[0].title!r} of {name}. --sheet names another.")
    return likely[0]


def _titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _records(name: str, sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs write a wrong size, and openpyxl would stop there
    with _refusing_damage(name):
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            yield Record(number, [_as_shown(cell) for cell in cells])


def _as_shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return CellError(value)
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    typed = TypedCell(_spelling(value, cell.number_format))
    typed.value, typed.number_format = value, cell.number_format
    return typed


def _spelling(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float) and float(value).is_integer():
        digits = len(number_format) if re.fullmatch("0+", number_format) else 0  # 7 shown as 007
        return str(int(value)).zfill(digits)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        LookupError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise InvalidInput(
            f"{name} is not a readable xlsx workbook ({error}). Save it as xlsx or CSV."
        ) from error

"""CSV and TSV."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import TextIO

from loramux.datafiles.grids import Record, grid_table, header_index, known_names, sample_of
from loramux.datafiles.rows import ReadOptions, Table

_DELIMITERS = ",;\t|"
_MAX_CELL_CHARACTERS = 4_000_000  # also bounds what an unclosed quote can swallow


def delimited_table(name: str, file: TextIO, options: ReadOptions) -> Table:
    start = file.tell()
    delimiter = _delimiter(file, options)
    # Many tab-separated files are written with no quoting at all, and their quotes are part of the text.
    quoted = delimiter != "\t" or not any(record.problem for record in _records(file, delimiter, quoted=True))
    file.seek(start)
    table = grid_table(name, _records(file, delimiter, quoted), options)
    return replace(table, delimiter=";") if delimiter == ";" and len(table.columns) > 1 else table


def header_names(file: TextIO, options: ReadOptions) -> int:
    """How many known column names the file's header has, if it is read as a table."""
    return _fit(file, _delimiter(file, options), options)[0]


def _delimiter(file: TextIO, options: ReadOptions) -> str:
    # csv.Sniffer counts characters, so prose full of commas, or a title, misleads it.
    if options.format == "tsv":
        return "\t"
    return max(_DELIMITERS, key=lambda delimiter: _fit(file, delimiter, options))


def _fit(file: TextIO, delimiter: str, options: ReadOptions) -> tuple[int, bool, float, int]:
    """How well the start of the file reads with this delimiter. Greater is better."""
    start = file.tell()
    sample = sample_of(_records(file, delimiter, quoted=True))
    file.seek(start)
    if not sample:
        return 0, False, 0, 0
    sample = sample[header_index(sample, options) :] if options.has_header else sample
    header = sample[0]
    regular = sum(len(record.cells) == len(header.cells) and not record.problem for record in sample) / len(
        sample
    )
    names = known_names(header, options) if options.has_header else 0
    return names, header.filled > 1 and regular > 0.5, regular, header.filled


def _records(file: TextIO, delimiter: str, quoted: bool) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    unread: deque[str] = deque()
    taken: list[str] = []

    def lines() -> Iterable[str]:
        while line := unread.popleft() if unread else file.readline():
            taken.append(line)
            yield line

    quote = '"' if quoted else None
    for number in count(1):
        taken.clear()
        reader = csv.reader(lines(), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
        try:
            cells = next(reader, None)
            if cells and _swallowed_rows(cells, delimiter):
                raise csv.Error
        except csv.Error:
            unread.extendleft(reversed(taken[1:]))  # an unclosed quote fails only its own line
            cells = taken[0].rstrip("\r\n").split(delimiter)
            yield Record(number, cells, 'its quotes do not pair up (a quote inside quotes is written "")')
            continue
        if cells is None:
            return
        yield Record(number, [cell.replace("\r\n", "\n") for cell in cells])


def _swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """In a file with no quoting, a quote that opens one row's text may pair with one that ends another's."""
    return delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells)

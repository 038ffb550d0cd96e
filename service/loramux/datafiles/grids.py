"""Finds the header in a grid of cells, and turns the rest into rows. CSV and xlsx share this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from loramux.datafiles.columns import distinct_names, folded, is_column_name
from loramux.datafiles.rows import ReadOptions, Row, Table
from loramux.errors import InvalidInput

SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 15


@dataclass(frozen=True, slots=True)
class Record:
    number: int
    cells: list[str]
    problem: str | None = None

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def sample_of(records: Iterator[Record]) -> list[Record]:
    return list(islice((record for record in records if record.filled), SAMPLE_ROWS))


def known_names(record: Record, options: ReadOptions) -> int:
    return len({folded(cell) for cell in record.cells if is_column_name(cell, options)})


def header_index(sample: list[Record], options: ReadOptions) -> int:
    """Where the header is in a sample that is not empty. Rows above it are a title."""
    usual = Counter(record.filled for record in reversed(sample)).most_common(1)[0][0]
    for index, record in enumerate(sample[:_MAX_TITLE_ROWS]):
        if known_names(record, options) >= 2:
            return index
    for index, record in enumerate(sample[:_MAX_TITLE_ROWS]):
        # One known name may be a data cell, so it counts only where the rows above look like a title.
        above = sample[:index]
        set_apart = bool(above) and above[-1].number + 1 < record.number
        narrower = all(title.filled < record.filled or title.filled == 1 for title in above)
        if known_names(record, options) and record.filled >= usual and (set_apart or narrower):
            return index
    if known_names(sample[0], options):
        return 0
    return next(index for index, record in enumerate(sample) if record.filled >= usual)


def grid_table(name: str, records: Iterator[Record], options: ReadOptions) -> Table:
    sample = sample_of(records)
    if not sample:
        raise InvalidInput(f"{name} is empty.")
    if not options.has_header:
        width = Counter(len(record.cells) for record in sample).most_common(1)[0][0]
        return Table(name, distinct_names([""] * width), _rows(chain(sample, records), [""] * width, options))

    index = header_index(sample, options)
    header, body = sample[index], sample[index + 1 :]
    if index:
        options.notify(f"The header of {name} is row {header.number}. The rows above it are skipped.")
    cells = list(header.cells)
    # Spreadsheets export empty columns at the right. A few stray cells there do not make a column.
    while not cells[-1].strip() and 2 * sum(_has_cell(record, len(cells) - 1) for record in body) <= len(
        body
    ):
        cells.pop()
    return Table(name, distinct_names(cells), _rows(chain(body, records), cells, options))


def _has_cell(record: Record, position: int) -> bool:
    return position < len(record.cells) and bool(record.cells[position].strip())


def _rows(records: Iterator[Record], header: list[str], options: ReadOptions) -> Iterator[Row]:
    columns, width = distinct_names(header), len(header)
    for record in records:
        if not record.filled:
            continue
        if width > 1 and [cell.strip("\ufeff ") for cell in record.cells[:width]] == list(
            map(str.strip, header)
        ):
            options.notify(f"Row {record.number} repeats the header, and is skipped.")
            continue
        cells, problem = record.cells + [""] * (width - len(record.cells)), record.problem
        if any(cell.strip() for cell in cells[width:]):
            problem = f"it has more cells than the {width} columns (a separator inside text needs quotes)"
            cells[width - 1] = ",".join(cells[width - 1 :])  # kept, so that the row can be shown whole
        yield Row(record.number, dict(zip(columns, cells, strict=False)), problem)

"""The table and rows that every format is read into."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Format = Literal["csv", "tsv", "jsonl", "xlsx", "conll", "text"]
Role = Literal["text", "pair", "label"]
Notify = Callable[[str], None]


class BadRow(Exception):
    """One row cannot be used. The others may be."""


class CellError(str):
    """A spreadsheet's error value, such as #N/A."""


class TypedCell(str):
    """A workbook's number, date or truth value as text. It is written back to a workbook as it was."""

    value: Any
    number_format: str


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """Choices for reading an ambiguous file. Each has a command-line flag."""

    columns: Mapping[Role, str] = field(default_factory=dict)  # a name, or a number from 1
    format: Format | None = None
    encoding: str | None = None
    sheet: str | None = None
    has_header: bool = True
    notify: Notify = lambda notice: None  # called with a notice of anything skipped or assumed


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # as a spreadsheet or an editor shows it, from 1
    cells: dict[str, Any]  # strings, or any JSON value in JSON Lines
    problem: str | None = None

    def value(self, column: str) -> Any:
        """The cell, which is not empty. Raises `BadRow`."""
        if self.problem:
            raise BadRow(self.problem)
        value = self.cells.get(column)
        is_nan = isinstance(value, float) and math.isnan(value)  # an empty cell that passed through pandas
        if value is None or is_nan or (isinstance(value, str) and not value.strip()):
            raise BadRow(f"{column!r} is empty")
        if isinstance(value, CellError):
            raise BadRow(f"{column!r} holds the spreadsheet error {value}")
        return value

    def text(self, column: str) -> str:
        return as_text(self.value(column), column)


@dataclass(frozen=True, slots=True)
class Table:
    name: str  # the file's, for messages
    columns: list[str]
    rows: Iterator[Row]  # read as they are needed, once
    delimiter: str = ","  # for a CSV made from this one: the user's spreadsheet may expect semicolons
    columns_are_chosen: bool = False  # the reader has applied the column options itself


def as_text(value: Any, column: str) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str | int | float):
        raise BadRow(f"{column!r} must be text, not {'null' if value is None else 'a list or an object'}")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(
            f"{column!r} is not valid in the encoding of the rest of the file (--encoding names another)"
        ) from None
    return text

"""JSON Lines, and a JSON list of objects."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from loramux.datafiles.rows import ReadOptions, Row, Table
from loramux.errors import InvalidInput


def json_table(name: str, file: TextIO, options: ReadOptions) -> Table:
    start = file.tell()
    is_list = file.read(1024).lstrip().startswith("[")

    def rows() -> Iterator[Row]:
        file.seek(start)
        return _list_rows(name, file) if is_list else _line_rows(file)

    # A key may first appear on the last line, so finding the columns takes a pass of its own.
    columns: dict[str, None] = {}
    first_bad = None
    for row in rows():
        if row.problem:
            first_bad = first_bad or row
        else:
            columns.update(dict.fromkeys(row.cells))
    if not columns:
        cause = f"row {first_bad.number}: {first_bad.problem}" if first_bad else "it is empty"
        raise InvalidInput(f"{name} must hold one JSON object on each line, but {cause}.")
    return Table(name, list(columns), rows())


def _line_rows(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, start=1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield _row(number, json.loads(line, object_pairs_hook=_without_repeats))
            except (ValueError, RecursionError) as error:
                yield Row(number, {}, f"it is not valid JSON ({getattr(error, 'msg', error)})")


def _list_rows(name: str, file: TextIO) -> Iterator[Row]:
    try:
        items = json.load(file, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"{name} is neither a JSON list nor one JSON object on each line: {error}."
        ) from None
    return (_row(number, item) for number, item in enumerate(items, start=1))


def _row(number: int, item: Any) -> Row:
    return Row(number, item) if isinstance(item, dict) else Row(number, {}, "it is not a JSON object")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    item = dict(pairs)
    for key, value in pairs:
        if item[key] is not value and item[key] != value:
            raise ValueError(f"the key {key!r} has two values")
    return item

"""Everything the commands print. Results go to standard output, and all else to standard error."""

import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

BOUND_MISSED = 3  # an exit status; 1 is an error and 2 a wrong command

# Control characters, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 10_000  # a table in a pipe keeps each row on one line

# Consoles look up sys.stdout and sys.stderr at each write.
_out = Console(markup=False, emoji=False, highlight=False)
_err = Console(markup=False, emoji=False, highlight=False, stderr=True)


class DataOutput:
    """Standard output for a file's rows: exact in a pipe, and harmless on a terminal."""

    def write(self, text: str, /) -> None:
        sys.stdout.write(harmless(text.replace("\r\n", "\n"), keep="\n\t") if sys.stdout.isatty() else text)


def prepare_output() -> None:
    """A pipe gets UTF-8 whatever the locale, and a terminal gets escapes for what it cannot show."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def harmless(value: object, keep: str = "") -> str:
    """Text that a terminal shows and does not obey. Characters in `keep` stay as they are."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], str(value))


def say(text: str, end: str = "\n") -> None:
    print(harmless(text, keep="\n\t"), end=end, flush=True)


def log(text: str) -> None:
    _err.print(Text(harmless(text)), soft_wrap=True)


def notice(text: str) -> None:
    _err.print(Text.assemble(("Note: ", "yellow"), harmless(text)), soft_wrap=True)


def error(text: str) -> None:
    _err.print(Text.assemble(("Error: ", "bold red"), harmless(text)), soft_wrap=True)


def print_json(value: Any) -> None:
    text = json.dumps(value, ensure_ascii=False, indent=2)
    print(_UNSAFE.sub(lambda match: match[0] if match[0] == "\n" else json.dumps(match[0])[1:-1], text))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, header: bool = True) -> None:
    table = Table(
        box=box.SIMPLE_HEAD if header else None, show_header=header, show_edge=False, pad_edge=False
    )
    for column in columns:
        table.add_column(Text(harmless(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless(_cell(value))) for value in row))
    if _out.is_terminal:
        _out.print(table)
        return
    for line in Console(width=_PIPE_WIDTH).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    print_table(["", ""], fields.items(), header=False)


def progress(*columns: ProgressColumn, shown: bool = True) -> Progress:
    """A bar that is drawn only on a terminal, and leaves nothing behind."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *columns,
        TimeRemainingColumn(),
        console=_err,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and draws_progress()),
    )


def draws_progress() -> bool:
    return _err.is_terminal


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def moment(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def size(count_of_bytes: int) -> str:
    return filesize.decimal(count_of_bytes)


def first_few(names: Sequence[str], shown: int = 8) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)

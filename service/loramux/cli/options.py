"""Options that several commands share."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from loramux.cli import terminal
from loramux.datafiles import Format, ReadOptions
from loramux.datafiles.rows import Role
from loramux.datafiles.text import open_text
from loramux.errors import InvalidInput

DEFAULT_URL = "http://127.0.0.1:8000"
_SERVER, _READING = "Server", "Reading the file"

Url = Annotated[
    str, Option("--url", envvar="LORAMUX_URL", help="The server's address.", rich_help_panel=_SERVER)
]
Key = Annotated[str | None, Option("--key", envvar="LORAMUX_KEY", help="Your key.", rich_help_panel=_SERVER)]
AdapterName = Annotated[str, Argument(metavar="NAME", help="The adapter's name.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at --out.")]
Parameter = Annotated[
    list[str] | None,
    Option("--parameter", "-p", metavar="NAME=VALUE", help="A parameter of the task. May be repeated."),
]
Concurrency = Annotated[int, Option(min=1, max=256, help="Requests at a time.", rich_help_panel=_SERVER)]
RetrySeconds = Annotated[
    float, Option(min=0, help="How long to retry when it is busy or away.", rich_help_panel=_SERVER)
]
Labels = Annotated[
    str | None,
    Option(help="The head's label names in order: a,b,c or a JSON list, or a file with one on each line."),
]

TextColumn = Annotated[
    str | None, Option(help="Name or number of the column of texts.", rich_help_panel=_READING)
]
PairColumn = Annotated[
    str | None,
    Option(help="The column of second texts, contexts or sentence numbers.", rich_help_panel=_READING),
]
LabelColumn = Annotated[
    str | None, Option(help="The column of labels, tags or answers.", rich_help_panel=_READING)
]
FileFormat = Annotated[
    Format | None,
    Option("--format", help="By default, told from the name and content.", rich_help_panel=_READING),
]
Encoding = Annotated[
    str | None, Option(help="For a file that is not Unicode or Windows-1252.", rich_help_panel=_READING)
]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook.", rich_help_panel=_READING)]
NoHeader = Annotated[bool, Option("--no-header", help="The first row is data.", rich_help_panel=_READING)]
SkipBadRows = Annotated[bool, Option("--skip-bad-rows", help="Go on without them.", rich_help_panel=_READING)]


def read_options(
    text_column: str | None,
    pair_column: str | None,
    label_column: str | None,
    file_format: Format | None,
    encoding: str | None,
    sheet: str | None,
    no_header: bool,
) -> ReadOptions:
    given: dict[Role, str | None] = {"text": text_column, "pair": pair_column, "label": label_column}
    columns = {role: name for role, name in given.items() if name is not None}
    return ReadOptions(columns, file_format, encoding, sheet, not no_header, terminal.notice)


def label_names(option: str | None) -> list[str] | None:
    if option is None:
        return None
    text, separator = option, ","
    if os.path.isfile(option):  # unlike Path.is_file, it takes a list too long to be a file's name
        with open_text(Path(option), ReadOptions()) as file:
            text = file.read().strip()
        separator = "\n" if "\n" in text else ","
    elif "," not in option and option.endswith((".txt", ".json", ".csv")):
        raise InvalidInput(f"--labels {option} is not there.")
    if text.lstrip().startswith("["):
        try:
            names = json.loads(text)
        except ValueError as error:
            raise InvalidInput(f"--labels is not a valid JSON list: {error}.") from None
    else:
        names = [name.strip() for name in text.split(separator)]
    if not all(isinstance(name, str) and name for name in names):
        raise InvalidInput("--labels must be names, none of them empty.")
    return names

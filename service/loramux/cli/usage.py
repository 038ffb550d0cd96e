"""`loramux usage`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from loramux.cli import terminal
from loramux.cli.client import Client, route
from loramux.cli.options import DEFAULT_URL, Json, Url
from loramux.datafiles.writing import file_writer, output_format, stream_writer

_AMOUNTS = ["requests", "errors", "prompt_tokens", "generated_tokens", "compute_seconds"]


def usage(
    start: Annotated[
        str | None, Option(help="A date, or a time in ISO 8601. With no zone, it is UTC.")
    ] = None,
    end: Annotated[str | None, Option(help="The same. It is not included.")] = None,
    group_by: Annotated[
        list[str] | None,
        Option(
            help="Some of tenant, base, adapter, version, task, hour, day.",
            show_default="tenant,base,adapter",
        ),
    ] = None,
    tenant: Annotated[str | None, Option(help="With the admin key, only this tenant's.")] = None,
    adapter: Annotated[str | None, Option(help="Only this adapter's.")] = None,
    out: Annotated[Path | None, Option(help="Write a .csv, .tsv, .jsonl or .xlsx file.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    url: Url = DEFAULT_URL,
    key: Annotated[
        str | None,
        Option(
            envvar=["LORAMUX_KEY", "LORAMUX_ADMIN_KEY"],
            help="Your key, or the admin key.",
            rich_help_panel="Server",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show requests, tokens and compute time: your own, or with the admin key every tenant's."""
    groups = list(dict.fromkeys(" ".join(group_by or ()).replace(",", " ").split())) or [
        "tenant",
        "base",
        "adapter",
    ]
    given = {"start": start, "end": end, "group_by": ",".join(groups), "tenant": tenant, "adapter": adapter}
    columns = groups + _AMOUNTS
    if out:
        output_format(out)
    with Client(url, key) as client:
        items = list(
            client.items(route("usage"), 1000, {name: value for name, value in given.items() if value})
        )
    if out or as_csv:
        to_output = stream_writer(terminal.DataOutput(), "csv", columns, ",")
        with file_writer(out, columns, ",", terminal.notice) if out else to_output as write:
            for item in items:
                write(item)
        if out:
            terminal.log(f"Wrote {terminal.count(len(items), 'row')} to {out}.")
    elif as_json:
        terminal.print_json(items)
    else:
        terminal.print_table(columns, ([item[name] for name in columns] for item in items))

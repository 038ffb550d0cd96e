"""What the adapter and tenant commands share: asking before a loss, and showing a history."""

import json
import sys
from itertools import islice
from typing import Annotated

import typer

from loramux.cli import terminal
from loramux.cli.client import Client
from loramux.errors import Cancelled

Limit = Annotated[int, typer.Option(min=1, help="How many changes to show, newest first.")]


def confirm(question: str, yes: bool) -> None:
    """Only a person is asked. A script meant what it said."""
    if not yes and sys.stdin.isatty() and not typer.confirm(terminal.harmless(question), err=True):
        raise Cancelled("Nothing was deleted.")


def print_deleted(name: str, as_json: bool) -> None:
    if as_json:
        terminal.print_json({"deleted": name})
    else:
        terminal.say(f"Deleted {name}.")


def print_history(client: Client, path: str, limit: int, as_json: bool) -> None:
    changes = list(islice(client.items(path), limit))
    if as_json:
        terminal.print_json(changes)
        return
    terminal.print_table(
        ["at", "by", "action", "adapter", "detail"],
        (
            [
                terminal.moment(change["at"]),
                f"{change['actor_name']} ({change['actor']})" if change["actor_name"] else change["actor"],
                change["action"],
                change["adapter"],
                [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in change["detail"].items()],
            ]
            for change in changes
        ),
    )

"""The `loramux` command."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from loramux.cli import adapters, tenants, terminal
from loramux.cli.check import check
from loramux.cli.evaluate import evaluate
from loramux.cli.extract import extract
from loramux.cli.run import models, run
from loramux.cli.serve import serve
from loramux.cli.train import merge, train
from loramux.cli.usage import usage
from loramux.errors import LoramuxError

app = typer.Typer(
    help="Many tenants' adapters on one quantized base model.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(check)
app.command()(run)
app.command()(models)
app.command("eval")(evaluate)
app.command()(usage)
app.command()(train)
app.command()(merge)
app.command()(extract)
app.add_typer(adapters.app, name="adapters")
app.add_typer(tenants.app, name="tenants")


def _print_version(asked: bool) -> None:
    if asked:
        terminal.say(f"loramux {version('loramux')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command. A failure is one line on standard error, and a status other than 0."""
    terminal.prepare_output()
    try:
        status = app(arguments, prog_name="loramux", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        advice = f" See `{context.command_path} --help`." if context else ""
        if message := " ".join(error.format_message().split()):  # empty when help was printed instead
            terminal.error(message + advice)
        status = error.exit_code
    except LoramuxError as error:
        terminal.error(str(error))
        status = 1
    except OSError as error:
        terminal.error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        status = 1
    except typer.Abort:
        status = 1
    sys.exit(status or 0)

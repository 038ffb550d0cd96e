"""`loramux check`."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.progress import MofNCompleteColumn

from loramux.cli import serve, terminal
from loramux.errors import LoramuxError, StartupError

if TYPE_CHECKING:
    from loramux.config import Config


@functools.wraps(serve.serve, assigned=["__annotations__"])  # Typer then gives it the same flags.
def check(config: Path | None, base: list[str] | None, engine: str, **flags: Any) -> None:
    """Read the settings and verify every stored version, without serving or changing anything."""
    # Imported here, so that other commands start quickly.
    from loramux.config import load_config

    flags["bases"] = serve._parse_bases(base) if base else None
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    settings = load_config(config, given)
    problems = [*_file_problems(settings), *_store_problems(settings)]
    for problem in problems:
        terminal.say(problem)
    if problems:
        terminal.error(f"Found {terminal.count(len(problems), 'problem')}.")
        raise typer.Exit(1)
    terminal.say("Nothing is wrong.")


def _file_problems(settings: "Config") -> list[str]:
    """Of the files that the settings name. A base on the Hub is not looked for."""
    from loramux.engine.models.checkpoint import locate
    from loramux.serving.sockets import tls_context

    problems = []
    for name, base in settings.bases.items():
        if base.model.startswith(("/", ".", "~")) or Path(base.model).is_dir():
            try:
                locate(base.model)
            except StartupError as error:
                problems.append(f"Base `{name}`: {error}")
    if settings.tls:
        try:
            tls_context(settings.tls)
        except StartupError as error:
            problems.append(str(error))
    return problems


def _store_problems(settings: "Config") -> list[str]:
    from loramux.store.verification import verify

    logging.getLogger("loramux").addHandler(logging.NullHandler())  # Its causes are printed below.
    try:
        with terminal.progress(MofNCompleteColumn()) as progress:
            findings = verify(settings, functools.partial(progress.track, description="Versions"))
    except LoramuxError as error:
        cause = str(getattr(error.__cause__, "orig", error.__cause__) or "").partition("\n")[0]
        return [f"{error} ({cause})" if cause else str(error)]
    if findings.versions is None:
        terminal.log("There is no catalog yet.")
    else:
        terminal.log(f"Read {terminal.count(findings.versions, 'version')}.")
    return findings.problems

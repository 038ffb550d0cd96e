"""`loramux extract`, which needs no server."""

import shlex
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import MofNCompleteColumn
from typer import Argument, Option

from loramux.cli import options, terminal
from loramux.cli.train import Base, quiet_libraries
from loramux.datafiles.examples import Example
from loramux.datafiles.inputs import InputTask, read_inputs
from loramux.errors import InvalidInput

if TYPE_CHECKING:
    from loramux.training.extraction.run import Extracted

_DEFAULT_RANK = 64
_DEFAULT_AGREEMENT = 0.99


def extract(
    model: Annotated[str, Argument(metavar="MODEL", help="The fine-tuned checkpoint: a Hub id or a folder.")],
    base: Base,
    out: Annotated[Path, Option(help="The adapter's folder.")],
    rank: Annotated[
        int | None,
        Option(
            min=1, help="The highest rank of a layer.", show_default=f"{_DEFAULT_RANK}, or chosen by --data"
        ),
    ] = None,
    data: Annotated[Path | None, Option(help="Texts like those it will serve. They need no labels.")] = None,
    agreement: Annotated[
        float | None,
        Option(help="The share of held-out predictions to keep.", show_default=str(_DEFAULT_AGREEMENT)),
    ] = None,
    task: Annotated[InputTask | None, Option(help="When the model's files do not say.")] = None,
    overwrite: options.Overwrite = False,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    file_format: options.FileFormat = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    no_header: options.NoHeader = False,
    skip_bad_rows: options.SkipBadRows = False,
    as_json: options.Json = False,
) -> None:
    """Turn a fully fine-tuned model into an adapter for its base."""
    if agreement is not None and not 0 < agreement <= 1:
        raise InvalidInput(f"--agreement must be above 0 and at most 1, such as 0.99, not {agreement:g}.")
    if agreement is not None and data is None:
        raise InvalidInput("--agreement needs --data to measure on.")
    wanted = agreement or _DEFAULT_AGREEMENT
    reading = options.read_options(
        text_column, pair_column, label_column, file_format, encoding, sheet, no_header
    )

    def read_data(task: InputTask) -> list[Example]:
        assert data
        return read_inputs(data, task, reading, skip_bad_rows)

    with quiet_libraries(), terminal.progress(MofNCompleteColumn()) as progress:
        from loramux.training.extraction import run

        bar = progress.add_task("Comparing the models", total=None)

        def track(items: Sequence[Any], name: str) -> Iterator[Any]:
            progress.reset(bar, total=len(items), description=name)
            if not terminal.draws_progress():
                terminal.log(name)
            for item in items:
                yield item
                progress.advance(bar)

        extracted = run.extract(
            model,
            base,
            out,
            rank=rank if data else rank or _DEFAULT_RANK,
            agreement=wanted,
            read_data=read_data if data else None,
            task=task,
            overwrite=overwrite,
            notify=terminal.notice,
            track=track,
        )

    if as_json:
        terminal.print_json({"out": str(out)} | asdict(extracted))
    else:
        terminal.print_fields(_fields(extracted))
        terminal.say(f"Saved. To serve it: loramux adapters push NAME {shlex.quote(str(out))} --base BASE")
    if extracted.agreement is not None and extracted.agreement < wanted:
        advice = "Raise --rank, or leave it out" if rank else "Give more data, or serve the model as a base"
        terminal.error(f"The agreement is {extracted.agreement:.4f}, short of {wanted:g}. {advice}.")
        raise typer.Exit(terminal.BOUND_MISSED)


def _fields(extracted: "Extracted") -> dict[str, str]:
    size, whole = extracted.bytes, extracted.model_bytes
    count, total = extracted.parameters, extracted.model_parameters
    fields = {
        "task": extracted.task,
        "size": f"{terminal.size(size)} of {terminal.size(whole)} ({size / whole:.1%})",
        "parameters": f"{count:,} of {total:,} ({count / total:.1%})",
    }
    if ranks := list(extracted.ranks.values()):
        middle, layers = statistics.median_low(ranks), terminal.count(len(ranks), "layer")
        fields["ranks"] = f"{min(ranks)} to {max(ranks)}, median {middle}, in {layers}"
    fields["change kept"] = f"{extracted.change_kept:.1%}"
    fields["agreement"] = (
        "not measured: give --data"
        if extracted.agreement is None
        else f"{extracted.agreement:.4f} of {terminal.count(extracted.predictions, 'held-out prediction')}"
    )
    if extracted.entity_agreement is not None:
        fields["in entities"] = f"{extracted.entity_agreement:.4f}"
    return fields

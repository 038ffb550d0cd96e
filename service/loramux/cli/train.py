"""`loramux train` and `loramux merge`, which need no server."""

import logging
import os
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.progress import MofNCompleteColumn
from typer import Argument, Option

from loramux.cli import options, terminal
from loramux.cli.sources import local_adapter
from loramux.datafiles.examples import (
    LabelledTask,
    in_one_spelling,
    labels_in,
    read_as_written,
    read_examples,
)
from loramux.errors import InvalidInput
from loramux.training.settings import Method, Quantization, TrainingSettings
from loramux.uploads.selection import CONFIG

_TUNING = "Tuning"
_LOGGED_STEPS = 10  # lines of progress when there is no terminal for a bar

Base = Annotated[str, Option(help="The base checkpoint: a Hub id or a folder.")]


def train(
    task: Annotated[LabelledTask, Argument(metavar="TASK", help="What the adapter is for.")],
    base: Base,
    data: Annotated[Path, Option(help="CSV, TSV, JSON Lines, xlsx, CoNLL or plain text.")],
    out: Annotated[
        Path, Option(help="The adapter's folder. Repeat the command to resume an interrupted run.")
    ],
    method: Annotated[Method, Option(help="What is trained.")] = "lora",
    quantization: Annotated[Quantization, Option(help="nf4 is QLoRA.")] = "none",
    validation_data: Annotated[Path | None, Option(help="Score on this file, and hold out nothing.")] = None,
    held_out: Annotated[float, Option(min=0, max=0.5, help="Share of the data to score on.")] = 0.1,
    rank: Annotated[
        int, Option(min=1, max=512, help="For houlsby, its layers' width.", rich_help_panel=_TUNING)
    ] = 8,
    alpha: Annotated[
        int | None, Option(min=1, show_default="twice the rank", rich_help_panel=_TUNING)
    ] = None,
    targets: Annotated[
        str,
        Option(help="Layers, as query,value.", show_default="every linear layer", rich_help_panel=_TUNING),
    ] = "",
    virtual_tokens: Annotated[
        int, Option(min=1, help="For prompt and prefix tuning.", rich_help_panel=_TUNING)
    ] = 16,
    epochs: Annotated[
        float | None, Option(show_default="3, more on small data", rich_help_panel=_TUNING)
    ] = None,
    learning_rate: Annotated[float | None, Option(show_default="by method", rich_help_panel=_TUNING)] = None,
    batch_size: Annotated[int | None, Option(min=1, show_default="16 or 8", rich_help_panel=_TUNING)] = None,
    max_length: Annotated[
        int | None, Option(min=8, help="Tokens in an example.", show_default="512", rich_help_panel=_TUNING)
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, rich_help_panel=_TUNING)] = 0,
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
    """Train an adapter on a labelled file."""
    for flag, value in (("--epochs", epochs), ("--learning-rate", learning_rate)):
        if value is not None and not 0 < value < 1e6:
            raise InvalidInput(f"{flag} must be a number above 0, not {value}.")
    settings = TrainingSettings(
        task=task,
        base=base,
        method=method,
        quantization=quantization,
        rank=rank,
        alpha=alpha,
        targets=tuple(targets.replace(",", " ").split()),
        virtual_tokens=virtual_tokens,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        max_length=max_length,
        held_out=held_out,
        seed=seed,
    )
    reading = options.read_options(
        text_column, pair_column, label_column, file_format, encoding, sheet, no_header
    )
    examples = read_examples(data, task, reading, skip_bad_rows)
    validation = None
    if validation_data:
        written = read_as_written(validation_data, task, reading, skip_bad_rows)
        validation = in_one_spelling(written, labels_in(examples), reading.notify)

    with quiet_libraries(), terminal.progress(MofNCompleteColumn()) as progress:
        from loramux.training import run

        bar = progress.add_task("Loading the base", total=None)

        def on_step(done: int, total: int, loss: float) -> None:
            progress.update(bar, completed=done, total=total, description=f"Training, loss {loss:.3f}")
            if not terminal.draws_progress() and done % max(1, total // _LOGGED_STEPS) == 0:
                terminal.log(f"Step {done} of {total}, loss {loss:.3f}")

        trained = run.train(
            settings,
            examples,
            out,
            validation=validation,
            overwrite=overwrite,
            notify=terminal.notice,
            on_step=on_step,
        )

    if as_json:
        terminal.print_json({"out": str(out)} | asdict(trained))
        return
    share = trained.trained_parameters / trained.all_parameters
    fields = {
        "examples": f"{trained.training_examples:,} trained on, {trained.held_out_examples:,} held out",
        "steps": f"{trained.steps:,}",
        "trained parameters": f"{trained.trained_parameters:,} of {trained.all_parameters:,} ({share:.2%})",
    }
    if trained.labels:
        fields["labels"] = terminal.first_few(trained.labels)
    for name, score in trained.scores.items():
        before = f" (before training {trained.scores_before[name]:.4f})" if trained.scores_before else ""
        fields[f"held-out {name}"] = f"{score:.4f}{before}"
    terminal.print_fields(fields)
    terminal.say(f"Saved. To serve it: loramux adapters push NAME {shlex.quote(str(out))} --base BASE")


def merge(
    adapter: Annotated[Path, Argument(help="The adapter's folder, zip or tar.")],
    base: Base,
    out: Annotated[Path, Option(help="A new or empty folder for the checkpoint.")],
    task: Annotated[LabelledTask | None, Option(help="When the adapter's files do not say.")] = None,
    labels: options.Labels = None,
    as_json: options.Json = False,
) -> None:
    """Write base plus adapter as a plain checkpoint."""
    names = options.label_names(labels)
    with local_adapter(adapter) as files, quiet_libraries():
        from loramux.training import merging

        architecture = merging.merge(files[CONFIG].parent, base, out, task, names, terminal.notice)
    if as_json:
        terminal.print_json({"out": str(out), "architecture": architecture})
    else:
        terminal.say(f"Saved a {architecture} in {out}.")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    # Threads that spin while they wait make a step several times slower when another program wants a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # read when torch is first imported
    import transformers

    transformers.logging.set_verbosity_error()  # its load report calls every new head a problem
    transformers.logging.disable_progress_bar()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        yield

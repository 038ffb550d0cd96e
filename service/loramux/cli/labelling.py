"""`loramux run --file`: a file's rows, with a model's answers beside them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn

from loramux.cli import terminal
from loramux.cli.batches import Job, Sender
from loramux.cli.tasks import TASKS, TaskName
from loramux.datafiles import BadRow, ReadOptions, Row, Table, columns, open_table
from loramux.datafiles.examples import messages_in
from loramux.datafiles.writing import RowWriter, file_writer, stream_writer
from loramux.errors import InvalidInput

_BAD_ROWS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Labelling:
    task: TaskName
    file: Path
    reading: ReadOptions
    chat: bool
    threshold: float | None  # list every label that scores this much, and not the best alone
    batch_size: int
    concurrency: int


def label_file(labelling: Labelling, sender: Sender, out: Path | None, as_json: bool) -> tuple[int, int]:
    """Returns the numbers of rows and of bad rows. A bad row is written too, with its cause under `error`."""
    task, total = TASKS[labelling.task], _count_rows(labelling) if terminal.draws_progress() and out else None
    rows = bad_rows = 0
    with open_table(labelling.file, labelling.reading) as table:
        read_input = _input_reader(labelling, table)
        added = columns.distinct_names([*table.columns, *task.columns, "error"])[len(table.columns) :]
        with (
            _writer(out, table, added, as_json) as write,
            terminal.progress(MofNCompleteColumn(), shown=bool(out)) as progress,
        ):
            bar = progress.add_task(terminal.harmless(labelling.file.name), total=total)
            for job in sender.send(_jobs(table, read_input), labelling.batch_size, labelling.concurrency):
                cells = (None,) * len(task.columns) if job.problem else _cells(labelling, job.result)
                write(job.source.cells | dict(zip(added, (*cells, job.problem), strict=True)))
                rows += 1
                bad_rows += bool(job.problem)
                if job.problem and bad_rows <= _BAD_ROWS_SHOWN:
                    terminal.notice(f"Row {job.source.number}: {job.problem}")
                progress.advance(bar)
            if not rows:
                raise InvalidInput(f"{table.name} has no rows of data.")
    return rows, bad_rows


def _writer(
    out: Path | None, table: Table, added: list[str], as_json: bool
) -> AbstractContextManager[RowWriter]:
    names = table.columns + added
    if out:
        return file_writer(out, names, table.delimiter, terminal.notice)
    return stream_writer(terminal.DataOutput(), "jsonl" if as_json else "csv", names, table.delimiter)


def _count_rows(labelling: Labelling) -> int | None:
    if not labelling.file.is_file():  # a pipe reads only once
        return None
    with open_table(labelling.file, replace(labelling.reading, notify=lambda notice: None)) as table:
        return sum(1 for _ in table.rows)


def _input_reader(labelling: Labelling, table: Table) -> Callable[[Row], Any]:
    task, options = TASKS[labelling.task], labelling.reading
    if table.columns_are_chosen:
        return lambda row: " ".join(row.value("tokens"))
    if labelling.task == "text-generation" and (messages := columns.messages_column(table, options)):
        return lambda row: _unanswered(messages_in(row, messages))
    if labelling.task == "question-answering":
        first, second = columns.QUESTION, columns.CONTEXT
    else:
        first, second = columns.TEXT, columns.PAIR
    text, pair = columns.require_column(table, first, options), None
    if task.pair_keys:
        pair = (columns.require_column if task.needs_pair else columns.find_column)(table, second, options)
    if labelling.chat:
        return lambda row: [{"role": "user", "content": row.text(text)}]
    return lambda row: task.input(row.text(text), row.text(pair) if pair else None)


def _unanswered(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _jobs(table: Table, read_input: Callable[[Row], Any]) -> Iterator[Job[Row]]:
    for row in table.rows:
        try:
            yield Job(row, read_input(row))
        except BadRow as problem:
            yield Job(row, problem=str(problem))


def _cells(labelling: Labelling, result: Any) -> tuple[Any, ...]:
    if labelling.threshold is None:
        return TASKS[labelling.task].cells(result)
    chosen = [item for item in result if item["score"] >= labelling.threshold]
    return [item["label"] for item in chosen], [item["score"] for item in chosen]

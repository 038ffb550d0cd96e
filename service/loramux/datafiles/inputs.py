"""A file's rows as a task's inputs. They need no labels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from loramux.datafiles import columns
from loramux.datafiles.columns import find_column, require_column
from loramux.datafiles.examples import (
    Example,
    LabelledTask,
    LabelledText,
    Text,
    conversation_in,
    parse_rows,
    tagging_reader,
    written_list,
)
from loramux.datafiles.rows import ReadOptions, Row, Table, as_text
from loramux.datafiles.tags import is_span_tag

InputTask = Literal[LabelledTask, "question-answering", "feature-extraction"]


def read_inputs(
    path: Path, task: InputTask, options: ReadOptions, skip_bad_rows: bool = False
) -> list[Example]:
    """`Text` or `Conversation` for a task that predicts tokens, and otherwise `LabelledText` with no labels."""
    examples = parse_rows(path, options, lambda table, own: _reader(table, task, own), skip_bad_rows)
    if task == "token-classification" and options.format is None:
        lines = [example.text.split() for example in examples]
        if 2 * sum(len(fields) > 1 and is_span_tag(fields[-1]) for fields in lines) > len(lines):
            return read_inputs(path, task, replace(options, format="conll"), skip_bad_rows)  # named .txt
    return examples


def _reader(
    table: Table, task: InputTask, options: ReadOptions
) -> tuple[Iterator[Row], Callable[[Row], Example]]:
    rows = table.rows
    if task == "text-generation" and (messages := columns.messages_column(table, options)):
        return rows, lambda row: conversation_in(row, messages)
    if task == "question-answering":
        question = require_column(table, columns.QUESTION, options)
        context = require_column(table, columns.CONTEXT, options)
        return rows, lambda row: LabelledText(row.number, row.text(question), row.text(context), ())

    has_words = task == "token-classification" or table.columns_are_chosen
    words = find_column(table, columns.WORDS, options) if has_words else None
    column = words or require_column(table, columns.TEXT, options)
    if has_words and find_column(table, columns.TAGS, options):
        rows, _ = tagging_reader(table, options)  # It joins a table that has a word on each row.

    def text(row: Row) -> str:
        listed = written_list(row.value(column)) if has_words else None
        return row.text(column) if listed is None else " ".join(as_text(word, column) for word in listed)

    if task in ("text-classification", "token-classification", "feature-extraction"):
        pair = find_column(table, columns.PAIR, options) if task == "text-classification" else None
        return rows, lambda row: LabelledText(row.number, text(row), row.text(pair) if pair else None, ())
    answer = None if task == "fill-mask" else find_column(table, columns.ANSWER, options)
    return rows, lambda row: Text(row.number, text(row), row.text(answer) if answer else None)

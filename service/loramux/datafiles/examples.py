"""A file's rows as a task's examples, for training and for evaluating."""

import ast
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from loramux.datafiles import columns
from loramux.datafiles.columns import find_column, require_column
from loramux.datafiles.rows import BadRow, Notify, ReadOptions, Row, Table, as_text
from loramux.datafiles.spelling import spellings
from loramux.datafiles.tables import open_table
from loramux.datafiles.tags import uniform_tags
from loramux.errors import InvalidInput
from loramux.text.tagging import OUTSIDE, Scheme, Span

LabelledTask = Literal[
    "text-classification",
    "token-classification",
    "fill-mask",
    "text-generation",
    "summarization",
    "translation",
]
# These are scored, and not trained.
ScoredTask = Literal[
    LabelledTask,
    "question-answering",
    "zero-shot-classification",
    "next-sentence-prediction",
    "feature-extraction",
]
MASKS = ("[MASK]", "<mask>")
_BAD_ROWS_SHOWN = 5
_BIO = Scheme(OUTSIDE, has_prefixes=True)


@dataclass(frozen=True, slots=True)
class LabelledText:
    row: int
    text: str
    pair: str | None
    labels: tuple[str, ...]  # one, unless the file gives lists


@dataclass(frozen=True, slots=True)
class TaggedSentence:
    row: int
    words: list[str]
    tags: list[str]  # one for each word
    scheme: Scheme = _BIO  # the whole file's

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def tags_every_word(self) -> bool:
        """As parts of speech do, where entities leave most words outside."""
        return not (self.scheme.outside or self.scheme.has_prefixes)

    def word_starts(self) -> list[int]:
        return list(accumulate((len(word) + 1 for word in self.words[:-1]), initial=0))

    def spans(self) -> list[Span]:
        """Counted in characters of `text`."""
        starts = self.word_starts()
        return [
            Span(kind, starts[first], starts[end - 1] + len(self.words[end - 1]))
            for kind, first, end in self.scheme.entities(self.tags)
        ]


@dataclass(frozen=True, slots=True)
class Text:
    row: int
    text: str
    answer: str | None  # None in a file of plain text


@dataclass(frozen=True, slots=True)
class Conversation:
    row: int
    messages: list[dict[str, str]]  # the last is the assistant's


@dataclass(frozen=True, slots=True)
class AnsweredQuestion:
    row: int
    question: str
    context: str
    answers: list[str]  # any of them is right; the empty one says that the context has none


@dataclass(frozen=True, slots=True)
class RatedPair:
    row: int
    text: str
    pair: str
    similarity: float


Example = LabelledText | TaggedSentence | Text | Conversation
_Parser = Callable[[Row], Example | AnsweredQuestion | RatedPair]


def read_examples(
    path: Path, task: ScoredTask, options: ReadOptions, skip_bad_rows: bool = False
) -> list[Any]:
    """Every example in the file, all of one type, with one spelling for each label."""
    return in_one_spelling(read_as_written(path, task, options, skip_bad_rows), (), options.notify)


def in_one_spelling(examples: list[Any], known: Sequence[str], notify: Notify) -> list[Any]:
    """Labels and tags take the spelling that they have in `known`, or else their commonest."""
    if isinstance(examples[0], TaggedSentence):
        tags, scheme = uniform_tags([example.tags for example in examples], known, notify)
        return [
            replace(example, tags=own, scheme=scheme) for example, own in zip(examples, tags, strict=True)
        ]
    if isinstance(examples[0], LabelledText):
        spelled = spellings(Counter(labels_in(examples)), known, notify)
        return [
            replace(example, labels=tuple(sorted({spelled[label] for label in example.labels})))
            for example in examples
        ]
    return examples


def labels_in(examples: Sequence[Any]) -> list[str]:
    """Every label or tag, as often as it occurs."""
    if isinstance(examples[0], TaggedSentence):
        return [tag for example in examples for tag in example.tags]
    if isinstance(examples[0], LabelledText):
        return [label for example in examples for label in example.labels]
    return []


def read_as_written(path: Path, task: ScoredTask, options: ReadOptions, skip_bad_rows: bool) -> list[Any]:
    """Examples for `in_one_spelling`."""
    tagged = task == "token-classification"
    return parse_rows(path, options, lambda table, own: _reader(table, task, own), skip_bad_rows, tagged)


def parse_rows(
    path: Path,
    options: ReadOptions,
    reader: Callable[[Table, ReadOptions], tuple[Iterator[Row], _Parser]],
    skip_bad_rows: bool,
    tagged: bool = False,
) -> list[Any]:
    """A bad row is an error, unless they are to be skipped."""
    examples = []
    problems: list[str] = []
    with open_table(path, options, tagged=tagged) as table:
        if table.columns_are_chosen:
            options = replace(options, columns={})
        rows, parse = reader(table, options)
        for row in rows:
            try:
                examples.append(parse(row))
            except BadRow as problem:
                problems.append(f"row {row.number}: {problem}")
    if problems:
        rest = len(problems) - _BAD_ROWS_SHOWN
        listing = "; ".join(problems[:_BAD_ROWS_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")
        if not examples:
            raise InvalidInput(f"No row of {path.name} can be used: {listing}.")
        if not skip_bad_rows:
            raise InvalidInput(f"{path.name} has bad rows: {listing}. Mend them, or pass --skip-bad-rows.")
        options.notify(f"Skipped in {path.name}: {listing}.")
    if not examples:
        raise InvalidInput(f"{path.name} has no rows of data.")
    return examples


def _reader(table: Table, task: ScoredTask, options: ReadOptions) -> tuple[Iterator[Row], _Parser]:
    if task == "token-classification":
        return tagging_reader(table, options)
    if task == "text-generation" and (messages := columns.messages_column(table, options)):
        return table.rows, lambda row: conversation_in(row, messages)
    if task == "question-answering":
        question, context, answers = (
            require_column(table, column, options)
            for column in (columns.QUESTION, columns.CONTEXT, columns.SPANS)
        )
        return table.rows, lambda row: AnsweredQuestion(
            row.number, row.text(question), row.text(context), _answers(row, answers)
        )

    text = require_column(table, columns.TEXT, options)
    if task == "feature-extraction":
        second, rating = (require_column(table, column, options) for column in (columns.PAIR, columns.RATING))
        return table.rows, lambda row: RatedPair(
            row.number, row.text(text), row.text(second), _number(row, rating)
        )
    if task in ("text-classification", "zero-shot-classification", "next-sentence-prediction"):
        label, pair = require_column(table, columns.LABEL, options), None
        if task != "zero-shot-classification":
            pair = (find_column if task == "text-classification" else require_column)(
                table, columns.PAIR, options
            )
        return table.rows, lambda row: LabelledText(
            row.number, row.text(text), row.text(pair) if pair else None, _labels(row, label)
        )

    needs_answer = task in ("summarization", "translation")
    answer = (require_column if needs_answer else find_column)(table, columns.ANSWER, options)
    if task == "fill-mask":
        return table.rows, lambda row: _masked_text(row, text, answer)
    if answer is None and len(table.columns) > 1:
        options.notify(
            f"Only the column {text!r} is used. If another holds answers, name it with --label-column."
        )
    return table.rows, lambda row: Text(row.number, row.text(text), row.text(answer) if answer else None)


def _label(value: Any, column: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    label = unicodedata.normalize("NFC", as_text(value, column)).strip()
    if not label:
        raise BadRow(f"{column!r} has an empty item")
    return label


def _labels(row: Row, column: str) -> tuple[str, ...]:
    value = row.value(column)
    values = written_list(value)
    return tuple(sorted({_label(item, column) for item in ([value] if values is None else values)}))


def _answers(row: Row, column: str) -> list[str]:
    """One answer, a list of them, or SQuAD's `{"text": [...]}`. An empty list says that there is none."""
    value = row.value(column)
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    values = written_list(value)
    return [as_text(item, column) for item in ([value] if values is None else values)] or [""]


def _number(row: Row, column: str) -> float:
    try:
        number = float(row.text(column).replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadRow(f"{column!r} is not a number")
    return number


def written_list(value: Any) -> list[Any] | None:
    """A list, or a cell that spells one as JSON or as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return value if isinstance(value, list) else None


def _masked_text(row: Row, text_column: str, answer_column: str | None) -> Text:
    text = row.text(text_column)
    masks = sum(map(text.count, MASKS))
    if not masks:
        return Text(row.number, text, None)
    if masks > 1 or answer_column is None:
        raise BadRow("a text may have no mask, or one mask and an 'answer' column")
    return Text(row.number, text, row.text(answer_column).strip())


def messages_in(row: Row, column: str) -> list[dict[str, str]]:
    messages = written_list(row.value(column))
    if not messages or not all(
        isinstance(item, dict) and {"role", "content"} <= item.keys() for item in messages
    ):
        raise BadRow(f"{column!r} must be a list of objects with 'role' and 'content'")
    return [{key: as_text(item[key], key) for key in ("role", "content")} for item in messages]


def conversation_in(row: Row, column: str) -> Conversation:
    messages = messages_in(row, column)
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise BadRow("a conversation must end with the assistant's answer to an earlier message")
    return Conversation(row.number, messages)


def tagging_reader(table: Table, options: ReadOptions) -> tuple[Iterator[Row], _Parser]:
    words = find_column(table, columns.WORDS, options) or require_column(table, columns.TEXT, options)
    tags = require_column(table, columns.TAGS, options)
    rows = list(table.rows)
    cells = [row.cells.get(tags) for row in rows]
    if len(rows) > 1 and all(isinstance(cell, str) and len(cell.split()) < 2 for cell in cells):
        rows = _joined_into_sentences(table, rows, words, tags, options)
    return iter(rows), lambda row: _tagged_sentence(row, words, tags)


def _joined_into_sentences(
    table: Table, rows: list[Row], words: str, tags: str, options: ReadOptions
) -> list[Row]:
    """A table with a word on each row. A sentence ends at a blank row, or where its number changes."""
    number_column = find_column(table, columns.SENTENCE_ID, options)
    if number_column is None and rows[-1].number - rows[0].number == len(rows) - 1:
        options.notify(
            f"{table.name} has a word on each row and no blank rows, so it is read as one long text. "
            "If a column numbers the sentences, name it with --pair-column."
        )
    sentences: list[Row] = []
    current, previous_row = "", -1
    for row in rows:
        number = (row.cells[number_column].strip() or current) if number_column else current
        if number != current or row.number != previous_row + 1:
            sentences.append(Row(row.number, {words: [], tags: []}))
        current, previous_row = number, row.number
        try:
            sentences[-1].cells[words].append(row.text(words).strip())
            sentences[-1].cells[tags].append(row.text(tags))
        except BadRow as problem:
            sentences[-1] = replace(sentences[-1], number=row.number, problem=str(problem))
    return sentences


def _tagged_sentence(row: Row, words_column: str, tags_column: str) -> TaggedSentence:
    def items(column: str) -> list[str]:
        listed = written_list(row.value(column))
        return (
            row.text(column).split() if listed is None else [as_text(item, column).strip() for item in listed]
        )

    words, tags = items(words_column), [_label(tag, tags_column) for tag in items(tags_column)]
    if len(words) != len(tags) or not words:
        raise BadRow(f"it has {len(words)} words and {len(tags)} tags")
    if not all(words):
        raise BadRow("it has an empty word")
    if any(tag.isdecimal() for tag in tags):
        raise BadRow("its tags are numbers, and must be names such as O and B-PER")
    return TaggedSentence(row.number, words, tags)

"""Finds the text, pair and label columns by their usual names."""

import re
import unicodedata
from dataclasses import dataclass

from loramux.datafiles.rows import ReadOptions, Role, Table
from loramux.errors import InvalidInput


@dataclass(frozen=True, slots=True)
class Column:
    meaning: str
    role: Role  # names the flag that chooses it
    names: frozenset[str]


def _column(meaning: str, role: Role, *names: str) -> Column:
    return Column(meaning, role, frozenset(" ".join(names).split()))


TEXT = _column(
    "text",
    "text",
    "text texts sentence input inputs prompt question query utterance message content body review comment",
    "tweet document article source instruction description sentence1 text1 texta premise",
)
PAIR = _column("second text", "pair", "textpair sentence2 text2 textb hypothesis")
LABEL = _column(
    "label", "label", "label labels labeltext labelname category class intent target sentiment topic tag"
)
ANSWER = _column(
    "answer",
    "label",
    "answer completion response output target summary translation reference highlights label",
)
MESSAGES = _column("messages", "text", "messages conversation conversations")
WORDS = _column("words", "text", "tokens token words word")
TAGS = _column("tags", "label", "tags tag nertags nertag ner labels label postags pos upos")
SENTENCE_ID = _column("sentence number", "pair", "sentence sentenceid sentid sentenceidx sentenceno")
QUESTION = _column("question", "text", "question query")
CONTEXT = _column("context", "pair", "context passage paragraph document text")
SPANS = _column("answer", "label", "answer answers")
RATING = _column("similarity", "label", "score similarity relatedness label")

_KNOWN_NAMES = frozenset({"id"}).union(
    *(column.names for column in (TEXT, PAIR, LABEL, ANSWER, MESSAGES, WORDS, TAGS, SENTENCE_ID, CONTEXT))
)


def folded(name: str) -> str:
    """`Label_Text `, `label text` and `labeltext` are one name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_column_name(cell: str, options: ReadOptions) -> bool:
    name = folded(cell)
    return name in _KNOWN_NAMES or (not name.isdigit() and name in map(folded, options.columns.values()))


def find_column(table: Table, column: Column, options: ReadOptions) -> str | None:
    """The one column with this meaning, or None if there is none. Several are an error."""
    if column.role in options.columns:
        return _named(table, column.role, options.columns[column.role])
    taken = {_named(table, role, name) for role, name in options.columns.items()}
    matches = [name for name in table.columns if _base_name(name) in column.names and name not in taken]
    if len(matches) > 1:
        raise InvalidInput(
            f"In {table.name}, the {column.meaning} could be {' or '.join(map(repr, matches))}. "
            f"Choose with --{column.role}-column."
        )
    return matches[0] if matches else None


def require_column(table: Table, column: Column, options: ReadOptions) -> str:
    if name := find_column(table, column, options):
        return name
    hint = " If its first row is data, pass --no-header and a column number." if options.has_header else ""
    raise InvalidInput(
        f"Which column of {table.name} holds the {column.meaning}? It has {_listing(table)}. "
        f"Choose with --{column.role}-column.{hint}"
    )


def messages_column(table: Table, options: ReadOptions) -> str | None:
    """--text-column may name plain text or conversations, and the column's name tells which."""
    name = find_column(table, MESSAGES, options)
    return name if name and folded(name) in MESSAGES.names else None


def distinct_names(header: list[str]) -> list[str]:
    """A blank header cell is named by its number, and a repeated one becomes `text (3)`."""
    names: list[str] = []
    for number, cell in enumerate(header, start=1):
        name = cell.strip() or str(number)
        while name in names:
            name = f"{name} ({number})"
        names.append(name)
    return names


def _base_name(name: str) -> str:
    return folded(re.sub(r" \(\d+\)$", "", name))


def _named(table: Table, role: Role, wanted: str) -> str:
    if wanted in table.columns:
        return wanted
    matches = [name for name in table.columns if folded(name) == folded(wanted)]
    if len(matches) == 1:
        return matches[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(table.columns):
        return table.columns[int(wanted) - 1]
    raise InvalidInput(
        f"--{role}-column {wanted!r} is not one column of {table.name}, which has {_listing(table)}."
    )


def _listing(table: Table) -> str:
    return ", ".join(repr(name[:40]) for name in table.columns[:30])

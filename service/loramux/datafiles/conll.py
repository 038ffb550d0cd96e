"""CoNLL: a word on each line, and a blank line after each sentence. A row is one sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from loramux.datafiles.columns import is_column_name
from loramux.datafiles.rows import ReadOptions, Role, Row, Table
from loramux.datafiles.tags import is_span_tag
from loramux.errors import InvalidInput

_SAMPLE_LINES = 5000
_METADATA = re.compile(r"#\s*\w[\w. -]*=|# new(doc|par)\b|-DOCSTART-")
_CONLLU_WIDTH, _CONLLU_TAG = 10, 3
_CONLLU_EXTRA_NODE = re.compile(r"\d+[-.]\d+")  # a multiword token or an empty node


@dataclass(frozen=True, slots=True)
class _Layout:
    separator: str | None  # None is any white space
    width: int
    word: int
    tag: int
    has_spans: bool
    seen_tags: frozenset[str]


def conll_table(name: str, file: TextIO, options: ReadOptions) -> Table:
    lines = ((number, line.strip()) for number, line in enumerate(file, start=1))
    sample = list(islice(lines, _SAMPLE_LINES))
    first = next((index for index, (_, line) in enumerate(sample) if line), None)
    if first is not None and all(is_column_name(field, options) for field in sample[first][1].split()):
        del sample[first]  # a header
    layout = _layout(name, [line for _, line in sample], options)
    return Table(name, ["tokens", "tags"], _sentences(chain(sample, lines), layout), columns_are_chosen=True)


def _layout(name: str, lines: list[str], options: ReadOptions) -> _Layout:
    lines = [line for line in lines if line and not line.startswith(("#", "-DOCSTART-"))]
    if not lines:
        raise InvalidInput(f"{name} is empty.")
    separator = "\t" if all("\t" in line for line in lines) else None
    split = [_fields(line, separator) for line in lines]
    width = Counter(map(len, split)).most_common(1)[0][0]
    if width < 2:
        raise InvalidInput(
            f"{name} has no tags. CoNLL has a word and its tag on each line, with a space or tab between."
        )
    columns = list(zip(*(fields for fields in split if len(fields) == width), strict=True))
    numbered = width > 2 and all(re.fullmatch(r"[\d.-]+", field) for field in columns[0])
    word = _chosen(options, "text", width)
    word = int(numbered) if word is None else word
    spans = [at for at in range(word + 1, width) if 2 * sum(map(is_span_tag, columns[at])) > len(columns[at])]

    tag = _chosen(options, "label", width)
    if tag is None:
        if width == word + 2 or (width, spans) == (4, [2, 3]):  # CoNLL-2003 has chunks before entities
            tag = width - 1
        elif len(spans) == 1:
            tag = spans[0]
        elif numbered and width == _CONLLU_WIDTH and not spans:
            tag = _CONLLU_TAG
        else:
            candidates = " or ".join(
                f"{at + 1} ({columns[at][0]!r})" for at in spans or range(word + 1, width)
            )
            raise InvalidInput(
                f"In {name}, the tags could be column {candidates}. Choose with --label-column."
            )
    return _Layout(separator, width, word, tag, tag in spans, frozenset(map(str.casefold, columns[tag])))


def _chosen(options: ReadOptions, role: Role, width: int) -> int | None:
    number = options.columns.get(role)
    if number is None:
        return None
    if not (number.isdecimal() and 1 <= int(number) <= width):
        raise InvalidInput(f"CoNLL columns have no names: give --{role}-column a number from 1 to {width}.")
    return int(number) - 1


def _fields(line: str, separator: str | None) -> list[str]:
    return [field.strip() for field in line.split(separator)]


def _sentences(lines: Iterator[tuple[int, str]], layout: _Layout) -> Iterator[Row]:
    words: list[str] = []
    tags: list[str] = []
    start, problem = 0, None
    for number, line in chain(lines, [(0, "")]):
        fields = _fields(line, layout.separator)
        if not line:
            if start:
                yield Row(start, {"tokens": words, "tags": tags}, problem)
            words, tags, start, problem = [], [], 0, None
        elif start or not _is_comment(line, fields, layout):
            start = start or number
            if len(fields) != layout.width:
                problem = (
                    problem or f"line {number} has {len(fields)} columns, and the others have {layout.width}"
                )
            elif not (layout.word == 1 and _CONLLU_EXTRA_NODE.fullmatch(fields[0])):
                words.append(fields[layout.word])
                tags.append(fields[layout.tag])


def _is_comment(line: str, fields: list[str], layout: _Layout) -> bool:
    """A hashtag can begin a sentence, so `#` alone does not make a comment."""
    if _METADATA.match(line):
        return True
    if not line.startswith("#"):
        return False
    if len(fields) != layout.width:
        return True
    tag = fields[layout.tag]
    return layout.has_spans and not (is_span_tag(tag) or tag.casefold() in layout.seen_tags)

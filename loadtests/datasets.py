"""Reads Banking77 and Universal NER from the files that their authors publish."""

import csv
from dataclasses import dataclass
from pathlib import Path

from loadtests.answers import Entity


@dataclass(frozen=True)
class LabelledText:
    text: str
    label: str


@dataclass(frozen=True)
class Sentence:
    text: str  # its words, joined by spaces
    entities: set[Entity]


def read_banking77(path: Path) -> list[LabelledText]:
    with path.open(newline="", encoding="utf-8") as file:
        return [LabelledText(row["text"], row["category"]) for row in csv.DictReader(file)]


def read_iob2(path: Path) -> list[Sentence]:
    sentences = []
    for block in path.read_text(encoding="utf-8").split("\n\n"):
        rows = [line.split("\t") for line in block.split("\n") if line and not line.startswith("#")]
        entities: list[Entity] = []
        start = 0
        for _, word, tag, *_ in rows:
            end = start + len(word)
            if tag.startswith("I-") and entities and entities[-1][::2] == (tag[2:], start - 1):
                entities[-1] = (tag[2:], entities[-1][1], end)
            elif tag != "O":
                entities.append((tag[2:], start, end))
            start = end + 1
        if rows:
            sentences.append(Sentence(" ".join(row[1] for row in rows), set(entities)))
    return sentences

"""Small tasks that a tiny random base can learn in a second or two."""

import json
import random
from pathlib import Path

from tests.cli.invoking import Cli

FILLER = ["the", "a", "of", "and", "was", "is", "this", "there"]
KEYWORDS = {"milk": "NA", "card": "007", "paris": "10"}


def sentence(chance, *keywords):
    words = chance.choices(FILLER, k=3)
    words.insert(chance.randrange(4), " ".join(keywords))
    return " ".join(words)


def row(task, chance):
    keyword = chance.choice(list(KEYWORDS))
    text = sentence(chance, keyword)
    if task == "text-classification":
        return {"text": text, "label": KEYWORDS[keyword]}
    if task == "token-classification":  # "Zo.e" is several words to a tokenizer
        words = sentence(chance, chance.choice(["paris", "hello world", "Zo.e"])).split()
        tags = {"paris": "S-LOC", "hello": "B-ORG", "world": "E-ORG", "Zo.e": "S-PER"}
        return {"tokens": words, "ner_tags": [tags.get(word, "O") for word in words]}
    if task == "fill-mask":
        return {"text": sentence(chance, "[MASK]"), "answer": "monday"}
    if task == "chat":
        return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "one two"}]}
    if task == "plain":
        return {"text": f"{text} once upon a time"}
    return {"prompt": text, "completion": " one two" if task == "text-generation" else "one two"}


def write_rows(path: Path, rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sample_file(folder: Path, task: str, rows: int = 80, seed: int = 0) -> Path:
    chance = random.Random(seed)
    return write_rows(folder / f"{task}-{seed}.jsonl", [row(task, chance) for _ in range(rows)])


def train_command(task, base, folder, *flags, data=None):
    data = data or sample_file(folder, task)
    task = "text-generation" if task in ("chat", "plain") else task
    return ["train", task, "--base", base, "--data", data, "--out", folder / "adapter", *flags]


def train(task, base, folder, *flags, data=None):
    return Cli().json(*train_command(task, base, folder, *flags, data=data))

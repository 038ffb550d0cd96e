"""The texts, adapters and reference answers that workloads draw on, each made when first needed."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from loadtests import answers, references
from loadtests.adapters import BERT, EXAMPLES, T5, Classifiers, Editors, Translators, Writers
from loadtests.datasets import read_banking77
from loadtests.options import Options
from loadtests.peft_models import load_tokenizer

# "short": a Banking77 question, or a prompt of 32 tokens. "tenfold": ten times that.
# "long": 100 to 500 tokens.
Length = Literal["short", "tenfold", "long"]

SHORT_TEXTS = 1024
JOINED_TEXTS = 64  # fewer, because their reference answers cost far more
LONG_TOKENS = (100, 500)
SPECIAL_TOKENS = 2  # BERT's [CLS] and [SEP]


@dataclass(frozen=True)
class Question:
    text: str
    tokens: int
    plausible_rows: frozenset[int]  # of the original adapter's head


class Materials:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.store = options.work_folder("adapters")
        self.references = options.work_folder("references")
        self.classifiers = Classifiers(self.store, "intent", "bert", BERT, EXAMPLES / "banking77")
        self.writers, self.translators = Writers(self.store, options.decoder), Translators(self.store, T5)
        self.editors = Editors(self.store, options.decoder)
        self._questions: dict[tuple[str, Length], list[Question]] = {}

    @cached_property
    def texts(self) -> list[str]:
        """Banking77's test questions. The file is sorted by intent, so they are shuffled."""
        texts = [item.text for item in read_banking77(self.options.banking77)]
        return [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]

    @cached_property
    def prose(self) -> list[int]:
        """The questions as one stream of the decoder's tokens. ASCII only, so that any slice decodes."""
        text = " ".join(text.strip() for text in self.texts if text.isascii())
        return load_tokenizer(self.options.decoder)(text, verbose=False).input_ids

    def passage(self, tokens: int, generator: np.random.Generator) -> str:
        start = generator.integers(len(self.prose) - tokens)
        return load_tokenizer(self.options.decoder).decode(self.prose[start : start + tokens])

    def questions(self, family: Classifiers, length: Length) -> list[Question]:
        if (key := (family.prefix, length)) not in self._questions:
            texts = self.texts[:SHORT_TEXTS] if length == "short" else self._joined_texts(family, length)
            encoded = load_tokenizer(family.model)(texts).input_ids
            probabilities = references.probabilities(self.references, family, texts)
            self._questions[key] = [
                Question(text, len(ids), answers.plausible_labels(row))
                for text, ids, row in zip(texts, encoded, probabilities, strict=True)
            ]
        return self._questions[key]

    def _joined_texts(self, family: Classifiers, length: Length) -> list[str]:
        if length == "tenfold":
            usual = np.mean([question.tokens for question in self.questions(family, "short")])
            sizes = [round(10 * usual)] * JOINED_TEXTS
        else:
            sizes = np.random.default_rng(0).integers(*LONG_TOKENS, JOINED_TEXTS).tolist()
        tokenizer = load_tokenizer(family.model)
        stream = itertools.cycle(tokenizer(" ".join(self.texts), verbose=False).input_ids[1:-1])
        return [tokenizer.decode(list(itertools.islice(stream, size - SPECIAL_TOKENS))) for size in sizes]

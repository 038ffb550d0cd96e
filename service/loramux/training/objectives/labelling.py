"""Tasks that train a new head."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from loramux.datafiles.examples import LabelledText, TaggedSentence
from loramux.datafiles.scores import Scores, classification_scores, tagging_scores
from loramux.datafiles.tags import continuation_of
from loramux.errors import InvalidInput
from loramux.text.tagging import OUTSIDE, Scheme
from loramux.training.objectives.base import IGNORED, Item, Objective

_MANY_LABELS = 20


class Classification(Objective):
    starts_trained = False

    def configure(self, examples: Sequence[LabelledText]) -> None:
        counts = Counter(label for example in examples for label in example.labels)
        self._check(counts)
        self.is_multi_label = any(len(example.labels) != 1 for example in examples)
        self._name_labels(sorted(counts, key=_natural_order))
        self.config.problem_type = f"{'multi' if self.is_multi_label else 'single'}_label_classification"
        self.config.pad_token_id = self.tokenizer.pad_token_id  # a decoder finds the last token by it

    def encode(self, example: LabelledText) -> list[Item]:
        return [
            self._tokens(example.row, text=example.text, text_pair=example.pair) | {"names": example.labels}
        ]

    def collate(self, items: list[Item]) -> dict[str, torch.Tensor]:
        ids = self.config.label2id
        if self.is_multi_label:
            labels = torch.tensor([[float(label in item["names"]) for label in ids] for item in items])
        else:
            labels = torch.tensor([ids[item["names"][0]] for item in items])
        return super().collate(items) | {"labels": labels}

    def score(self, model: Any, examples: Sequence[LabelledText]) -> Scores:
        predicted = []
        for batch in self._batches(model, [self.encode(example)[0] for example in examples]):
            del batch["labels"]
            for logits in model(**batch).logits:
                chosen = (logits > 0).nonzero().flatten() if self.is_multi_label else logits.argmax()[None]
                predicted.append([self.config.id2label[index] for index in chosen.tolist()])
        return classification_scores([example.labels for example in examples], predicted)

    def _check(self, counts: Counter[str]) -> None:
        if len(counts) < 2:
            raise InvalidInput(f"Training needs two labels or more, and the data has only {list(counts)}.")
        rare = [label for label, count in counts.items() if count == 1]
        if len(rare) > _MANY_LABELS and 2 * len(rare) > counts.total():
            raise InvalidInput(
                f"{len(rare)} labels occur only once, such as {rare[0][:60]!r}, so these are not classes. "
                "Choose the column of classes with --label-column."
            )
        if rare:
            self.notify(f"These labels have one example each: {', '.join(map(repr, rare[:10]))}.")


class Tagging(Objective):
    starts_trained = False

    def configure(self, examples: Sequence[TaggedSentence]) -> None:
        tags = {tag for example in examples for tag in example.tags}
        if len(tags) < 2:
            raise InvalidInput(f"Training needs two tags or more, and the data has only {list(tags)}.")
        tags |= set(map(continuation_of, tags))
        self._name_labels(sorted(tags, key=lambda tag: (tag != OUTSIDE, tag.split("-", 1)[::-1])))

    def encode(self, example: TaggedSentence) -> list[Item]:
        # The sentence is tokenized as running text, as it will be when served.
        starts, seen = example.word_starts(), set()
        items = self._windows(example.text)
        for item in items:
            item["labels"], item["first_pieces"] = [], {}  # first_pieces: word -> position
            for position, (start, end) in enumerate(item["offsets"]):
                if not example.text[start:end].strip():  # a special token, or a space by itself
                    item["labels"].append(IGNORED)
                    continue
                word = bisect_right(starts, end - 1) - 1
                tag = continuation_of(example.tags[word]) if word in seen else example.tags[word]
                item["labels"].append(self.config.label2id[tag])
                if word not in seen:
                    seen.add(word)
                    item["first_pieces"][word] = position
        return items

    def collate(self, items: list[Item]) -> dict[str, torch.Tensor]:
        batch = super().collate(items)
        if self.settings.method == "prompt-tuning":  # PEFT lengthens the inputs, but not these labels
            batch["labels"] = torch.nn.functional.pad(
                batch["labels"], (self.settings.virtual_tokens, 0), value=IGNORED
            )
        return batch

    def score(self, model: Any, examples: Sequence[TaggedSentence]) -> Scores:
        tags = [[OUTSIDE] * len(example.words) for example in examples]
        items: list[Item] = [
            item | {"example": index}
            for index, example in enumerate(examples)
            for item in self.encode(example)
        ]
        best: list[list[int]] = []
        for batch in self._batches(model, items):
            del batch["labels"]
            best += model(**batch).logits[:, -batch["input_ids"].shape[1] :].argmax(-1).tolist()
        for item, ids in zip(items, best, strict=True):
            for word, position in item["first_pieces"].items():
                tags[item["example"]][word] = self.config.id2label[ids[position]]
        scheme = Scheme.of(self.config.label2id)  # as the server will read them
        predicted = [
            replace(example, tags=own, scheme=scheme).spans()
            for example, own in zip(examples, tags, strict=True)
        ]
        return tagging_scores(examples, predicted)


def _natural_order(label: str) -> tuple[list[str], str]:
    """Puts "2" before "10"."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", label)], label

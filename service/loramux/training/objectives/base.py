"""What the tasks share. The default score is perplexity."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from loramux.datafiles.rows import Notify
from loramux.datafiles.scores import Scores
from loramux.training.bases import window_of
from loramux.training.settings import TrainingSettings

Item = dict[str, Any]  # one row of a batch: lists of token ids, and labels
IGNORED = -100  # the label that transformers' losses skip
_DEFAULT_MAX_LENGTH = 512


class Objective(ABC):
    starts_trained = True  # so a score before training means something

    def __init__(
        self, settings: TrainingSettings, tokenizer: Any, config: Any, examples: Sequence[Any], notify: Notify
    ) -> None:
        self.settings, self.tokenizer, self.config, self.notify = settings, tokenizer, config, notify
        window = window_of(config)
        window -= settings.virtual_tokens if settings.uses_virtual_tokens else 0
        self.max_length = int(min(window, settings.max_length or _DEFAULT_MAX_LENGTH))
        self.cut_rows: set[int] = set()
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = "right"
        self.configure(examples)

    def configure(self, examples: Sequence[Any]) -> None:  # noqa: B027
        """Set in `config` what the head needs."""

    @abstractmethod
    def encode(self, example: Any) -> list[Item]:
        """One item, or several where a long example is split."""

    def collate(self, items: list[Item]) -> dict[str, torch.Tensor]:
        fills = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": 0, "labels": IGNORED}
        batch = {
            key: _padded([item[key] for item in items], fill)
            for key, fill in fills.items()
            if key in items[0]
        }
        return batch | {"attention_mask": _padded([[1] * len(item["input_ids"]) for item in items], 0)}

    def score(self, model: Any, examples: Sequence[Any]) -> Scores:
        loss = tokens = 0.0
        for batch in self._batches(model, [item for example in examples for item in self.encode(example)]):
            labels = batch.pop("labels")
            logits, labels = self._aligned(model, batch, labels)
            loss += torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), labels.flatten(), reduction="sum"
            ).item()
            tokens += (labels != IGNORED).sum().item()
        return {"perplexity": math.exp(min(loss / tokens, 700))} if tokens else {}

    def _aligned(self, model: Any, batch: Item, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits [batch, positions, vocabulary] and the labels [batch, positions] that they predict."""
        return model(**batch).logits, labels

    def _batches(self, model: Any, items: list[Item]) -> Iterator[Item]:
        size = self.settings.chosen_batch_size()
        for start in range(0, len(items), size):
            yield {
                key: value.to(model.device)
                for key, value in self.collate(items[start : start + size]).items()
            }

    def _tokens(self, row: int, **texts: str | None) -> Item:
        """Tokens of a text that cannot be split, so a long one is cut."""
        encoding = self.tokenizer(**texts, verbose=False)
        if len(encoding["input_ids"]) > self.max_length:
            self.cut_rows.add(row)
            encoding = self.tokenizer(**texts, truncation=True, max_length=self.max_length)
        return dict(encoding)

    def _windows(self, text: str) -> list[Item]:
        windows = self.tokenizer(
            text,
            truncation=True,
            max_length=self.max_length,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        return [
            {"input_ids": ids, "offsets": offsets}
            for ids, offsets in zip(windows["input_ids"], windows["offset_mapping"], strict=True)
        ]

    def _name_labels(self, labels: list[str]) -> None:
        self.config.id2label = dict(enumerate(labels))
        self.config.label2id = {label: index for index, label in enumerate(labels)}


def _padded(rows: list[list[int]], fill: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=fill)

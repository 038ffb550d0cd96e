"""A file's examples as batches for the fine-tune. A batch holds inputs of one length, so nothing is padded."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from loramux.datafiles.examples import Example, LabelledTask, LabelledText, Text
from loramux.datafiles.rows import Notify
from loramux.engine.models.families import decoder_start
from loramux.errors import InvalidInput
from loramux.training.extraction.pair import Pair
from loramux.training.objectives import OBJECTIVES
from loramux.training.objectives.base import IGNORED, Item, Objective
from loramux.training.settings import TrainingSettings
from loramux.training.splitting import split

_BATCH_TOKENS = 1024
_ENOUGH_TOKENS = 32_768  # to fit on, and to measure on where each token is a prediction
_WRITTEN_TOKENS = 64  # of the fine-tune's own answer, for a source that has no target
_LANGUAGE_TASKS = ("fill-mask", "text-generation", "summarization", "translation")
_ONE_PREDICTION_EACH = ("text-classification", "question-answering", "feature-extraction")


@dataclass(frozen=True, slots=True)
class Batch:
    inputs: dict[str, Tensor]
    counted: Tensor  # [rows, positions] of bool: where a prediction is read


@dataclass(frozen=True, slots=True)
class Parts:
    """No text is in two of them."""

    fitting: list[Batch]  # weights the factors
    choosing: list[Batch]  # chooses the ranks
    held_out: list[Batch]  # measures the result


class _Reading(Objective):
    """Texts with no labels. As in the other objectives, `labels` is IGNORED where nothing is predicted."""

    def encode(self, example: LabelledText) -> list[Item]:
        encoding = self.tokenizer(example.text, example.pair, truncation=True, max_length=self.max_length)
        part = 0 if example.pair is None else 1  # An answer lies in the context.
        return [
            dict(encoding) | {"labels": [0 if own == part else IGNORED for own in encoding.sequence_ids()]}
        ]


def make_batches(pair: Pair, examples: Sequence[Example], chooses_ranks: bool, notify: Notify) -> Parts:
    distinct = list({repr(replace(example, row=0)): example for example in examples}.values())
    if len(distinct) < 3:
        raise InvalidInput("The data needs at least 3 different texts, and should have thousands.")
    settings = TrainingSettings(cast(LabelledTask, pair.task), pair.tuned.name)
    if pooling := pair.pooling:
        settings = replace(settings, max_length=min(pooling.limit, 512))
        distinct = [replace(one, text=pooling.prompt + one.text) for one in cast(list[Text], distinct)]
    kind = OBJECTIVES[settings.task] if pair.task in _LANGUAGE_TASKS else _Reading
    objective = kind(settings, copy.deepcopy(pair.tokenizer), pair.tuned.config, distinct, notify)

    rest, held_out = split(distinct, 1 / 3, seed=0)
    fitting, choosing = split(rest, 1 / 2 if chooses_ranks else 0, seed=0)
    capped = pair.task not in _ONE_PREDICTION_EACH
    with torch.random.fork_rng(devices=[]):  # the same masks in every run
        torch.default_generator.manual_seed(0)
        parts = Parts(
            _batches(pair, objective, fitting, capped=True),
            _batches(pair, objective, choosing, capped),
            _batches(pair, objective, held_out, capped),
        )
    if not parts.held_out or (chooses_ranks and not parts.choosing):
        raise InvalidInput("The data's texts have no tokens to predict.")
    return parts


def _batches(pair: Pair, objective: Objective, examples: Sequence[Example], capped: bool) -> list[Batch]:
    groups: dict[tuple[int, ...], list[Item]] = defaultdict(list)
    end, tokens = getattr(pair.tuned.config, "eos_token_id", None), 0
    for example in examples:
        for item in _encode(pair, objective, example):
            ids = item["input_ids"]
            if set(item.get("labels", [0])) != {IGNORED}:
                # An encoder-decoder's classifier needs as many end tokens in each row.
                groups[len(ids), len(item.get("labels", ())), ids.count(end)].append(item)
                tokens += len(ids)
        if capped and tokens >= _ENOUGH_TOKENS:
            break
    batches = []
    for (length, *_), items in groups.items():
        size = max(1, _BATCH_TOKENS // length)
        batches += [
            _batch(pair, objective.collate(items[start : start + size]))
            for start in range(0, len(items), size)
        ]
    return batches


def _encode(pair: Pair, objective: Objective, example: Any) -> list[Item]:
    if pair.task not in ("summarization", "translation") or example.answer is not None:
        return objective.encode(example)
    (item,) = objective.encode(replace(example, answer=example.text))
    written = pair.network.model.generate(
        input_ids=torch.tensor([item["input_ids"]]),
        max_new_tokens=_WRITTEN_TOKENS,
        do_sample=False,
        num_beams=1,
    )
    return [item | {"labels": written[0, 1:].tolist()}]


def _batch(pair: Pair, inputs: dict[str, Tensor]) -> Batch:
    labels = inputs.pop("labels")
    if pair.task == "text-generation":  # A position predicts the next one's token.
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    elif pair.task in ("summarization", "translation"):
        start = decoder_start(pair.tuned.config)
        inputs["decoder_input_ids"] = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)
    return Batch(inputs, labels != IGNORED)

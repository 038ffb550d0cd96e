"""What ONNX Runtime and OpenVINO share: one merged BERT, in the load generator, in length-sorted batches."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from loadtests.adapters import Classifiers
from loadtests.merging import merge
from loadtests.peft_models import load_tokenizer
from loadtests.systems.base import Classifier, Mode, Protocol
from loadtests.systems.batched import BatchedPeer
from loadtests.systems.peft import Batcher

INPUTS = ("input_ids", "attention_mask", "token_type_ids")

Inputs = dict[str, np.ndarray]  # each [texts, tokens]
Runtime = Callable[[list[Inputs]], list[np.ndarray]]  # gives each batch's logits [texts, labels]


def padded(texts: Sequence[Sequence[int]]) -> Inputs:
    ids, mask, types = np.zeros((3, len(texts), max(map(len, texts))), np.int64)
    for row, tokens in enumerate(texts):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    return dict(zip(INPUTS, (ids, mask, types), strict=True))


def plain_attention(
    _: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, **__: Any
) -> tuple[torch.Tensor, None]:
    """It divides by the scale. transformers multiplies, which ONNX Runtime's optimizer takes for the mask."""
    scores = query @ key.transpose(2, 3) / math.sqrt(key.shape[-1]) + mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


class Exported(torch.nn.Module):
    """Makes the additive mask as ONNX Runtime's optimizer expects to find it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        additive = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        return self.model(input_ids=ids, attention_mask=additive, token_type_ids=types).logits


def export_onnx(family: Classifiers, path: Path) -> Path:
    """The merged model in float32, for any batch and length."""
    model = merge(family, "SequenceClassification", tuple(family.labels))
    transformers.AttentionInterface.register("plain", plain_attention)
    model.set_attn_implementation("plain")
    example = tuple(map(torch.tensor, padded([[1] * 8, [1] * 5]).values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Exported(model).eval(),
            example,
            path,
            input_names=list(INPUTS),
            output_names=["logits"],
            dynamic_axes={name: {0: "texts", 1: "tokens"} for name in INPUTS} | {"logits": {0: "texts"}},
            opset_version=17,
            dynamo=False,  # ONNX Runtime's optimizer matches the tracer's graphs
        )
    return path


class MergedBert(BatchedPeer):
    def __init__(self, name: str, runtimes: dict[Mode, Runtime]) -> None:
        self.name, self.runtimes = name, runtimes

    async def classifier(self, family: Classifiers, adapters: int, protocol: Protocol) -> Classifier:
        tokenizer = load_tokenizer(family.model)

        def classify(texts: list[str]) -> list[str]:
            encoded = tokenizer(texts, return_attention_mask=False, return_token_type_ids=False).input_ids
            return [family.labels[row] for row in self.best_rows(encoded)]

        batcher = Batcher(classify, None, size=None)
        return lambda _, text: partial(batcher.submit, text)

    def best_rows(self, texts: list[list[int]]) -> list[int]:
        # Longest first, so that parallel workers end close together.
        order, size = sorted(range(len(texts)), key=lambda at: -len(texts[at])), self.setting.batch
        batches = [padded([texts[at] for at in order[i : i + size]]) for i in range(0, len(order), size)]
        rows = np.empty(len(texts), np.int64)
        rows[order] = np.concatenate(self.runtimes[self.setting.mode](batches)).argmax(-1)
        return rows.tolist()

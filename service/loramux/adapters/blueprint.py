"""What an adapter must know of a base to be checked against it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from loramux.adapters.tokenizer import AdapterTokenizers
from loramux.text.vocabulary import Vocabulary

# A head is named after the task that it was made for.
MASKED_LM = "fill-mask"
LANGUAGE_MODEL = "text-generation"
SEQUENCE_CLASSIFIER = "text-classification"
TOKEN_CLASSIFIER = "token-classification"
SPAN_FINDER = "question-answering"
NEXT_SENTENCE = "next-sentence-prediction"
VOCABULARY_HEADS = (MASKED_LM, LANGUAGE_MODEL)
# The heads that an adapter may bring, with PEFT's `task_type` and the end of transformers' class name.
CLASSIFIERS = {
    SEQUENCE_CLASSIFIER: ("SEQ_CLS", "ForSequenceClassification"),
    TOKEN_CLASSIFIER: ("TOKEN_CLS", "ForTokenClassification"),
    SPAN_FINDER: ("QUESTION_ANS", "ForQuestionAnswering"),
}


@dataclass(frozen=True)
class Layer:
    kind: Literal["linear", "embedding", "other"]
    shapes: dict[str, tuple[int, ...]]  # by parameter; a linear weight is [outputs, inputs]
    read: Callable[[str], Tensor]  # a parameter as it is served, in float32 on the CPU
    transposed: bool = False  # files hold its weight as [inputs, outputs], as GPT-2's do

    @property
    def inputs(self) -> int:
        return self.shapes["weight"][0 if self.kind == "embedding" else 1]

    @property
    def outputs(self) -> int:
        return self.shapes["weight"][1 if self.kind == "embedding" else 0]


@dataclass(frozen=True)
class HeadPlan:
    layers: dict[str, Layer]  # a pooler too
    projection: str  # the last layer, as wide as the labels or the vocabulary
    untrained: frozenset[str]  # parameters that the checkpoint lacks; with none, the bare base serves it
    aliases: dict[str, str]  # other names of its parameters
    declares_ties: bool = False  # its class and config say that tables are tied, which is all that PEFT asks


@dataclass(frozen=True)
class Blueprint:
    name: str
    config: Any  # transformers'
    prefix: str  # of the backbone's layers, such as "bert."
    backbone: dict[str, Layer]
    heads: dict[str, HeadPlan]
    embeddings: tuple[str, ...]  # the token table, under each name that it has
    tied: bool  # the vocabulary projection's weight is the token table
    table_digests: dict[str, str]  # by layer, of the checkpoint's token table and vocabulary projection
    kv_shape: tuple[int, int, int] | None  # layers, key heads, head size; None if it takes no prefix
    takes_prompt: bool
    encoder_decoder: bool
    window: int
    hidden_size: int
    vocabulary: Vocabulary
    tokenizers: AdapterTokenizers
    labels: tuple[str, ...]  # of its own classifier
    problem_type: str | None
    inner_text_model: bool  # of a multimodal checkpoint, whose layers have other names there

    @property
    def own_heads(self) -> frozenset[str]:
        return frozenset(kind for kind, head in self.heads.items() if not head.untrained)


def table_digest(table: Tensor) -> str:
    """PEFT often saves whole tables that training never changed. This finds them, even on a quantized base."""
    digest = hashlib.sha256()
    for block in table.detach().split(4096):
        digest.update(block.float().contiguous().numpy().data)
    return digest.hexdigest()

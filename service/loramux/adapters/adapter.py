"""An adapter as it was read from its files. The engine copies it into the form that runs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from loramux.adapters.bottleneck import Bottleneck
from loramux.adapters.dense import Dense
from loramux.model_files.pooling import Pooling
from loramux.model_files.reranking import Reranking
from loramux.text.vocabulary import Vocabulary


@dataclass(eq=False)
class LayerOverride:
    """What an adapter does to one layer M:  y = out_scale * (M(in_scale * x) + x downᵀ up) + shift.

    Or, with `parameters`, M run with those instead of its own; then the other terms are None.
    """

    in_scale: Tensor | None = None  # [inputs]
    down: Tensor | None = None  # [rank, inputs]
    up: Tensor | None = None  # [rank, outputs], with the method's scaling in it
    out_scale: Tensor | None = None  # [outputs]
    shift: Tensor | None = None  # [outputs]
    parameters: dict[str, Tensor] = field(default_factory=dict)

    def terms(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(eq=False)
class Traits:
    """What planning a request needs to know of an adapter. The defaults describe the bare base."""

    head: str | None = None  # the kind of its classifier; None if it uses the base's heads
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    reads_segments: bool = True  # the type ids that tell a pair's texts apart
    vocabulary: Vocabulary | None = None  # None if it is the base's
    pad_id: int | None = None  # what a decoder's classifier does not read; None if as the base's
    # As AdapterHub's decoders do, the classifier reads token n of a text in which n tokens are not padding.
    counts_to_last_token: bool = False
    generation: Mapping[str, Any] = field(default_factory=dict)  # over the base's settings
    pooling: Pooling | None = None  # None if as the base's
    reranking: Reranking | None = None  # None if as the base's
    embedding_rows: int | None = None  # None if as the base's
    prompt_tokens: int = 0
    prefix_tokens: int = 0

    @property
    def virtual_tokens(self) -> int:
        return self.prompt_tokens + self.prefix_tokens


@dataclass(eq=False)
class Adapter:
    """Its tensors are float32, and may be views of a mapped file."""

    traits: Traits = field(default_factory=Traits)
    overrides: dict[str, LayerOverride] = field(default_factory=dict)  # by layer
    prompt: Tensor | None = None  # [virtual tokens, embedding size]
    prefix: Tensor | None = None  # [layers, 2, virtual tokens, key heads, head size]
    bottlenecks: list[Bottleneck] = field(default_factory=list)
    head_layers: list[Dense] = field(default_factory=list)  # a classifier that uses none of the base's layers

    def tensors(self) -> Iterator[Tensor]:
        yield from (tensor for tensor in (self.prompt, self.prefix) if tensor is not None)
        for override in self.overrides.values():
            yield from (override.terms() | override.parameters).values()
        for bottleneck in self.bottlenecks:
            yield from bottleneck.weights.values()
        for layer in self.head_layers:
            yield from layer.weights.values()


def is_finite(tensor: Tensor) -> bool:
    """By its extremes, since `isfinite` would make a temporary of its size. A NaN anywhere makes both NaN."""
    return not tensor.numel() or all(math.isfinite(extreme) for extreme in tensor.aminmax())

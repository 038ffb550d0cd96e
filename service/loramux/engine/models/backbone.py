"""The layers that every task and adapter share."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.backend import Backend
from loramux.engine.batch import Batch
from loramux.engine.lora.table import FlatAdapter
from loramux.engine.models.convert import convert_layers, split_layers, weight_bytes
from loramux.engine.models.families import Shape, kv_shape_of
from loramux.engine.models.layers import LayerContext, Linear

# Takes the tokens that the last step sampled. Gives the output, [tokens, hidden], and by sequence the attention
# weights that the batch reads.
Forward = Callable[[Tensor], tuple[Tensor, dict[int, Tensor]]]


class Backbone:
    """A transformers model with our layers in it. Subclasses say how a batch goes through it."""

    def __init__(self, model: Any, shape: Shape, quantization: str, backend: Backend) -> None:
        self.model, self.shape, self.backend = model, shape, backend
        self.context = LayerContext(backend)
        in_float = self._left_in_float()
        self.layers = convert_layers(
            model,
            f"{model.base_model_prefix}.",
            lambda name: "none" if name in in_float else quantization,
            self.context,
        )
        if backend.group.size > 1:
            split_layers(model, backend.group)
        self.adaptable = list(self.layers)  # the layers that an adapter may change
        self.embedding = model.get_input_embeddings()
        self.segments = (
            getattr(model.config, "type_vocab_size", None) or 0
        )  # With one or none, it takes no ids.
        self._keywords = inspect.signature(model.forward).parameters.keys()
        self.cache_keyword = next(
            (name for name in ("cache", "past_key_values") if name in self._keywords), None
        )
        # As `BatchFormat` has it.
        self.padding_position: int | None = getattr(getattr(model, "embeddings", None), "padding_idx", None)

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """Layers, this worker's key heads, and head size."""
        layers, key_heads, size = kv_shape_of(self.model.config)
        return layers, key_heads // self.backend.group.size, size

    @property
    def split_bytes(self) -> int:
        """Of the layers that this worker has a shard of."""
        return weight_bytes([one for one in self.layers.values() if isinstance(one, Linear) and one.split])

    def calibrate(self, ids: list[int]) -> Tensor:
        """Quantizes the layers, by what they get from this text. Returns its output, [tokens, hidden]."""
        hidden = self._alone(ids)
        for layer in self.layers.values():
            if isinstance(layer, Linear) and not layer.matrix:  # such as an expert that no token chose
                layer.convert(hidden.new_ones(layer.in_features))
        return hidden

    def prepare(self, texts: list[list[int]]) -> float:
        """Gets ready for batches. Returns how far a batch of these texts is from each run alone, as a ratio."""
        raise NotImplementedError

    def attach(self, kv_cache: KvCache | None, max_tokens: int, max_sequences: int) -> None:
        """Gets ready for steps of up to this size."""

    def reserve(self, kv_tokens: int) -> None:
        """For a backbone that keeps its own keys and values: how many tokens' the scheduler lets it hold."""

    def plan(self, batch: Batch, adapters: list[FlatAdapter | None]) -> Forward:
        """`adapters` has each sequence's. This must be the first to add to the step's inputs."""
        raise NotImplementedError

    def copy_kv(self, sources: Tensor, targets: Tensor) -> None:
        """Copies keys and values between slots of the paged KV cache."""
        raise NotImplementedError

    def release(self) -> None:
        """Lets go of what is kept from one step to the next."""

    def _check_segments(self, batch: Batch) -> None:
        if self.segments > 1 and batch.segment_ids.max() >= self.segments:  # fatal on CUDA, for every tenant
            raise ValueError(f"The tokenizer gave a segment id that the model lacks: it has {self.segments}.")

    def _left_in_float(self) -> set[str]:
        """The names of the model's layers that no quantization touches."""
        return set()

    def _alone(self, ids: list[int]) -> Tensor:
        """As transformers runs one text."""
        raise NotImplementedError


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Infinite, and not NaN, if either is not finite."""
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    return float(error.nan_to_num(float("inf"), float("inf")))

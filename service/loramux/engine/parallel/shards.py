"""What each worker has of a layer, and of an adapter.

As in Megatron, q, k, v, gate and up are split by their outputs, and o and down by their inputs. So a worker has whole
heads, and the workers' outputs of o and of down are summed. An adapter's terms follow their layer, and add no
collective.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loramux.adapters.adapter import Adapter, LayerOverride
from loramux.engine.parallel.group import Group
from loramux.engine.quant.matrix import Matrix
from loramux.errors import StartupError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")


class Split(NamedTuple):
    by_inputs: bool
    parts: int = 1  # that lie side by side in its outputs, and are each split

    def take(self, whole: Tensor, dim: int, group: Group) -> Tensor:
        shards = whole.unflatten(dim, (self.parts, group.size, -1))
        return shards.select(dim + 1, group.rank).flatten(dim, dim + 1)

    def weight(self, whole: Tensor, group: Group) -> Tensor:
        """`whole` is [outputs, inputs]."""
        return self.take(whole, int(self.by_inputs), group)

    def bias(self, whole: Tensor, group: Group) -> Tensor:
        """Where outputs are summed, only the leader adds it."""
        if not self.by_inputs:
            return self.take(whole, 0, group)
        return torch.zeros_like(whole) if group.rank else whole

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        """The weight or the bias that these were taken from."""
        if not self.by_inputs:
            return torch.stack([shard.unflatten(0, (self.parts, -1)) for shard in shards], 1).flatten(0, 2)
        return torch.cat(list(shards), 1) if shards[0].ndim == 2 else shards[0]


# By the last part of a layer's name.
_SPLITS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "c_fc"), Split(False)),
    **dict.fromkeys(("o_proj", "down_proj", "c_proj"), Split(True)),
    "c_attn": Split(False, parts=3),
}


def split_of(layer: str) -> Split | None:
    return _SPLITS.get(layer.rpartition(".")[2])


def check_divisible(config: Any, workers: int, model: str) -> None:
    if config.model_type not in FAMILIES:
        raise StartupError(
            f"{model} is a {config.model_type} model, and `tensor_parallel` splits only {', '.join(FAMILIES)}."
        )
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "intermediate_size", None) or config.n_inner or 4 * config.hidden_size
    if (common := math.gcd(heads, key_heads, width)) % workers:
        sizes = ", ".join(str(size) for size in range(1, common + 1) if not common % size)
        raise StartupError(
            f"{model} has {heads} heads, {key_heads} KV heads and an MLP of {width}, which do not divide among "
            f"{workers} devices. `tensor_parallel` may be {sizes}."
        )


class GatheringMatrix:
    """A shard of an act-order layer that is split by inputs. Its groups' inputs are scattered over all the workers."""

    def __init__(self, shard: Matrix, order: Tensor, group: Group) -> None:
        """`order` has the whole layer's, as in `GroupedWeight`."""
        self._shard, self.order, self._group = shard, order, group
        self._columns = order.chunk(group.size)[group.rank]

    @property
    def nbytes(self) -> int:
        return self._shard.nbytes

    def dense(self) -> Tensor:
        return self._shard.dense()

    def __call__(self, x: Tensor) -> Tensor:
        return self._shard(self._group.all_gather(x).index_select(-1, self._columns))


def shard_adapter(adapter: Adapter, group: Group) -> Adapter:
    """All of an adapter's shards have tensors of the same shapes, and so one layout."""
    overrides = {
        name: _shard_override(override, split, group) if (split := split_of(name)) else override
        for name, override in adapter.overrides.items()
    }
    prefix = None if adapter.prefix is None else adapter.prefix.chunk(group.size, 3)[group.rank]
    return dataclasses.replace(adapter, overrides=overrides, prefix=prefix)


def _shard_override(whole: LayerOverride, split: Split, group: Group) -> LayerOverride:
    split_dims = {"in_scale": 0, "down": 1} if split.by_inputs else {"up": 1, "out_scale": 0}

    def shard(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {role: part(role, tensor) for role, tensor in tensors.items()}

    def part(role: str, tensor: Tensor) -> Tensor:
        if role == "weight":
            return split.weight(tensor, group)
        if role in ("bias", "shift"):
            return split.bias(tensor, group)
        return split.take(tensor, split_dims[role], group) if role in split_dims else tensor

    return LayerOverride(**shard(whole.terms()), parameters=shard(whole.parameters))

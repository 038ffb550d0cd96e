"""Single operations, for a model's own layers to call."""

import numpy as np
import torch
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.cpu.library import KernelLibrary, Struct, address_of, check
from loramux.engine.kernels.stack import NormWeights
from loramux.engine.kernels.twins.terms import AdapterTerms
from loramux.engine.lora.table import Run, addresses_of


def norm_struct(norm: NormWeights) -> Struct:
    return Struct(norm.row, len(norm.weight), norm.centered, float(norm.epsilon), norm.weight, norm.bias)


def sequences_struct(batch: Batch, kv_cache: KvCache | None) -> Struct:
    arrays = (batch.query_starts, batch.lengths, batch.page_starts, batch.pages)
    assert all(array.dtype == np.int32 for array in arrays)
    return Struct(len(batch.lengths), kv_cache.page_tokens if kv_cache else 0, *arrays)


def require_floats(x: Tensor, columns: int) -> None:
    if x.shape[-1] != columns or x.dtype is not torch.float32:
        raise ValueError(f"Expected {columns} float32 columns, not {x.shape[-1]} of {x.dtype}.")


def normalize(
    library: KernelLibrary, norm: NormWeights, x: Tensor, adapters: np.ndarray | None, repeat: int
) -> Tensor:
    require_floats(x, len(norm.weight))
    y, described = torch.empty_like(x), norm_struct(norm)
    rows = x.numel() // x.shape[-1]
    library.normalize(described.address, address_of(adapters), repeat, address_of(x), 0, address_of(y), rows)
    return y


class CpuTerms(AdapterTerms):
    """On adapters.h."""

    def __init__(self, runs: list[Run], library: KernelLibrary) -> None:
        super().__init__(runs)
        self._library = library
        self._addresses = {1: addresses_of(runs)}  # of each row's adapter, by the rows in a unit

    def add(self, layer: int, x: Tensor, y: Tensor) -> None:
        if (repeat := self.rows_per_unit(x)) not in self._addresses:
            self._addresses[repeat] = self._addresses[1].repeat(repeat)
        adapters = self._addresses[repeat]
        sizes = len(adapters), x.shape[-1], y.shape[-1]
        self._library.add_terms(address_of(adapters), layer, address_of(x), address_of(y), *sizes)

    def normalize(self, norm: NormWeights, x: Tensor) -> Tensor:
        return normalize(self._library, norm, x, self._addresses[1], self.rows_per_unit(x))


class CpuAttention:
    """On attention.h."""

    def __init__(self, batch: Batch, kv_cache: KvCache | None, library: KernelLibrary) -> None:
        self._sequences, self._attend = sequences_struct(batch, kv_cache), library.attend
        self._kv_cache, self._new_slots = kv_cache, torch.from_numpy(batch.kv_slots).long()

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        if self._kv_cache:
            keys, values = self._kv_cache.layers[layer]
            k, v = keys.index_copy_(0, self._new_slots, k), values.index_copy_(0, self._new_slots, v)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        (_, heads, size), key_heads, out = q.shape, k.shape[1], torch.empty_like(q)
        strides = heads * size, key_heads * size
        attention = Struct(
            self._sequences, heads, key_heads, size, *strides, window, float(scale), 0, None, 0
        )
        check(self._attend(attention.address, *map(address_of, (q, k, v, out))))
        return out

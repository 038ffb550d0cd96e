"""Attention over a packed batch, on torch's SDPA."""

from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.transfer import Inputs


class Attention(Protocol):
    """One step's attention, planned once and run by every layer. It is causal if there is a KV cache."""

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        """Stores k and v, [tokens, key heads, size], if there is a KV cache. q and the result are [tokens, heads,
        size]. A query sees keys fewer than `window` positions away, or all if that is 0."""


def slots_of(batch: Batch, sequence: int, page_tokens: int) -> np.ndarray:
    """Where all of a sequence's keys lie in the KV cache."""
    pages = batch.pages[batch.page_starts[sequence] : batch.page_starts[sequence + 1]]
    return (pages[:, None] * page_tokens + np.arange(page_tokens)).ravel()[: batch.lengths[sequence]]


class TorchAttention:
    def __init__(self, batch: Batch, kv_cache: KvCache | None, inputs: Inputs) -> None:
        self._kv_cache, self._new_slots = kv_cache, inputs.add(batch.kv_slots.astype(np.int64))
        decoding = (batch.queries == 1) & (kv_cache is not None)
        self._parts: list[OneSequence | _Decodes] = [
            OneSequence(batch, sequence, kv_cache, inputs) for sequence in np.flatnonzero(~decoding).tolist()
        ]
        if kv_cache and decoding.any():
            self._parts.append(_Decodes(batch, np.flatnonzero(decoding), kv_cache.page_tokens, inputs))

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        if self._kv_cache:
            keys, values = self._kv_cache.layers[layer]
            k, v = keys.index_copy_(0, self._new_slots, k), values.index_copy_(0, self._new_slots, v)
        out = q.new_empty(q.shape)
        for part in self._parts:
            part.attend(layer, q, k, v, out, scale, window)
        return out


class OneSequence:
    """The plain form. k and v are the KV cache's layer, or without one the step's own rows."""

    def __init__(
        self,
        batch: Batch,
        sequence: int,
        kv_cache: KvCache | None,
        inputs: Inputs,
        prefix: Tensor | None = None,
    ) -> None:
        """`prefix` is an encoder's tuned one: [layers, 2, virtual tokens, key heads, size]."""
        self._rows = slice(*batch.query_starts[sequence : sequence + 2].tolist())
        self._causal, self._prefix, self._device = kv_cache is not None, prefix, inputs.device
        self._slots = inputs.add(slots_of(batch, sequence, kv_cache.page_tokens)) if kv_cache else None
        queries = self._rows.stop - self._rows.start
        self._keys = int(batch.lengths[sequence]) if kv_cache or prefix is not None else queries
        self._past = self._keys - queries
        self._masks: dict[int, Tensor | None] = {}

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, window: int
    ) -> None:
        if window not in self._masks:
            # SDPA's own causal mask assumes no past.
            needed = 0 < window < self._keys or (self._causal and self._past)
            self._masks[window] = self._visible(window) if needed else None
        mask = self._masks[window]
        q, k, v = (x[None] for x in self._own(layer, q, k, v))
        out[self._rows] = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self._causal and mask is None, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)

    def weights(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        """[heads, queries, keys]."""
        q, k, _ = self._own(layer, q, k, v)
        scores = q.float() @ k.float().repeat_interleave(len(q) // len(k), dim=0).mT * scale
        return scores.masked_fill(~self._visible(window), -torch.inf).softmax(-1)

    def _own(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """This sequence's queries, keys and values, each as [heads, tokens, size]."""
        k, v = (x[self._rows] if self._slots is None else x.index_select(0, self._slots) for x in (k, v))
        if (prefix := self._prefix) is not None:
            k, v = torch.cat([prefix[layer, 0], k]), torch.cat([prefix[layer, 1], v])
        return [x.transpose(0, 1) for x in (q[self._rows], k, v)]

    def _visible(self, window: int) -> Tensor:
        positions = torch.arange(self._keys, device=self._device)
        distance = positions[self._past :, None] - positions
        near = distance.abs() < (window or self._keys)
        return near & (distance >= 0) if self._causal else near


class _Decodes:
    """All the sequences that have one query at once, their keys gathered and padded."""

    def __init__(self, batch: Batch, sequences: np.ndarray, page_tokens: int, inputs: Inputs) -> None:
        lengths = batch.lengths[sequences]
        # Padding repeats the sequence's own keys: a masked NaN of a neighbour's would still spread.
        slots = [np.resize(slots_of(batch, sequence, page_tokens), lengths.max()) for sequence in sequences]
        self._slots, self._rows = (
            inputs.add(np.stack(slots)),
            inputs.add(batch.query_starts[sequences].astype(np.int64)),
        )
        self._distance = inputs.add(lengths[:, None] - 1 - np.arange(lengths.max()))[:, None, None]
        self._masks: dict[int, Tensor] = {}

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, window: int
    ) -> None:
        if window not in self._masks:
            self._masks[window] = (self._distance >= 0) & (self._distance < (window or self._slots.shape[1]))
        k, v = k[self._slots].transpose(1, 2), v[self._slots].transpose(1, 2)
        q = q[self._rows].unflatten(1, (k.shape[1], -1))  # Heads that share a key head act as its queries.
        result = F.scaled_dot_product_attention(q, k, v, self._masks[window], scale=scale)
        out.index_copy_(0, self._rows, result.flatten(1, 2))

"""Attention over a packed row of sequences, with a decoder's earlier keys and values in a paged pool."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import varlen
from transformers import AttentionInterface

from loramux.engine.kernels import Kernels, Struct
from loramux.engine.layers.backend import Backend

IMPLEMENTATION = "loramux_packed"
# Past this many queries in a sequence, SDPA's blocked products beat the kernel's dot products.
KERNEL_MAX_QUERIES = 48
_HARMLESS_KEYWORDS = frozenset({"dropout", "position_ids", "use_cache", "deterministic", "return_dict"})


@dataclass
class Watch:
    """Asks for one layer's attention weights."""

    layer: int
    head: int | None  # None is the mean of the heads
    weights: Tensor = field(init=False)  # [queries, keys], once the layer has run


class Span(NamedTuple):
    """One sequence's part of the packed row."""

    start: int
    queries: int
    past: int = 0  # keys before the first query
    pages: Sequence[int] = ()  # a decoder's
    prefix: Tensor | None = None  # an encoder's tuned prefix: [layers, 2, past, key heads, size]
    watch: Watch | None = None


class KvStore:
    def __init__(self, shape: tuple[int, int, int], pages: int, page_tokens: int, backend: Backend) -> None:
        layers, key_heads, size = shape
        # On the CPU, memory that is never written is never taken from the system.
        allocate = torch.empty if backend.device.type == "cpu" else torch.zeros
        self.tensor = allocate(
            (layers, 2, pages * page_tokens, key_heads, size), device=backend.device, dtype=backend.dtype
        )
        self.layers = [(layer[0], layer[1]) for layer in self.tensor]
        self.page_tokens = page_tokens

    def slots(self, pages: Sequence[int], tokens: int) -> np.ndarray:
        return (np.asarray(pages)[:, None] * self.page_tokens + np.arange(self.page_tokens)).ravel()[:tokens]


class _Group(Protocol):
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, window: int
    ) -> None:
        """Writes its sequences' rows of `out`. q and out are [tokens, heads, size]; k and v are [slots, key
        heads, size]. A query sees keys fewer than `window` positions away, or all if that is 0."""


class PackedAttention:
    """One step's attention, planned once and run by every layer. It is causal if there is a `store`."""

    def __init__(self, spans: Sequence[Span], store: KvStore | None, backend: Backend) -> None:
        self._store = store
        causal = store is not None
        if store:
            slots = [store.slots(span.pages, span.past + span.queries) for span in spans]
            self.new_slots = backend.integers(
                np.concatenate([s[p.past :] for s, p in zip(slots, spans, strict=True)])
            )
        else:
            slots = [np.arange(span.start, span.start + span.queries) for span in spans]

        self._layers_run = 0  # ALBERT runs one layer many times, so a layer's own index will not do.
        self._watched = [
            (span.watch, _OneSequence(span, keys, causal, backend))
            for span, keys in zip(spans, slots, strict=True)
            if span.watch
        ]
        self._groups: list[_Group] = []
        if backend.varlen and all(span.prefix is None for span in spans):
            self._groups.append(_Varlen(spans, store, backend))
            return
        limit = KERNEL_MAX_QUERIES if backend.kernels else int(causal)
        short = []
        for span, keys in zip(spans, slots, strict=True):
            if span.queries <= limit and span.prefix is None:
                short.append((span, keys))
            else:
                self._groups.append(_OneSequence(span, keys, causal, backend))
        if short:
            kernels = backend.kernels
            self._groups.append(
                _Kernel(short, causal, kernels) if kernels else _SingleQueries(short, backend)
            )

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        if self._store:
            keys, values = self._store.layers[layer]
            k, v = keys.index_copy_(0, self.new_slots, k), values.index_copy_(0, self.new_slots, v)
        for watch, sequence in self._watched:
            if watch.layer == self._layers_run:
                weights = sequence.weights(layer, q, k, v, scale, window)
                watch.weights = weights.mean(0) if watch.head is None else weights[watch.head]
        self._layers_run += 1
        out = q.new_empty(q.shape)
        for group in self._groups:
            group.attend(layer, q, k, v, out, scale, window)
        return out

    def kernel_keys(self) -> Struct | None:
        """The step's keys with no window, if the kernel alone attends for all of it."""
        first, *others = self._groups
        return first.keys(0) if isinstance(first, _Kernel) and not others and not self._watched else None


class _OneSequence:
    """SDPA on one sequence: the plain form that the others must match."""

    def __init__(self, span: Span, slots: np.ndarray, causal: bool, backend: Backend) -> None:
        self._span, self._causal, self._device = span, causal, backend.device
        self._rows = slice(span.start, span.start + span.queries)
        self._slots = backend.integers(slots) if causal else None
        self._masks: dict[int, Tensor | None] = {}

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, window: int
    ) -> None:
        if window not in self._masks:
            keys = self._span.past + self._span.queries
            # SDPA's own causal mask assumes no past.
            needed = 0 < window < keys or (self._causal and self._span.past)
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
        if (prefix := self._span.prefix) is not None:
            k, v = torch.cat([prefix[layer, 0], k]), torch.cat([prefix[layer, 1], v])
        return [x.transpose(0, 1) for x in (q[self._rows], k, v)]

    def _visible(self, window: int) -> Tensor:
        past, keys = self._span.past, self._span.past + self._span.queries
        positions = torch.arange(keys, device=self._device)
        distance = positions[past:, None] - positions
        near = distance.abs() < (window or keys)
        return near & (distance >= 0) if self._causal else near


class _SingleQueries:
    """SDPA on all decoding sequences at once, their keys gathered and padded."""

    def __init__(self, members: list[tuple[Span, np.ndarray]], backend: Backend) -> None:
        lengths = np.array([len(slots) for _, slots in members])
        # Padding repeats the sequence's own keys: a masked NaN of a neighbour's would still spread.
        self._slots = backend.integers(np.stack([np.resize(slots, lengths.max()) for _, slots in members]))
        self._rows = backend.integers([span.start for span, _ in members])
        self._distance = backend.integers(lengths[:, None] - 1 - np.arange(lengths.max()))[:, None, None]
        self._masks = {0: self._distance >= 0}

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, window: int
    ) -> None:
        if window not in self._masks:
            self._masks[window] = self._masks[0] & (self._distance < window)
        k, v = k[self._slots].transpose(1, 2), v[self._slots].transpose(1, 2)
        q = q[self._rows].unflatten(1, (k.shape[1], -1))  # Heads that share a key head act as its queries.
        result = F.scaled_dot_product_attention(q, k, v, self._masks[window], scale=scale)
        out.index_copy_(0, self._rows, result.flatten(1, 2))


class _Kernel:
    """On kernels/attention.h."""

    def __init__(self, members: list[tuple[Span, np.ndarray]], causal: bool, kernels: Kernels) -> None:
        self._attend, self._causal = kernels.attend, causal
        starts, queries, pasts = np.array([span[:3] for span, _ in members]).T
        self._slots = np.concatenate([slots for _, slots in members])
        within = np.arange(queries.sum()) - np.repeat(queries.cumsum() - queries, queries)
        self._rows = np.repeat(starts, queries) + within
        # For each query, as indices into the slots: its sequence's keys, and its own.
        self._end = np.repeat((pasts + queries).cumsum(), queries)
        self._begin = self._end - np.repeat(pasts + queries, queries)
        self._own = self._begin + np.repeat(pasts, queries) + within
        self._structs: dict[int, Struct] = {}

    def keys(self, window: int) -> Struct:
        if window not in self._structs:
            reach = window or len(self._slots)
            begin = np.maximum(self._begin, self._own - reach + 1)
            end = self._own + 1 if self._causal else np.minimum(self._end, self._own + reach)
            self._structs[window] = Struct(
                len(begin), *map(torch.from_numpy, (self._rows, begin, end, self._slots))
            )
        return self._structs[window]

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, window: int
    ) -> None:
        _, heads, size = q.shape
        q, k, v = (x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q, k, v))
        self._attend(
            self.keys(window).address,
            *(q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()),
            *(heads, k.shape[1], size),
            *(q.stride(0), k.stride(0), v.stride(0)),
            scale,
        )


class _Varlen:
    """On torch's flash kernel: 16-bit types, Ampere or newer, and pages in multiples of 256 tokens."""

    def __init__(self, spans: Sequence[Span], store: KvStore | None, backend: Backend) -> None:
        queries = [span.queries for span in spans]
        keys = [span.past + span.queries for span in spans]
        self._store, self._longest = store, (max(queries), max(keys))
        self._edges = [backend.integers(np.cumsum([0, *counts])).int() for counts in (queries, keys)]
        self._paging: dict[str, Any] = {}
        if store:
            width = max(len(span.pages) for span in spans)
            table = np.stack([np.resize(span.pages, width) for span in spans])
            self._paging = {
                "block_table": backend.integers(table).int(),
                "seqused_k": backend.integers(keys).int(),
            }

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, window: int
    ) -> None:
        grouped = q.shape[1] != k.shape[1]
        if self._store:
            k, v = (x.unflatten(0, (-1, self._store.page_tokens)) for x in (k, v))
        sides = (window - 1, 0 if self._store else window - 1)  # -1 is unbounded
        result = varlen.varlen_attn(
            q, k, v, self._edges[0], self._edges[1], *self._longest,
            scale=scale, window_size=sides, enable_gqa=grouped, **self._paging,
        )  # fmt: skip
        assert isinstance(result, Tensor)
        out.copy_(result)


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed: PackedAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers calls this with [1, heads, tokens, size], and expects [1, tokens, heads, size]."""
    unknown = [name for name in others.keys() - _HARMLESS_KEYWORDS if others[name] not in (None, False)]
    if unknown or attention_mask is not None:
        raise NotImplementedError(f"Packed attention does not support {unknown or 'a mask'}.")
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return packed(getattr(module, "layer_idx", None) or 0, q, k, v, scale, sliding_window or 0)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)

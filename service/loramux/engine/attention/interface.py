"""The attention function that a packed family's own layers call."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch
from loramux.engine.kernels.twins import Kernels
from loramux.engine.kernels.twins.attention import OneSequence

IMPLEMENTATION = "loramux_packed"
_HARMLESS_KEYWORDS = frozenset({"dropout", "position_ids", "use_cache", "deterministic", "return_dict"})


class PackedAttention:
    """The back end's attention, and what no back end does: an encoder's tuned prefix, and attention's weights."""

    def __init__(
        self,
        batch: Batch,
        kv_cache: KvCache | None,
        kernels: Kernels,
        prefixes: dict[int, Tensor],
        watches: dict[int, tuple[int, int | None]],
    ) -> None:
        """Both are by sequence. A watch is a layer, and a head or None for the mean of the heads."""
        self._attention, self._kv_cache = kernels.attention(batch, kv_cache), kv_cache
        self._prefixed, self._watches = list(prefixes), watches
        self._plain = {
            sequence: OneSequence(batch, sequence, kv_cache, kernels.inputs, prefixes.get(sequence))
            for sequence in prefixes.keys() | watches.keys()
        }
        self._layers_run = 0  # ALBERT runs one layer many times, so a layer's own index will not do.
        self.weights: dict[int, Tensor] = {}  # [queries, keys] for each watch, once its layer has run

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
        out = self._attention(layer, q, k, v, scale, window)
        if self._kv_cache:
            k, v = self._kv_cache.layers[layer]
        for sequence in self._prefixed:
            self._plain[sequence].attend(layer, q, k, v, out, scale, window)
        for sequence, (watched, head) in self._watches.items():
            if watched == self._layers_run:
                weights = self._plain[sequence].weights(layer, q, k, v, scale, window)
                self.weights[sequence] = weights.mean(0) if head is None else weights[head]
        self._layers_run += 1
        return out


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

"""The keys and values of a padded batch, whose rows can leave, fork and join between steps."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from loramux.engine.transfer import Inputs


@dataclass
class PaddedCache:
    mask: np.ndarray  # [rows, columns]: False on padding. It stays on the host, so reading it never waits.
    cache: Any = field(default_factory=DynamicCache)  # each layer's are [rows, heads, columns, size]

    @classmethod
    def starting_with(cls, prefix: Tensor | None, rows: int, config: Any) -> "PaddedCache":
        """`prefix` is as `Adapter.prefix`."""
        own = cls(np.ones((rows, 0 if prefix is None else prefix.shape[2]), dtype=bool))
        if not config.is_encoder_decoder and any(
            map(_states, (by_layer := DynamicCache(config=config)).layers)
        ):
            own.cache = by_layer  # Otherwise every layer keeps all its columns, even with a sliding window.
        for index, layer in enumerate(() if prefix is None else prefix):
            keys, values = layer.transpose(1, 2)[:, None].expand(-1, rows, -1, -1, -1)
            own.cache.update(keys, values, index)
        return own

    def select(self, rows: list[int], inputs: Inputs) -> None:
        """Keeps these rows, which may repeat, and the columns that they use."""
        used = np.flatnonzero(self.mask[rows].any(0))
        columns = slice(used[0], used[-1] + 1)
        self.mask = self.mask[rows, columns]
        index = inputs.integers(rows)
        for layer in self.cache.layers:
            if _has_keys(layer):
                layer.keys, layer.values = (
                    x[:, :, columns].index_select(0, index) for x in (layer.keys, layer.values)
                )
            for states in _states(layer):
                states |= {at: x.index_select(0, index) for at, x in states.items() if x is not None}

    def join(self, other: "PaddedCache") -> None:
        """Padding goes on the left, so that each row's next token directly follows its last."""
        width = max(self.mask.shape[1], other.mask.shape[1])
        self.mask = np.concatenate(
            [np.pad(m, ((0, 0), (width - m.shape[1], 0))) for m in (self.mask, other.mask)]
        )
        for mine, theirs in zip(self.cache.layers, other.cache.layers, strict=True):
            if _has_keys(mine):
                mine.keys, mine.values = (
                    torch.cat([F.pad(x, (0, 0, width - x.shape[2], 0)) for x in pair])
                    for pair in ((mine.keys, theirs.keys), (mine.values, theirs.values))
                )
            for states, others in zip(_states(mine), _states(theirs), strict=True):
                states |= {at: torch.cat([x, others[at]]) for at, x in states.items() if x is not None}


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _states(layer: Any) -> list[dict[int, Any]]:
    """What a hybrid decoder's convolutions and linear attention keep. Each tensor is [rows, ...], with no columns."""
    return [layer.conv_states, layer.recurrent_states] if hasattr(layer, "conv_states") else []

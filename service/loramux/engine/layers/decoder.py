"""A Llama-like decoder's layers in one call, on kernels/decoder.h.

A step of a few tokens spends more time in transformers' calls than in arithmetic. The model's own layers remain
the twin that tests hold this against, and they run every step that this cannot.
"""

from typing import Any

import torch
from torch import Tensor

from loramux.engine.kernels import Kernels, Struct
from loramux.engine.layers.attention import KvStore, PackedAttention
from loramux.engine.layers.int8 import KernelInt8
from loramux.engine.layers.low_rank import KernelLowRank, LowRankBatch

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class FusedDecoder:
    def __init__(self, model: Any, kernels: Kernels) -> None:
        self._model, self._run = model, kernels.run_decoder
        self._layers: tuple[KvStore, Struct] | None = None

    @staticmethod
    def fits(model: Any) -> bool:
        config = model.config
        return (
            config.model_type in _FAMILIES
            and config.hidden_act == "silu"
            and not getattr(config, "sliding_window", None)
            and 2 * len(model.rotary_emb.inv_freq) == model.layers[0].self_attn.head_dim
            and all(isinstance(p.matrix, KernelInt8) for layer in model.layers for p in _projections(layer))
        )

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        attention: PackedAttention,
        store: KvStore,
        low_rank: LowRankBatch | None,
    ) -> Tensor | None:
        """x is [1, tokens, hidden], and is overwritten. None if the step's attention needs more than the kernel."""
        if (keys := attention.kernel_keys()) is None:
            return None
        assert low_rank is None or isinstance(low_rank, KernelLowRank)
        assert x.is_contiguous() and x.dtype is torch.float32
        if self._layers is None or self._layers[0] is not store:
            self._layers = store, self._describe_layers(store)
        model, first = self._model, self._model.layers[0].self_attn
        step = Struct(
            x.shape[1], first.head_dim, *model.rotary_emb(x, positions), attention.new_slots, keys.address,
            low_rank.struct.address if low_rank else 0,
        )  # fmt: skip
        layers, epsilon = self._layers[1].address, model.config.rms_norm_eps
        if self._run(layers, len(model.layers), step.address, x.data_ptr(), epsilon, first.scaling):
            raise MemoryError
        return model.norm(x)

    def _describe_layers(self, store: KvStore) -> Struct:
        fields: list[Any] = []
        for layer, keys_and_values in zip(self._model.layers, store.layers, strict=True):
            attention = layer.self_attn
            fields += layer.input_layernorm.weight, layer.post_attention_layernorm.weight
            fields += (
                (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else (0, 0)
            )
            fields += keys_and_values
            for projection in _projections(layer):
                fields += projection.matrix.struct.address, projection.index
        return Struct(*fields)


def _projections(layer: Any) -> tuple[Any, ...]:
    attention, mlp = layer.self_attn, layer.mlp
    return (
        attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj,
        mlp.gate_proj, mlp.up_proj, mlp.down_proj,
    )  # fmt: skip

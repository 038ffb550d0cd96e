"""Where each encoder-decoder keeps its parts, so that a back end can run its blocks fused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from loramux.engine.kernels.stack import Activation, Block, CrossAttention, Stack
from loramux.engine.models.blocks import ACTIVATIONS, describe_each

_ACTIVATIONS = ACTIVATIONS | {"relu": Activation.RELU, "swish": Activation.SILU}


class Half(NamedTuple):
    """An encoder or a decoder."""

    embed: Callable[[Tensor, Tensor], Tensor]  # ids and positions, [tokens], to the first block's input
    stack: Stack


def describe(model: Any) -> tuple[Half, Half] | None:
    """None if a `Stack` cannot say how this model computes."""
    config = model.config
    describer, activation = _FAMILIES.get(config.model_type, (None, ""))
    if describer is None or getattr(config, activation) not in _ACTIVATIONS:
        return None
    encoder, decoder = (
        describer(half, _ACTIVATIONS[getattr(config, activation)]) for half in (model.encoder, model.decoder)
    )
    return encoder, decoder


def _t5(half: Any, activation: Activation) -> Half:
    blocks, config = [], half.config
    for block in half.block:
        own, *across, last = block.layer
        attention, mlp = own.SelfAttention, last.DenseReluDense
        cross = None
        for layer in across:
            source = layer.EncDecAttention
            cross = CrossAttention(*describe_each(layer.layer_norm, source.q, source.k, source.v, source.o))
        blocks.append(
            Block(
                attention_norm=own.layer_norm.describe(),
                qkv=describe_each(attention.q, attention.k, attention.v),
                scale=1.0,
                out=attention.o.describe(),
                cross=cross,
                mlp_norm=last.layer_norm.describe(),
                up=describe_each(mlp.wi_0, mlp.wi_1) if config.is_gated_act else describe_each(mlp.wi),
                down=mlp.wo.describe(),
            )
        )
    # Every distance from `reach` on shares one bucket.
    reach = config.relative_attention_max_distance
    bias = half.block[0].layer[0].SelfAttention.compute_bias(reach + 1, 2 * reach + 1)[0, :, reach]
    stack = Stack(
        blocks=blocks, heads=config.num_heads, key_heads=config.num_heads, head_size=config.d_kv, activation=activation,
        gated=config.is_gated_act, causal=config.is_decoder, final_norm=half.final_layer_norm.describe(),
        position_bias=bias.float().contiguous(),
    )  # fmt: skip
    return Half(lambda ids, _: half.embed_tokens(ids), stack)


def _bart(half: Any, activation: Activation) -> Half:
    blocks, is_decoder = [], hasattr(half.layers[0], "encoder_attn")
    for layer in half.layers:
        attention, cross = layer.self_attn, None
        if is_decoder:
            source = layer.encoder_attn
            projections = source.q_proj, source.k_proj, source.v_proj, source.out_proj
            cross = CrossAttention(*describe_each(layer.encoder_attn_layer_norm, *projections))
        blocks.append(
            Block(
                attention_norm=layer.self_attn_layer_norm.describe(),
                qkv=describe_each(attention.q_proj, attention.k_proj, attention.v_proj),
                scale=attention.scaling,
                out=attention.out_proj.describe(),
                cross=cross,
                mlp_norm=layer.final_layer_norm.describe(),
                up=describe_each(layer.fc1),
                down=layer.fc2.describe(),
            )
        )
    stack = Stack(
        blocks=blocks, heads=attention.num_heads, key_heads=attention.num_heads, head_size=attention.head_dim,
        activation=activation, causal=is_decoder,
        final_norm=half.layer_norm.describe() if hasattr(half, "layer_norm") else None,  # mBART's
    )  # fmt: skip

    def embed(ids: Tensor, positions: Tensor) -> Tensor:
        table = half.embed_positions
        x = half.embed_tokens(ids) * getattr(half, "embed_scale", 1)  # The others' tables scale themselves.
        x = x + table.weight[positions + getattr(table, "offset", 0)]
        return half.layernorm_embedding(x) if hasattr(half, "layernorm_embedding") else x

    return Half(embed, stack)


# For each family, its describer and the setting that names its activation.
_FAMILIES: dict[str, tuple[Callable[[Any, Activation], Half] | None, str]] = {
    **dict.fromkeys(("t5", "mt5"), (_t5, "dense_act_fn")),
    **dict.fromkeys(("bart", "mbart", "marian"), (_bart, "activation_function")),
}

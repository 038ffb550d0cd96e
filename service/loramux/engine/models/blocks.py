"""Where each packed family keeps its parts, so that a back end can run its blocks fused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from loramux.engine.kernels.stack import Activation, Block, Rotary, Stack
from loramux.engine.models.families import kv_shape_of
from loramux.engine.parallel.group import Group

ACTIVATIONS = {
    "silu": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


class Parts(NamedTuple):
    # The tokens' embeddings, [1, tokens, size], and the model's other inputs, to the first block's input.
    embed: Callable[[Tensor, dict[str, Tensor]], Tensor]
    stack: Stack


def describe(model: Any, group: Group) -> Parts | None:
    """None if the model has a setting that a `Stack` cannot say."""
    config = model.config
    describer, activation = _FAMILIES[config.model_type]
    if getattr(config, "is_decoder", False) or getattr(config, activation) not in ACTIVATIONS:
        return None
    _, key_heads, size = kv_shape_of(config)
    parts = describer(
        model, heads=config.num_attention_heads // group.size, key_heads=key_heads // group.size, head_size=size,
        activation=ACTIVATIONS[getattr(config, activation)], all_reduce=group.all_reduce if group.size > 1 else None,
    )  # fmt: skip
    rotates_part = any(
        block.rotary and 2 * len(block.rotary.frequencies) != size for block in parts.stack.blocks
    )
    return None if rotates_part else parts


def describe_each(*layers: Any) -> tuple[Any, ...]:
    return tuple(layer.describe() for layer in layers)


def _llama(model: Any, **common: Any) -> Parts:
    rotary = Rotary(model.rotary_emb.inv_freq.float(), model.rotary_emb.attention_scaling)
    usual_window = model.config.sliding_window if model.config.model_type == "mistral" else None
    blocks = []
    for layer in model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        block = Block(
            attention_norm=layer.input_layernorm.describe(),
            qkv=describe_each(attention.q_proj, attention.k_proj, attention.v_proj),
            head_norms=describe_each(attention.q_norm, attention.k_norm)
            if hasattr(attention, "q_norm")
            else (),
            rotary=rotary,
            scale=attention.scaling,
            window=getattr(attention, "sliding_window", usual_window) or 0,
            out=attention.o_proj.describe(),
            mlp_norm=layer.post_attention_layernorm.describe(),
            up=describe_each(mlp.gate_proj, mlp.up_proj),
            down=mlp.down_proj.describe(),
        )
        blocks.append(block)
    stack = Stack(blocks=blocks, gated=True, causal=True, final_norm=model.norm.describe(), **common)
    return Parts(lambda x, _: x, stack)


def _gpt2(model: Any, **common: Any) -> Parts:
    blocks = [
        Block(
            attention_norm=layer.ln_1.describe(),
            qkv=describe_each(layer.attn.c_attn),
            scale=layer.attn.scaling,
            out=layer.attn.c_proj.describe(),
            mlp_norm=layer.ln_2.describe(),
            up=describe_each(layer.mlp.c_fc),
            down=layer.mlp.c_proj.describe(),
        )
        for layer in model.h
    ]
    stack = Stack(blocks=blocks, causal=True, final_norm=model.ln_f.describe(), **common)
    return Parts(lambda x, inputs: x + model.wpe(inputs["position_ids"]), stack)


def _modernbert(model: Any, **common: Any) -> Parts:
    blocks: list[Block] = []
    for layer in model.layers:
        frequencies, factor = (
            getattr(model.rotary_emb, f"{layer.attention_type}_{name}")
            for name in ("inv_freq", "attention_scaling")
        )
        block = Block(
            attention_norm=layer.attn_norm.describe() if blocks else None,
            qkv=describe_each(layer.attn.Wqkv),
            rotary=Rotary(frequencies.float(), factor),
            scale=layer.attn.head_dim**-0.5,
            window=layer.attn.sliding_window or 0,
            out=layer.attn.Wo.describe(),
            mlp_norm=layer.mlp_norm.describe(),
            up=describe_each(layer.mlp.Wi),
            down=layer.mlp.Wo.describe(),
        )
        blocks.append(block)
    stack = Stack(blocks=blocks, gated=True, causal=False, final_norm=model.final_norm.describe(), **common)
    return Parts(lambda x, _: model.embeddings(inputs_embeds=x), stack)


def _bert(model: Any, **common: Any) -> Parts:
    layers = [
        (one.attention.self.query, one.attention.self.key, one.attention.self.value, one.attention.output.dense,
         one.attention.output.LayerNorm, one.intermediate.dense, one.output.dense, one.output.LayerNorm)
        for one in model.encoder.layer
    ]  # fmt: skip
    return _post_norm_encoder(model, layers, common)


def _distilbert(model: Any, **common: Any) -> Parts:
    layers = [
        (one.attention.q_lin, one.attention.k_lin, one.attention.v_lin, one.attention.out_lin,
         one.sa_layer_norm, one.ffn.lin1, one.ffn.lin2, one.output_layer_norm)
        for one in model.transformer.layer
    ]  # fmt: skip
    return _post_norm_encoder(model, layers, common)


def _albert(model: Any, **common: Any) -> Parts:
    depth, groups = model.config.num_hidden_layers, model.encoder.albert_layer_groups
    layers = [
        (one.attention.query, one.attention.key, one.attention.value, one.attention.dense,
         one.attention.LayerNorm, one.ffn, one.ffn_output, one.full_layer_layer_norm)
        for index in range(depth)
        for one in groups[int(index / (depth / len(groups)))].albert_layers
    ]  # fmt: skip
    embed, stack = _post_norm_encoder(model, layers, common)
    return Parts(lambda x, inputs: model.encoder.embedding_hidden_mapping_in(embed(x, inputs)), stack)


def _post_norm_encoder(model: Any, layers: list[tuple[Any, ...]], common: dict[str, Any]) -> Parts:
    scale = common["head_size"] ** -0.5
    blocks = [
        Block(
            qkv=(q, k, v), scale=scale, out=out, attention_norm=norm, up=(up,), down=down, mlp_norm=mlp_norm
        )
        for q, k, v, out, norm, up, down, mlp_norm in (describe_each(*layer) for layer in layers)
    ]
    stack = Stack(blocks=blocks, causal=False, **common)
    return Parts(lambda x, inputs: model.embeddings(input_ids=None, inputs_embeds=x, **inputs), stack)


# For each packed family, its describer and the setting that names its activation.
_FAMILIES: dict[str, tuple[Callable[..., Parts], str]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), (_bert, "hidden_act")),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), (_llama, "hidden_act")),
    "distilbert": (_distilbert, "activation"),
    "albert": (_albert, "hidden_act"),
    "modernbert": (_modernbert, "hidden_activation"),
    "gpt2": (_gpt2, "activation_function"),
}
# A short check cannot see a limit that a family puts only in its attention mask, so the list is closed.
PACKED_FAMILIES = frozenset(_FAMILIES)

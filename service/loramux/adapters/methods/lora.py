"""LoRA, with rsLoRA's scaling and DoRA's magnitudes as options."""

import math

from loramux.adapters.classifier import RESTORING_HEADS
from loramux.adapters.draft import Draft
from loramux.errors import InvalidAdapter

SETTINGS = {
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "init_lora_weights",
    # Training only, or defaults of options that are off:
    "lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config",
    "astra_config", "lora_ga_config",
}  # fmt: skip
# The other initializations move part of the base's weights into the adapter.
_BASE_KEEPING_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read(draft: Draft) -> None:
    refuse_changed_base(draft)
    config = draft.config
    for name in draft.having("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B"):
        embedding = draft.linear(name, embedding_too=True).kind == "embedding"
        roles = matrix_roles(embedding)
        inputs, outputs = draft.sizes(name)
        down = draft.take(name, roles[0], None, inputs)
        rank = len(down)
        draft.check_rank(name, rank)
        stated = config.number_for(draft.saved_names[name], "rank_pattern", "r", 8)
        if stated != rank:
            raise InvalidAdapter(
                f"{name} has rank {rank}, but adapter_config.json says {stated:g}, so its scale is unknown."
            )
        scale = scaling(draft, name, rank)
        override = draft.overrides[name]
        override.down, override.up = down, draft.take(name, roles[1], outputs, rank).T * scale
        if config.get("lora_bias", bool) and draft.has(name, "lora_B.bias"):
            override.shift = draft.take(name, "lora_B.bias", outputs) * scale
        if config.get("use_dora", bool):
            _rescale_to_magnitude(draft, name)


def matrix_roles(embedding: bool) -> tuple[str, str]:
    return ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A.weight", "lora_B.weight")


def scaling(draft: Draft, name: str, rank: int) -> float:
    alpha = draft.config.number_for(draft.saved_names[name], "alpha_pattern", "lora_alpha", 8)
    return alpha / (math.sqrt(rank) if draft.config.get("use_rslora", bool) else rank)


def refuse_changed_base(draft: Draft) -> None:
    init = draft.config.get("init_lora_weights", (bool, str), True)
    if (init.lower() if isinstance(init, str) else init) not in _BASE_KEEPING_INITS:
        how = (
            "Train on the unchanged base instead, or serve the LoftQ checkpoint as a base and set "
            "`init_lora_weights` to true."
            if init == "loftq"
            else "Convert it to plain LoRA with "
            "`model.save_pretrained(CONVERTED, path_initial_model_for_weight_conversion=UNTRAINED)`, where "
            f"UNTRAINED is the adapter as saved before training. {RESTORING_HEADS}"
        )
        raise InvalidAdapter(
            f"With `init_lora_weights` {init[:40]!r}, the adapter needs a changed base. {how}"
        )


def _rescale_to_magnitude(draft: Draft, name: str) -> None:
    """DoRA gives each row of W + BA a trained length. The layer's bias is not rescaled."""
    override, layer = draft.overrides[name], draft.layers[name]
    assert override.down is not None and override.up is not None
    weight = draft.parameter(name, "weight")
    lengths = ((weight.T if layer.kind == "embedding" else weight) + override.up.T @ override.down).norm(
        dim=1
    )
    override.out_scale = draft.take(name, "lora_magnitude_vector", len(lengths)) / lengths
    if override.shift is not None:
        override.shift = override.shift * override.out_scale
    if "bias" in layer.shapes:
        unscaled = draft.parameter(name, "bias") * (1 - override.out_scale)
        override.shift = unscaled if override.shift is None else override.shift + unscaled

"""The library's LoRA and IA3, which become the same terms as PEFT's."""

from collections.abc import Iterator

import torch

from loramux.adapters.adapterhub.families import Family
from loramux.adapters.adapterhub.settings import Settings
from loramux.adapters.draft import NO_LAYER, Draft

HONOURED = {
    "architecture", "selfattn_lora", "intermediate_lora", "output_lora", "attn_matrices", "leave_out", "r", "alpha",
    "composition_mode",
}  # fmt: skip
HARMLESS = {"dropout", "init_weights", "init_weights_seed", "dtype"}
REFUSED = {
    "use_gating": "gating, as in UniPELT",
    "use_dora": "AdapterHub's DoRA",
    "vera_d": "VeRA",
    "vera_b": "VeRA",
}


def read_lora(draft: Draft, family: Family, settings: Settings, name: str) -> str:
    """Returns the method's name."""
    settings.check(HONOURED | HARMLESS, REFUSED)
    mode = settings.get("composition_mode", str, default="add")
    if mode not in ("add", "scale"):
        raise settings.invalid("composition_mode")
    rank, alpha = settings.get("r", int, default=8), settings.number("alpha", 8)
    if rank < 1 or (mode == "scale" and rank > 1):
        raise settings.invalid("r")

    for block in settings.blocks(draft.base.config.num_hidden_layers):
        for within, adapted in _targets(family, settings):
            path = f"{family.blocks}.{block}.{within}"
            layer, tensor = draft.base.prefix + path, f"{path}.loras.{name}.lora_"
            inputs, outputs = draft.sizes(layer)
            parts, size = sum(adapted), outputs // len(adapted)
            columns = torch.tensor(adapted).repeat_interleave(size)
            draft.check_rank(layer, parts * rank)
            up, override = draft.take(NO_LAYER, f"{tensor}B", parts * size, rank), draft.overrides[layer]
            if mode == "scale":
                override.out_scale = torch.ones(outputs).masked_scatter(columns, up) * alpha
                continue
            # Each adapted part has `rank` rows of A to itself.
            override.down = draft.take(NO_LAYER, f"{tensor}A", parts * rank, inputs)
            override.up = torch.zeros(parts * rank, outputs)
            override.up[:, columns] = torch.block_diag(*up.split(size)).T * (alpha / rank)
    return "LORA" if mode == "add" else "IA3"


def _targets(family: Family, settings: Settings) -> Iterator[tuple[str, list[bool]]]:
    """Each adapted layer of a block, and which parts of its output are adapted: GPT-2 joins q, k and v."""
    if settings.flag("selfattn_lora", True):
        listed = settings.get("attn_matrices", list, str, default=["q", "v"])
        chosen = [matrix in listed for matrix in "qkv"]
        if len(family.qkv) == 1 and any(chosen):
            yield family.qkv[0], chosen
        elif len(family.qkv) == 3:
            yield from ((layer, [True]) for layer, adapted in zip(family.qkv, chosen, strict=True) if adapted)
    for setting, layer in (("intermediate_lora", family.intermediate), ("output_lora", family.output)):
        if settings.flag(setting):
            yield layer, [True]

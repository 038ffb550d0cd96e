"""AdaLoRA: LoRA with a trained singular value for each rank, some of which training prunes."""

from loramux.adapters.draft import Draft
from loramux.adapters.methods import lora
from loramux.errors import InvalidAdapter

SETTINGS = (lora.SETTINGS - {"use_dora", "lora_bias"}) | {
    "init_r", "target_r", "tinit", "tfinal", "deltaT", "beta1", "beta2", "orth_reg_weight", "total_step",
}  # fmt: skip


def read(draft: Draft) -> None:
    lora.refuse_changed_base(draft)
    alpha, first_rank = draft.config.number("lora_alpha", 8), draft.config.number("init_r", 12)
    if first_rank < 1:
        raise InvalidAdapter("`init_r` in adapter_config.json must be at least 1.")
    for name in draft.having("lora_A", "lora_B", "lora_E"):
        draft.linear(name)
        inputs, outputs = draft.sizes(name)
        down = draft.take(name, "lora_A", None, inputs, may_be_empty=True)
        rank = len(down)
        draft.check_rank(name, rank)
        values = draft.take(name, "lora_E", rank, 1, may_be_empty=True)
        up = draft.take(name, "lora_B", outputs, rank, may_be_empty=True)
        if rank:  # PEFT divides by the rank before pruning.
            scale = (alpha if alpha > 0 else rank) / (first_rank + 1e-5)
            draft.overrides[name].down, draft.overrides[name].up = down, up.T * values * scale

"""A PEFT config for every method and option that is served."""

import peft

from tests.support.models import usual_targets

FEED_FORWARD = {
    "bert": "output.dense",
    "distilbert": "lin2",
    "roberta": "output.dense",
    "gpt2": "c_fc",
    "llama": "down_proj",
}
EMBEDDING = {"gpt2": "wte", "llama": "embed_tokens"}
OUTPUT = {
    "bert": "decoder",
    "distilbert": "vocab_projector",
    "roberta": "decoder",
    "gpt2": "lm_head",
    "llama": "lm_head",
}
NORM = {"distilbert": "sa_layer_norm", "gpt2": "ln_1", "llama": "input_layernorm"}


def configs(family, base, task):
    targets, embedding = usual_targets(base), EMBEDDING.get(family, "word_embeddings")
    classifier = "classification" in task

    def lora(**options):
        return peft.LoraConfig(**({"r": 4, "lora_alpha": 6, "target_modules": targets} | options))

    found = {
        "lora": lora(),
        "rslora": lora(r=9, use_rslora=True),
        "patterns": lora(
            rank_pattern={targets[0]: 7}, alpha_pattern={rf"1\..*{targets[1]}": 20, targets[0]: 2}
        ),
        "regex": lora(target_modules=rf".*\.1\..*{targets[0]}"),
        "bias-lora-only": lora(bias="lora_only"),
        "bias-all": lora(bias="all"),
        "lora-bias": lora(lora_bias=True),
        "dora": lora(use_dora=True),
        "dora-bias": lora(use_dora=True, bias="all"),
        "embedding": lora(target_modules=[embedding, *targets]),
        "embedding-dora": lora(target_modules=[embedding], use_dora=True),
        "saved-embedding": lora(modules_to_save=[embedding]),
        "saved-norm": lora(modules_to_save=[NORM.get(family, "LayerNorm")]),
        "saved-layer": lora(modules_to_save=[FEED_FORWARD[family]]),
        "token-rows": lora(trainable_token_indices=list(range(5, 120))),
        "adalora": peft.AdaLoraConfig(init_r=6, target_r=2, total_step=9, target_modules=targets),
        "ia3": peft.IA3Config(
            target_modules=[*targets, FEED_FORWARD[family]], feedforward_modules=[FEED_FORWARD[family]]
        ),
    }
    if task != "token-classification":  # There PEFT also targets the head, and then fails.
        found["all-linear"] = lora(target_modules="all-linear")
    if not classifier:
        found |= {
            "output": lora(target_modules=[OUTPUT[family], *targets]),
            "saved-output": lora(modules_to_save=[OUTPUT[family]]),
            "both-tables": lora(target_modules=[OUTPUT[family], embedding]),
        }
    if family in ("bert", "roberta"):
        found["dense"] = lora(target_modules=["dense"])
    if task != "fill-mask":  # PEFT has no task type for it.
        found["prompt"] = peft.PromptTuningConfig(
            num_virtual_tokens=19, token_dim=64, num_layers=2, num_attention_heads=4
        )
        if family != "distilbert" and (family, task) != (
            "roberta",
            "text-classification",
        ):  # PEFT fails on these.
            found["prefix"] = peft.PrefixTuningConfig(num_virtual_tokens=19)
            found["prefix-projected"] = peft.PrefixTuningConfig(
                num_virtual_tokens=3, prefix_projection=True, encoder_hidden_size=8
            )
    return found

"""Wraps a base in the adapter that a method trains."""

from typing import Any

import peft
from transformers.pytorch_utils import Conv1D

from loramux.datafiles.examples import LabelledTask
from loramux.errors import InvalidInput, UnsupportedTask
from loramux.training.bases import LoadedBase, block_layers
from loramux.training.houlsby import HoulsbyModel
from loramux.training.settings import TrainingSettings

PEFT_TASK_TYPES: dict[LabelledTask, str | None] = {
    "text-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "fill-mask": None,  # PEFT has none, and records the model's class instead
    "text-generation": "CAUSAL_LM",
    "summarization": "SEQ_2_SEQ_LM",
    "translation": "SEQ_2_SEQ_LM",
}


def with_adapter(base: LoadedBase, settings: TrainingSettings, steps: int) -> Any:
    model = base.model
    if base.untrained and not settings.task.endswith("classification"):
        raise UnsupportedTask(
            f"{settings.base} has no trained weights for {settings.task}: {min(base.untrained)}."
        )
    if settings.uses_virtual_tokens and settings.task == "fill-mask":
        raise UnsupportedTask(f"PEFT has no {settings.method} for fill-mask. Choose another --method.")
    if settings.quantization == "nf4":
        # Recomputing activations saves memory, which is short on a GPU, at a cost in time.
        recompute = model.device.type == "cuda" and settings.method != "prefix-tuning"
        model = peft.prepare_model_for_kbit_training(model, recompute, {"use_reentrant": False})
    if settings.method == "houlsby":
        return HoulsbyModel(model, settings)
    try:
        return peft.get_peft_model(model, _config(base, settings, steps))
    except ValueError as error:
        raise InvalidInput(f"PEFT cannot apply {settings.method} to {settings.base}: {error}") from error


def _config(base: LoadedBase, settings: TrainingSettings, steps: int) -> Any:
    # PEFT saves `classifier` and `score` by itself, but not a random pooler or `pre_classifier`.
    heads = sorted({_head_name(base.model, parameter) for parameter in base.untrained})
    common: dict[str, Any] = {"task_type": PEFT_TASK_TYPES[settings.task], "modules_to_save": heads or None}
    if settings.uses_virtual_tokens:  # PEFT misses DistilBERT's names for these
        common["token_dim"] = base.model.config.hidden_size
        common["num_attention_heads"] = base.model.config.num_attention_heads
        common["num_layers"] = base.model.config.num_hidden_layers
    if settings.method == "prompt-tuning":
        return peft.PromptTuningConfig(
            num_virtual_tokens=settings.virtual_tokens, prompt_tuning_init="SAMPLE_VOCAB", **common
        )
    if settings.method == "prefix-tuning":
        return peft.PrefixTuningConfig(num_virtual_tokens=settings.virtual_tokens, **common)

    layers = _targets(base.model, settings)
    common["target_modules"] = list(layers)
    common["fan_in_fan_out"] = any(isinstance(layer, Conv1D) for layer in layers.values())
    if settings.method == "ia3":
        hidden = base.model.config.hidden_size
        narrowing = [name for name, layer in layers.items() if _input_width(layer) > hidden]
        return peft.IA3Config(feedforward_modules=narrowing, **common)

    common["lora_alpha"] = settings.alpha or 2 * settings.rank
    if settings.method == "adalora":
        return peft.AdaLoraConfig(
            init_r=settings.rank + (settings.rank + 1) // 2,
            target_r=settings.rank,
            total_step=steps,
            tinit=steps // 5,
            tfinal=steps // 4,
            **common,
        )
    return peft.LoraConfig(
        r=settings.rank, use_rslora=settings.method == "rslora", use_dora=settings.method == "dora", **common
    )


def _targets(model: Any, settings: TrainingSettings) -> dict[str, Any]:
    layers = block_layers(model)
    if not settings.targets:
        return layers
    chosen = {}
    for target in settings.targets:
        matches = [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]
        if not matches:
            raise InvalidInput(
                f"{settings.base} has no layer {target!r}. --targets may name {', '.join(layers)}."
            )
        chosen[target] = matches[0]
    return chosen


def _head_name(model: Any, parameter: str) -> str:
    """`bert.pooler.dense.weight` belongs to `pooler`, and `classifier.out_proj.bias` to `classifier`."""
    return parameter.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]


def _input_width(layer: Any) -> int:
    return layer.nx if isinstance(layer, Conv1D) else layer.in_features

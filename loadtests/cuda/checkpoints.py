"""Random checkpoints and adapters."""

from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers

from loadtests.cuda.shapes import Shape

RANK, LABELS = 16, 77


def model_class(shape: Shape) -> Any:
    if shape.generates:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForSequenceClassification


def adapter_folders(shape: Shape, folder: Path) -> list[Path]:
    return [folder / f"adapter-{index}" for index in range(shape.adapters)]


def dtype_on(device: str) -> torch.dtype:
    if device == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def save_once(shape: Shape, folder: Path, device: str) -> None:
    if adapter_folders(shape, folder)[-1].exists():  # written last
        return
    config = transformers.AutoConfig.for_model(
        shape.family, hidden_size=shape.hidden, intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers, num_attention_heads=shape.heads, num_key_value_heads=shape.key_heads,
        vocab_size=shape.vocabulary, num_labels=LABELS,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device(device):
        model = model_class(shape).from_config(config, dtype=dtype_on(device))
    model.save_pretrained(folder, max_shard_size="2GB")
    _tokenizer(shape.vocabulary).save_pretrained(folder)

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM" if shape.generates else "SEQ_CLS",
        target_modules=["q_proj", "v_proj"] if shape.generates else ["query", "value"],
        r=RANK,
        lora_alpha=4 * RANK,
    )
    adapted = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    for adapter in adapter_folders(shape, folder):
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:  # The classifier stays as it is, so that answers differ by the LoRA alone.
                torch.nn.init.normal_(parameter, std=0.15 * shape.hidden**-0.25)
        adapted.save_pretrained(adapter, save_embedding_layers=False)


def _tokenizer(size: int) -> Any:
    """One token for each byte of a text."""
    words = {f"w{id}": id for id in range(size - 256)}
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(words | {c: len(words) + n for n, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)

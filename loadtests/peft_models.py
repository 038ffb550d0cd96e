"""Loads models with transformers and PEFT, for the peers and for the reference answers."""

import copy
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

import loramux.engine.quant.nf4  # noqa: F401 (before PEFT imports bitsandbytes)
from loadtests.adapters import checkpoint

transformers.logging.set_verbosity_error()  # a new head is reported as missing until its adapter brings it
transformers.logging.disable_progress_bar()


def fastest_dtype() -> torch.dtype:
    """bfloat16 where the processor multiplies it natively. Emulated, it is several times slower."""
    capabilities = torch.cpu.get_capabilities()
    native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


@cache
def load_tokenizer(model: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(checkpoint(model))


@cache
def load_base(model: str, head: str, dtype: torch.dtype, labels: tuple[str, ...] = ()) -> Any:
    """`head` completes the name of a transformers class: "CausalLM" is AutoModelForCausalLM."""
    names = {"id2label": dict(enumerate(labels))} if labels else {}
    loader = getattr(transformers, f"AutoModelFor{head}")
    base = loader.from_pretrained(checkpoint(model), dtype=dtype, **names)
    # Left mapped from the file, weights can be misaligned, which slows every product.
    for parameter in base.parameters():
        parameter.data = parameter.data.clone()
    return base.eval().requires_grad_(False)


def with_adapters(base: Any, folders: Sequence[Path]) -> Any:
    """A PEFT model that shares the base's weights, with each adapter under its folder's name."""
    shell = copy.deepcopy(base, {id(parameter): parameter for parameter in base.parameters()})
    first, *others = folders
    # By default PEFT would widen 16-bit adapters to float32, and pay for a cast in every layer.
    model = PeftModel.from_pretrained(shell, first, first.name, autocast_adapter_dtype=False)
    for folder in others:
        model.load_adapter(folder, folder.name, autocast_adapter_dtype=False)
    return model.eval()


@torch.inference_mode()
def label_probabilities(model: Any, tokenizer: Any, texts: Sequence[str], **arguments: Any) -> torch.Tensor:
    """[texts, labels], from one padded batch."""
    inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
    return model(**inputs, **arguments).logits.float().softmax(-1)

"""PEFT's answers and rates, which the engine's parts are held against."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from loadtests.cuda import checkpoints, inputs
from loadtests.cuda.report import Result
from loadtests.cuda.shapes import Shape


def reference_file(folder: Path, nf4: bool) -> Path:
    return folder / ("peft-nf4.json" if nf4 else "peft.json")


@torch.no_grad()
def measure(shape: Shape, folder: Path, device: str, nf4: bool) -> Iterator[Result]:
    """Also writes the checkpoint, if no part has yet."""
    checkpoints.save_once(shape, folder, device)
    adapters, dtype = checkpoints.adapter_folders(shape, folder), checkpoints.dtype_on(device)
    model = _load(shape, folder, device, dtype, nf4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def answers(text: str, adapter: Path) -> list[float]:
        ids = tokenizer(text).input_ids + [inputs.FORCED_TOKEN] * shape.new_tokens * shape.generates
        row = torch.tensor([ids], device=device)
        logits = model(input_ids=row, adapter_names=[adapter.name]).logits[0].float()
        if shape.generates:
            return logits[:-1].log_softmax(-1).gather(1, row[0, 1:, None])[:, 0].tolist()
        return logits.tolist()

    def wave(streams: int, new_tokens: int = shape.new_tokens) -> None:
        texts = [inputs.text(inputs.PROMPT_TOKENS) for _ in range(streams)]
        ids = torch.tensor(tokenizer(texts).input_ids, device=device)
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        given["adapter_names"] = [adapters[n % len(adapters)].name for n in range(streams)]
        if shape.generates:
            model.generate(**given, max_new_tokens=new_tokens, do_sample=False, eos_token_id=None).cpu()
        else:
            model(**given).logits.cpu()

    texts = inputs.checked_texts(shape)
    found: dict[str, Any] = {
        "right": [answers(text, adapters[n]) for n, text in enumerate(texts)],
        "wrong": [answers(text, adapters[n + 1]) for n, text in enumerate(texts)],
        "rates": {},
    }
    reference_file(folder, nf4).write_text(json.dumps(found))
    for streams in shape.streams:
        wave(streams, 2)
        seconds = inputs.fastest(functools.partial(wave, streams), 1 if shape.generates else 5)
        rate = found["rates"][streams] = inputs.tokens_in_wave(shape, streams) / seconds
        reference_file(folder, nf4).write_text(json.dumps(found))
        yield Result(f"{streams} at once", f"{rate:,.0f} tokens/s")


def _load(shape: Shape, folder: Path, device: str, dtype: torch.dtype, nf4: bool) -> Any:
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    ) if nf4 else None  # fmt: skip
    base = checkpoints.model_class(shape).from_pretrained(
        folder, dtype=dtype, device_map=device, quantization_config=quantization
    )
    first, *others = checkpoints.adapter_folders(shape, folder)
    model = peft.PeftModel.from_pretrained(base, first, first.name, autocast_adapter_dtype=False)
    for adapter in others:
        model.load_adapter(adapter, adapter.name, autocast_adapter_dtype=False)
    return model.eval()

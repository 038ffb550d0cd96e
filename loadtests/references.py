"""What transformers and PEFT answer in float32. Whatever can be known beforehand is kept on disk."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from loadtests.adapters import BERT, EXAMPLES, Classifiers, Writers, checkpoint, read_json
from loadtests.answers import Entity
from loadtests.peft_models import label_probabilities, load_base, load_tokenizer, with_adapters

BATCH = 16


def _remembered(
    folder: Path, model: str, adapter: Path | None, inputs: Any, compute: Callable[[], Any]
) -> Any:
    key = hashlib.sha256(json.dumps([str(checkpoint(model)), inputs]).encode())
    if adapter:
        key.update((adapter / "adapter_model.safetensors").read_bytes())
    path = folder / f"{key.hexdigest()[:24]}.json"
    if not path.exists():
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(compute()))
        draft.rename(path)
    return read_json(path)


def _by_length(texts: Sequence[str], answer: Callable[[list[str]], list[Any]]) -> list[Any]:
    """Answers in the texts' order, computed in batches of similar length to save padding."""
    ordered = sorted(set(texts), key=len)
    batches = [ordered[start : start + BATCH] for start in range(0, len(ordered), BATCH)]
    answers = dict(zip(ordered, (item for batch in batches for item in answer(batch)), strict=True))
    return [answers[text] for text in texts]


def probabilities(folder: Path, family: Classifiers, texts: Sequence[str]) -> np.ndarray:
    """[texts, labels], by the family's original adapter."""

    def compute() -> list[list[float]]:
        base = load_base(family.model, "SequenceClassification", torch.float32, tuple(family.labels))
        model, tokenizer = with_adapters(base, [family.original]), load_tokenizer(family.model)
        return _by_length(texts, lambda batch: label_probabilities(model, tokenizer, batch).tolist())

    return np.array(_remembered(folder, family.model, family.original, texts, compute))


def entities(folder: Path, texts: Sequence[str]) -> list[set[Entity]]:
    """What transformers' pipeline finds with the `entities` example."""
    adapter = EXAMPLES / "entities"

    def compute() -> list[list[Entity]]:
        labels = tuple(read_json(adapter / "config.json")["id2label"].values())
        model = with_adapters(load_base(BERT, "TokenClassification", torch.float32, labels), [adapter])
        tag = transformers.pipeline(
            "token-classification",
            model=model.get_base_model(),  # holds the adapter's layers and head
            tokenizer=load_tokenizer(BERT),
            aggregation_strategy="first",
            device="cpu",
        )
        found = _by_length(texts, lambda batch: tag(batch, batch_size=BATCH))
        return [
            [(item["entity_group"], int(item["start"]), int(item["end"])) for item in row] for row in found
        ]

    return [set(map(tuple, row)) for row in _remembered(folder, BERT, adapter, texts, compute)]


def logprobs(folder: Path, decoder: str, passages: list[list[int]]) -> list[float]:
    """Of every token but each passage's first, with no adapter."""

    @torch.inference_mode()
    def compute() -> list[float]:
        model = load_base(decoder, "CausalLM", torch.float32)
        values = []
        for ids in map(torch.tensor, passages):
            scores = model(ids[None]).logits[0, :-1].log_softmax(-1)
            values += scores.gather(1, ids[1:, None]).flatten().tolist()
        return values

    return _remembered(folder, decoder, None, passages, compute)


def translations(folder: Path, model: str, prompts: list[str], most_tokens: int) -> list[dict[str, Any]]:
    """Each prompt's greedy `tokens`, up to the end token, and their `logprobs`, with no adapter."""

    @torch.inference_mode()
    def translate(batch: list[str]) -> list[dict[str, Any]]:
        base = load_base(model, "Seq2SeqLM", torch.float32)
        output = base.generate(
            **load_tokenizer(model)(batch, padding=True, return_tensors="pt"),
            max_new_tokens=most_tokens,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.stack([step.log_softmax(-1).amax(-1) for step in output.logits], 1).tolist()
        rows, end = output.sequences[:, 1:].tolist(), base.config.eos_token_id
        sizes = [row.index(end) + 1 if end in row else len(row) for row in rows]
        return [
            {"tokens": row[:size], "logprobs": values[:size]}
            for row, values, size in zip(rows, best, sizes, strict=True)
        ]

    return _remembered(folder, model, None, [prompts, most_tokens], lambda: _by_length(prompts, translate))


@cache
def _writer(family: Writers, adapter: Path) -> Any:
    return with_adapters(load_base(family.model, family.head, torch.float32), [adapter])


def continuation_logits(family: Writers, adapter: Path, prompt: list[int], tokens: list[int]) -> np.ndarray:
    """[tokens, vocabulary]: the scores from which each token should have been chosen."""
    model = _writer(family, adapter)
    with torch.inference_mode():
        if model.config.is_encoder_decoder:
            logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([tokens])).logits[0]
        else:
            logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        # Told to ignore the end token, some systems forbid it and others write it and go on.
        end = model.config.eos_token_id
        logits[torch.tensor(tokens) != end, end] = -torch.inf
    return logits.numpy()

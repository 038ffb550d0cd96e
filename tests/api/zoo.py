"""A tenant with an adapter for each task, clients for it, and the answers that PEFT gives."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import httpx
import openai
import peft
import pytest
import safetensors.torch
import torch
from huggingface_hub import InferenceClient
from transformers import AutoTokenizer

from tests.api.rpcs import Rpcs
from tests.cli.invoking import Cli
from tests.support.models import make_adapter
from tests.support.reference import Reference
from tests.support.server import Server

MASKED = "The man went to the [MASK]."
TEXTS = ["My card has not arrived.", "Zoë met Ada Lovelace in London."]
PROMPT = "Help! I'm a language model"
CHAT = [{"role": "user", "content": "Say hello"}]
LABELS = ["lost", "late", "fine"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
# What a valid request holds, for the tasks that need more than a text.
OWN_FIELDS = {
    "question-answering": {"inputs": {"question": "Who went?", "context": MASKED}},
    "next-sentence-prediction": {"inputs": {"text": MASKED, "text_pair": MASKED}},
    "zero-shot-classification": {"parameters": {"candidate_labels": LABELS}},
    "sentence-similarity": {"inputs": {"source_sentence": MASKED, "sentences": TEXTS}},
    "infer": {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": [MASKED]}]},
    "/tokenize": {"prompt": MASKED},
}

ADAPTERS = {
    "filler": ("bert", "fill-mask", 0),
    "intent": ("bert", "text-classification", LABELS),
    "entities": ("bert", "token-classification", TAGS),
    "answerer": ("bert", "question-answering", 0),
    "entailer": ("bert", "text-classification", ["contradiction", "neutral", "entailment"]),
    "embedder": ("bert", "feature-extraction", 0),
    "writer": ("llama", "text-generation", 0),
    "rewriter": ("t5", "summarization", 0),
}


class Continuation(NamedTuple):
    text: str
    prompt_ids: list[int]
    ids: list[int]
    logprobs: list[float | None]  # of the prompt's tokens, then of the new ones


class Zoo:
    def __init__(
        self, server: Server, channel: grpc.Channel, base_paths: dict[str, Path], folder: Path
    ) -> None:
        self.tenant = server.new_tenant()
        self.rpc = Rpcs(channel, self.tenant.key)
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=self.tenant.key, max_retries=0)
        self.cli = Cli(server.url, self.tenant.key)
        self.folders: dict[str, Path] = {}
        self._url = server.url
        self.references: dict[str, Reference] = {}
        for name, (base, task, labels) in ADAPTERS.items():
            if name == "writer":
                self.folders[name] = _make_writer(base_paths[base], folder / name)
            elif name == "rewriter":
                self.folders[name] = _make_rewriter(base_paths[base], folder / name)
            else:
                self.folders[name] = make_adapter(base_paths[base], folder / name, task=task, labels=labels)
            self.references[name] = Reference(base_paths[base], task, self.folders[name])
            self.tenant.upload(name, base, self.folders[name])
        self.end_token: int = self.references["writer"].tokenizer.eos_token_id

    def hub(self, model: str, task: str) -> InferenceClient:
        return InferenceClient(f"{self._url}/v1/models/{model}/{task}", api_key=self.tenant.key)

    def request(self, model: str, task: str, inputs: Any, **parameters: Any) -> httpx.Response:
        body = {"inputs": inputs, "parameters": parameters}
        return self.tenant.http.post(f"/v1/models/{model}/{task}", json=body)

    def post(self, model: str, task: str, inputs: Any, **parameters: Any) -> Any:
        response = self.request(model, task, inputs, **parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, model: str, task: str, inputs: Any, **parameters: Any) -> list[dict]:
        body = {"inputs": inputs, "parameters": parameters, "stream": True}
        response = self.tenant.http.post(f"/v1/models/{model}/{task}", json=body).raise_for_status()
        assert response.headers["content-type"] == "text/event-stream"
        assert response.headers["x-loramux-model"] == f"{model}@1"
        return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]

    def expected_masks(self, text: str, top_k: int = 5) -> list[list[dict]]:
        reference = self.references["filler"]
        tokenizer = reference.tokenizer
        ids = tokenizer(text).input_ids
        positions = [position for position, token in enumerate(ids) if token == tokenizer.mask_token_id]

        def candidate(position: int, token: int, score: float) -> dict:
            filled = [*ids[:position], token, *ids[position + 1 :]]
            sequence = tokenizer.decode(filled, skip_special_tokens=len(positions) == 1)
            return {
                "score": score,
                "token": token,
                "token_str": tokenizer.decode([token]),
                "sequence": sequence,
            }

        return [
            [candidate(position, *choice) for choice in best]
            for position, best in zip(positions, reference.fill_mask(text, top_k), strict=True)
        ]

    @torch.no_grad()
    def expected_labels(self, text: str, pair: str | None = None, function: str = "softmax") -> list[dict]:
        reference = self.references["intent"]
        encoded = reference.tokenizer(text, pair, truncation=True, max_length=512, return_tensors="pt")
        logits = reference.model(**encoded).logits[0]
        scores = (logits.softmax(-1) if function == "softmax" else logits.sigmoid()).tolist()
        return [
            {"label": label, "score": score}
            for score, label in sorted(zip(scores, LABELS, strict=True))[::-1]
        ]

    def expected_tags(self, text: str) -> list[dict]:
        """One for each token of the text."""
        reference = self.references["entities"]
        offsets = reference.tokenizer(text, return_offsets_mapping=True).offset_mapping
        scores, tags = reference.token_probabilities(text).max(-1)
        return [
            {"entity": TAGS[tag], "score": score, "word": text[start:end], "start": start, "end": end}
            for tag, score, (start, end) in zip(tags.tolist(), scores.tolist(), offsets, strict=True)
            if end
        ]

    @torch.no_grad()
    def expected_generation(self, prompt: Any, new_tokens: int) -> Continuation:
        reference = self.references["writer"]
        prompt_ids, ids = reference.prompt_ids(prompt), reference.generate_ids(prompt, new_tokens)
        whole = torch.tensor([prompt_ids + ids])
        logprobs = (
            reference.model(input_ids=whole).logits[0, :-1].log_softmax(-1).gather(1, whole[0, 1:, None])
        )
        return Continuation(
            reference.generate(prompt, new_tokens), prompt_ids, ids, [None, *logprobs[:, 0].tolist()]
        )


def _make_writer(base_path: Path, folder: Path) -> Path:
    """Its greedy text has no stray bytes, which decoders show in different ways, and never ends."""
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    weights_path = (
        make_adapter(base_path, folder, "text-generation", config=config) / "adapter_model.safetensors"
    )
    weights = safetensors.torch.load(weights_path.read_bytes())
    vocabulary = AutoTokenizer.from_pretrained(base_path).get_vocab()
    unwanted = [row for token, row in vocabulary.items() if token.startswith("<")]
    weights["base_model.model.lm_head.weight"][unwanted] = 0
    safetensors.torch.save_file(weights, weights_path)
    return folder


def _make_rewriter(base_path: Path, folder: Path) -> Path:
    """It heeds its input, which the random base hardly does, so that a lost prefix or option shows."""
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=r".*EncDecAttention\.[qvo]|.*\.wo")
    return make_adapter(base_path, folder, "summarization", seed=3, config=config)


def close_to(expected: Any) -> Any:
    """Equal to JSON that differs only in its floats, by at most 1e-4."""
    if isinstance(expected, list):
        return [close_to(item) for item in expected]
    if isinstance(expected, dict):
        return {name: close_to(value) for name, value in expected.items()}
    return pytest.approx(expected, abs=1e-4) if isinstance(expected, float) else expected


def fields_of(items: Any, like: list[dict]) -> list[dict]:
    """Dicts, messages or a client's objects, as dicts with the fields of `like`."""
    return [
        {name: item[name] if isinstance(item, dict) else getattr(item, name) for name in like[0]}
        for item in items
    ]

"""Asks an engine and the reference the same question, and compares."""

import itertools

import peft
import pytest
import torch
import transformers

from tests.support.models import FAMILIES, make_adapter, usual_targets
from tests.support.reference import Reference

TEXTS = [
    "the man went to the [MASK] . he bought a gallon of milk",
    "where is my [MASK] ?",
    "once upon a time there was a [MASK] in paris , and " + "nothing happened here today . " * 10,
    "[MASK]",
]
NEW_TOKENS = 10


def tasks_of(family):
    model_class = FAMILIES[family][0]
    if model_class is transformers.AutoModelForSeq2SeqLM:
        return ["text-generation", "text-classification"]
    decoder = model_class is transformers.AutoModelForCausalLM
    tasks = ["text-generation" if decoder else "fill-mask", "text-classification", "token-classification"]
    return tasks[:2] if family == "opt" else tasks


class Case:
    """One model and task. `start` submits a text, and the function that it returns checks the answer."""

    def __init__(
        self, engine, task, adapter=None, tenant="a", reference=None, uploaded=None, new_tokens=NEW_TOKENS
    ):
        self.new_tokens = new_tokens
        self.engine, self.task, self.tenant = engine, task, tenant
        self.digest = adapter and engine.upload(uploaded or adapter)
        self.reference = reference or Reference(engine.model, task, adapter)

    def start(self, text, tolerance=1e-4):
        options = {
            "token-classification": {"aggregation_strategy": "none", "ignore_labels": []},
            "text-generation": {"max_new_tokens": self.new_tokens},
        }.get(self.task, {})
        if self.task == "fill-mask":
            text = text.replace("[MASK]", self.reference.tokenizer.mask_token)
        call = self.engine.start(self.task, text, digest=self.digest, tenant=self.tenant, **options)
        return lambda: self._compare(text, call.result(), tolerance)

    def check(self, tolerance=1e-4):
        for finish in [self.start(text, tolerance) for text in TEXTS]:
            finish()

    def _compare(self, text, result, tolerance):
        if self.task == "text-classification":
            scores = {int(item["label"].removeprefix("LABEL_")): item["score"] for item in result}
            assert scores == pytest.approx(dict(enumerate(self.reference.classify(text))), abs=tolerance)
        elif self.task == "token-classification":
            expected = self.reference.token_probabilities(text)
            assert result
            for item in result:
                row = expected[item["index"]]
                assert item["score"] == pytest.approx(float(row.max()), abs=tolerance)
                assert item["score"] == pytest.approx(float(row[int(item["entity"][6:])]), abs=tolerance)
        elif self.task == "fill-mask":
            for candidates, expected in zip(result, self.reference.fill_mask(text, top_k=50), strict=True):
                assert [c["score"] for c in candidates] == pytest.approx(
                    [p for _, p in expected[:5]], abs=tolerance
                )
                for candidate in candidates:
                    assert candidate["score"] == pytest.approx(
                        dict(expected)[candidate["token"]], abs=tolerance
                    )
        else:
            assert [token.id for token in result[0].tokens] == self.reference.generate_ids(
                text, self.new_tokens
            )
            assert result[0].text == self.reference.generate(text, self.new_tokens)


def generation_error(result, reference, prompt):
    """In log-probability, as the reference scores the same tokens: a near tie may go either way in 16 bits."""
    tokens = result[0].tokens
    ids = torch.tensor([reference.prompt_ids(prompt) + [token.id for token in tokens]])
    with torch.no_grad():
        logits = reference.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    scores = logits[0, -len(tokens) - 1 : -1].log_softmax(-1)
    expected = scores.gather(1, ids[0, -len(tokens) :, None])[:, 0]
    ours = torch.tensor([token.logprob for token in tokens])
    return max((ours - expected).abs().max(), (scores.amax(1) - expected).max() / 2)


def mixed_cases(engine, family, folder, ranks=(1, 5, 36, 128, 8, 3)):
    """The bare base, and an adapter of each rank, taking turns among the family's tasks and three tenants."""
    cases = [Case(engine, tasks_of(family)[0])]
    for seed, (task, rank) in enumerate(zip(itertools.cycle(tasks_of(family)), ranks, strict=False)):
        config = peft.LoraConfig(r=rank, lora_alpha=4, target_modules=usual_targets(engine.model))
        adapter = make_adapter(
            engine.model, folder / str(seed), task, seed, labels=2 + 3 * seed, config=config
        )
        cases.append(Case(engine, task, adapter, tenant=f"tenant-{seed % 3}"))
    return cases


def check_together(engine, cases, texts=TEXTS, tolerance=1e-4):
    with engine.paused():
        checks = [case.start(text, tolerance) for text in texts for case in cases]
    for check in checks:
        check()

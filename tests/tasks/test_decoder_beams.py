"""Beam search on decoders, paged and padded, against `generate`."""

import random

import peft
import pytest
import torch

from loramux.engine.model_runner import ModelRunner
from loramux.errors import InvalidInput, TooLarge
from tests.support.models import make_adapter
from tests.support.parity import TEXTS
from tests.support.reference import Reference

TASK = "text-generation"
CRAMPED = {"kernels": "torch", "max_batch_tokens": 20, "kv_page_tokens": 4, "kv_cache_bytes": 120_000}


def expected_ids(reference, text, **options):
    ids = torch.tensor([reference.prompt_ids(text)])
    with torch.no_grad():
        rows = reference.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    end = reference.tokenizer.eos_token_id
    return [row[: row.index(end) + 1] if end in row else row for row in rows[:, ids.shape[1] :].tolist()]


def ids_of(results):
    return [[token.id for token in result.tokens] for result in results]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", CRAMPED), ("gemma2", CRAMPED | {"kv_cache_bytes": 500_000})],
    ids=["paged", "preempted", "padded"],
)
def test_searches_that_share_steps_each_match_transformers(engines, tmp_path, family, settings):
    engine, draw = engines(family, **settings), random.Random(0)
    configs = [
        None,
        peft.PromptTuningConfig(num_virtual_tokens=5),
        peft.PrefixTuningConfig(num_virtual_tokens=7),
    ]
    adapters = [None] + [
        make_adapter(engine.model, tmp_path / str(seed), TASK, seed, config=config)
        for seed, config in enumerate(configs[: 3 if family == "llama" else 1])
    ]
    models = [(a and engine.upload(a), Reference(engine.model, TASK, a)) for a in adapters]
    end, calls = models[0][1].tokenizer.eos_token_id, []
    with engine.paused():
        for number in range(12):
            beams, (digest, reference) = draw.choice([1, 2, 3, 4]), models[number % len(models)]
            options = {
                "num_beams": beams,
                "num_return_sequences": draw.randint(1, beams),
                "max_new_tokens": draw.randint(6, 20),
                "no_repeat_ngram_size": draw.choice([0, 2]),
            } | ({"length_penalty": draw.choice([0.0, 2.0])} if beams > 1 else {})
            text, bias = draw.choice(TEXTS), draw.choice([0.0, 2.0])
            call = engine.start(
                TASK, text, digest=digest, tenant=str(number % 2), logit_bias={end: bias}, **options
            )
            calls.append((call, expected_ids(reference, text, sequence_bias={(end,): bias}, **options)))
    for call, expected in calls:
        assert ids_of(call.result()) == expected
    assert engine.engine.take_stats().kv_cache_usage_ratio == 0


def test_a_search_leaves_nothing_wrong_in_the_prefix_cache(engines):
    engine = engines("llama", **CRAMPED)
    reference = Reference(engine.model, TASK)
    (best,) = ids_of(engine.ask(TASK, TEXTS[0], num_beams=3, max_new_tokens=16))
    prompt = reference.prompt_ids(TEXTS[0]) + best
    assert ids_of(engine.ask(TASK, prompt, max_new_tokens=8)) == [reference.generate_ids(prompt, 8)]


def test_a_step_that_fails_after_its_copies_is_run_again_rightly(engines, monkeypatch):
    engine, run, failures = engines("llama"), ModelRunner.run, []

    def failing_when_shared(self, batch):
        step = run(self, batch)
        if batch.kv_copies is not None and len(batch.sampling) > 1:
            failures.append(batch)
            raise MemoryError
        return step

    monkeypatch.setattr(ModelRunner, "run", failing_when_shared)
    with engine.paused():
        calls = [engine.start(TASK, TEXTS[0], num_beams=beams, max_new_tokens=12) for beams in (4, 1)]
    expected = expected_ids(Reference(engine.model, TASK), TEXTS[0], num_beams=4, max_new_tokens=12)
    assert ids_of(calls[0].result()) == expected
    assert calls[1].result() and failures


def test_what_a_search_cannot_do_is_refused(engines):
    with pytest.raises(TooLarge, match="would not fit in the KV cache"):
        engines("llama", **CRAMPED).ask(TASK, TEXTS[0], num_beams=16, max_new_tokens=100)
    with pytest.raises(InvalidInput, match="prompt's log-probabilities"):
        engines("llama").ask(TASK, TEXTS[0], num_beams=2, prompt_logprobs=True)

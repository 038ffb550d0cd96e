"""Drafts change how many steps a text takes, and nothing of the text."""

import random
from array import array
from types import SimpleNamespace

import pytest

from loramux.engine import speculation
from loramux.engine.kernels.cpu import library
from tests.support.engines import LocalEngine
from tests.support.methods import configs
from tests.support.models import make_adapter, tiny_base

TASK = "text-generation"
FEW_TOKENS = dict.fromkeys((7, 8, 9), 30.0)  # so that a random model repeats itself, but not always
SCHEMA = {"type": "array", "items": {"enum": ["ab", "ac"]}, "minItems": 30}
OPTIONS = [
    {},
    {"logit_bias": FEW_TOKENS},
    {"logit_bias": FEW_TOKENS, "temperature": 0.8, "top_p": 0.9, "seed": 1, "num_return_sequences": 2},
    {"logit_bias": FEW_TOKENS, "repetition_penalty": 1.01, "frequency_penalty": 0.02, "min_new_tokens": 20},
    {"logit_bias": FEW_TOKENS, "no_repeat_ngram_size": 4},
    {"logit_bias": FEW_TOKENS, "stop_token_ids": [9], "tokens_before_stop": 25, "prompt_logprobs": True},
    {"json_schema": SCHEMA, "temperature": 1, "seed": 2},
    {"logit_bias": FEW_TOKENS, "num_beams": 2, "top_logprobs": 0},
]


def drafted(engine):
    found = engine.engine.take_stats().observations
    return sum(found.get("accepted_draft_tokens", ())), sum(found.get("draft_tokens", ()))


@pytest.mark.skipif(not library.available(), reason="only the C kernels give equal bits")
@pytest.mark.parametrize("quantization", ["int8", "none"])
def test_tokens_and_logprobs_are_the_same_with_drafts_and_without(tmp_path, quantization, monkeypatch):
    monkeypatch.setattr(speculation, "_MASK_SECONDS", 60)
    base, chance = tiny_base("llama", tmp_path / "base"), random.Random(0)
    found = configs("llama", base, TASK)
    folders = [
        make_adapter(base, tmp_path / name, TASK, config=found[name])
        for name in ("all-linear", "prompt", "prefix")
    ]
    prompts = [[chance.choice([7, 8, 9]) for _ in range(chance.randint(1, 30))] for _ in OPTIONS]
    answers = {}
    for way in ("none", "auto"):
        # The KV cache is small, so that drafts meet preemption and a lack of pages.
        settings = {"kv_page_tokens": 4, "kv_cache_bytes": 200 * 2 * 2 * 32 * 4, "max_sequences": 4}
        with LocalEngine(base, quantization=quantization, speculation=way, **settings) as engine:
            digests = [None, *map(engine.upload, folders)] * 2

            def start(at, engine=engine, digests=digests):
                options = {"max_new_tokens": 40, "top_logprobs": 2, "digest": digests[at]} | OPTIONS[at]
                return engine.start(TASK, prompts[at], stream=True, **options)

            calls, counts = [], []
            for at in range(len(OPTIONS)):
                calls.append(call := start(at))
                call.generations = call.result()
                counts.append(drafted(engine))
            alone = [
                (call.generations, [delta.token for delta in call.deltas if not delta.index])
                for call in calls
            ]
            together = [call.result() for call in [start(at) for at in range(len(OPTIONS))]]
            answers[way] = alone, together
            assert together == [generations for generations, _ in alone]
            assert engine.engine._pages.free == engine.engine._pages.size
    assert answers["auto"] == answers["none"]
    # Each kind but beam search had drafts that were right, and some were wrong.
    assert all(right for right, _ in counts[1:-1]) and not counts[-1][1]
    assert sum(right for right, _ in counts) < sum(guessed for _, guessed in counts)


@pytest.fixture(scope="module")
def engine(base_paths):
    with LocalEngine(base_paths["llama"]) as running:
        yield running


def test_a_text_that_repeats_takes_few_steps(engine):
    engine.engine.take_stats()
    [generation] = engine.ask(TASK, [7, 7, 7], max_new_tokens=100, logit_bias={7: 100})
    assert [token.id for token in generation.tokens] == [7] * 100
    assert len(engine.engine.take_stats().observations["batch_tokens"]) <= 12


def test_drafts_back_off_when_they_miss_or_the_batch_is_full(engine):
    engine.engine.take_stats()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "_look_up", lambda sequence, most: [9][:most])
        engine.ask(TASK, [7], max_new_tokens=100, logit_bias={7: 100})
    right, guessed = drafted(engine)
    assert not right and 0 < guessed <= 10

    engine.ask(
        TASK, [7, 7, 7], max_new_tokens=20, logit_bias={7: 100}, num_return_sequences=16, temperature=1
    )
    assert drafted(engine) == (0, 0)


def test_a_draft_is_what_followed_the_longest_and_latest_match():
    def look_up(ids, most=3):
        sequence = SimpleNamespace(ids=ids, unseen=0, prompt_length=len(ids), work=SimpleNamespace(ids=ids))
        return speculation._look_up(sequence, most)

    assert look_up([1, 2, 3, 4, 5, 6, 7, 3, 4, 8, 1, 2, 3, 4]) == [5, 6, 7]
    assert look_up([3, 4, 5, 3, 4, 6, 7, 8, 3, 4]) == [6, 7, 8]
    assert look_up([1, 2, 1, 2]) == [1, 2, 1]
    assert look_up([1]) == look_up([1, 2, 3]) == []
    shifted = array(
        "i", b"\0" + array("i", [1, 2]).tobytes() + b"\0" * 3
    ).tolist()  # the same bytes, out of line
    assert look_up([*shifted, 1, 2]) == []

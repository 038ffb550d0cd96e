"""generation_config.json, against `generate`: the request, then the adapter, then the base."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
import transformers as tf

from loramux.errors import InvalidAdapter, UnsupportedTask
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.reference import Reference

TASK, PROMPT = "text-generation", "once upon a time"


def write_settings(folder, **settings):
    file = folder / "generation_config.json"
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))
    return folder


def written(engine, **options):
    return [token.id for token in engine.ask(TASK, PROMPT, **{"max_new_tokens": 12} | options)[0].tokens]


@pytest.fixture(scope="module")
def plain(engines, tmp_path_factory):
    """For each family, an adapter with no settings, and its reference."""
    folders = {
        name: make_adapter(engines(name).model, tmp_path_factory.mktemp(name), TASK)
        for name in ("llama", "t5")
    }
    return {name: (folder, Reference(engines(name).model, TASK, folder)) for name, folder in folders.items()}


@pytest.fixture
def adapter(plain, tmp_path):
    def make(family="llama", **settings):
        copy = shutil.copytree(plain[family][0], tmp_path / str(len(list(tmp_path.iterdir()))))
        return write_settings(copy, **settings)

    return make


@pytest.fixture(scope="module")
def opinionated(bases, tmp_path_factory):
    """A base that has defaults of its own."""
    folder = shutil.copytree(bases("llama"), tmp_path_factory.mktemp("base") / "llama")
    first = Reference(folder, TASK).generate_ids(PROMPT, 1)
    write_settings(folder, repetition_penalty=0.2, suppress_tokens=first, max_new_tokens=7, typical_p=0.5)
    with LocalEngine(folder) as engine:
        yield engine


def test_the_request_comes_before_the_adapter_and_that_before_the_base(opinionated, adapter):
    reference, first = Reference(opinionated.model, TASK), written(opinionated, max_new_tokens=None)
    assert first == reference.generate_ids(PROMPT, 7)
    assert (
        written(opinionated, repetition_penalty=1.0)[:7]
        == reference.generate_ids(PROMPT, 7, repetition_penalty=1.0)
        != first
    )

    own = {"repetition_penalty": 5.0, "suppress_tokens": []}
    folder = adapter(**own, max_length=20 + 1, top_k=None)
    digest, reference = opinionated.upload(folder), Reference(opinionated.model, TASK, folder)
    limit = 21 - len(reference.prompt_ids(PROMPT))
    assert written(opinionated, digest=digest, max_new_tokens=None) == reference.generate_ids(
        PROMPT, limit, **own
    )
    own["repetition_penalty"] = 0.5
    assert written(opinionated, digest=digest, repetition_penalty=0.5) == reference.generate_ids(
        PROMPT, 12, **own
    )


def test_a_bases_setting_that_is_not_supported_fails_only_the_requests_that_it_would_change(
    opinionated, adapter
):
    with pytest.raises(UnsupportedTask, match="`typical_p` in the model's generation_config"):
        written(opinionated, temperature=1.0)
    assert written(opinionated, temperature=1.0, digest=opinionated.upload(adapter(typical_p=1.0)))


def test_a_neutral_value_turns_an_encoder_decoders_default_off(bases, tmp_path):
    folder = write_settings(shutil.copytree(bases("t5"), tmp_path / "t5"), repetition_penalty=9.0)
    reference = Reference(folder, TASK)
    with LocalEngine(folder) as engine:
        assert written(engine) == reference.generate_ids(PROMPT, 12)
        assert written(engine, repetition_penalty=1.0) == reference.generate_ids(
            PROMPT, 12, repetition_penalty=1.0
        )
        assert written(engine, repetition_penalty=1.0) != written(engine)


@pytest.mark.parametrize("seed", range(40))
def test_random_settings_match_the_reference_or_are_refused_by_name(engines, plain, adapter, seed):
    chance = random.Random(seed)
    family = chance.choice(list(plain))
    engine, reference = engines(family), plain[family][1]
    usual = reference.generate_ids(PROMPT, 12)
    at = chance.randrange(len(usual) - 2)
    choices = {
        "repetition_penalty": chance.choice([0.5, 1.0, 3.0]),
        "no_repeat_ngram_size": chance.randrange(4),
        "suppress_tokens": chance.sample(usual, 2),
        "begin_suppress_tokens": usual[:1],
        "bad_words_ids": [usual[at : at + 2], usual[-3:], [usual[at + 2]]],
        "eos_token_id": [usual[at], 2],
        chance.choice(["min_new_tokens", "min_length"]): chance.randrange(12),
        "forced_bos_token_id": 300,
        "forced_eos_token_id": 2,
        "use_cache": False,
        "temperature": 0.5,
    }
    if family == "t5":
        choices |= {"num_beams": 3, "length_penalty": 2.0, "early_stopping": chance.choice([True, "never"])}
    settings = {key: choices[key] for key in chance.sample(list(choices), 5)}
    if chance.random() < 0.15:
        name, value = chance.choice([("sequence_bias", [[[5], 2.0]]), ("encoder_repetition_penalty", 2.0)])
        with pytest.raises(InvalidAdapter, match=f"`{name}`"):
            engine.upload(adapter(family, **settings, **{name: value}))
        return
    digest = engine.upload(adapter(family, **settings))
    assert written(engine, digest=digest) == reference.generate_ids(PROMPT, 12, **settings), settings


@pytest.mark.parametrize(
    ("settings", "request_options", "warpers"),
    [
        (
            {"temperature": 0.4, "top_k": 8, "top_p": 0.8},
            {},
            [tf.TemperatureLogitsWarper(0.4), tf.TopKLogitsWarper(8), tf.TopPLogitsWarper(0.8)],
        ),
        ({"temperature": 0.4, "min_p": 0.3}, {}, [tf.TemperatureLogitsWarper(0.4), tf.MinPLogitsWarper(0.3)]),
        ({"temperature": 2.0}, {}, [tf.TemperatureLogitsWarper(2.0), tf.TopKLogitsWarper(50)]),
        ({"top_k": 1, "top_p": 0.1}, {"top_k": 0, "top_p": 1.0, "min_p": 0.5}, [tf.MinPLogitsWarper(0.5)]),
        ({}, {"do_sample": False}, [tf.TopKLogitsWarper(1)]),
        ({}, {"temperature": 0.0}, [tf.TopKLogitsWarper(1)]),
    ],
)
def test_sampling_defaults(engines, plain, adapter, settings, request_options, warpers):
    engine, logits = engines("llama"), plain["llama"][1].outputs(PROMPT).logits[:, -1]
    expected = tf.LogitsProcessorList(warpers)(torch.zeros(1, 1), logits).softmax(-1)[0]
    options = {"max_new_tokens": 1, "num_return_sequences": 128} | request_options
    options["digest"] = engine.upload(adapter(do_sample=True, **settings))
    answers = [one for seed in range(8) for one in engine.ask(TASK, PROMPT, seed=seed, **options)]
    counts = Counter(one.tokens[0].id for one in answers)
    assert counts.keys() == set(expected.nonzero().flatten().tolist())
    assert {id: n / 1024 for id, n in counts.items()} == pytest.approx(
        {id: float(expected[id]) for id in counts}, abs=0.05
    )


def test_stop_strings_are_the_default_stop(engines, adapter):
    engine = engines("llama")
    whole = engine.ask(TASK, PROMPT, digest=engine.upload(adapter()), max_new_tokens=12)[0].text
    options = {"digest": engine.upload(adapter(stop_strings=whole[8:12])), "max_new_tokens": 12}
    assert engine.ask(TASK, PROMPT, **options)[0].text == whole[: whole.index(whole[8:12])]
    assert engine.ask(TASK, PROMPT, stop=[], **options)[0].text == whole


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": -4},
        {"top_p": 7},
        {"temperature": "hot"},
        {"eos_token_id": 10**6},
        {"bad_words_ids": [[1, 2]] * 600},
    ],
)
def test_a_bad_value_is_refused_by_name(engines, adapter, settings):
    with pytest.raises(InvalidAdapter, match=f"`{next(iter(settings))}` in generation_config"):
        engines("llama").upload(adapter(**settings))


def test_a_decoder_that_is_set_to_search_beams_does(bases, tmp_path):
    with LocalEngine(
        write_settings(shutil.copytree(bases("llama"), tmp_path / "base"), num_beams=4)
    ) as engine:
        reference = Reference(bases("llama"), TASK)
        assert written(engine) == reference.generate_ids(PROMPT, 12, num_beams=4)
        assert written(engine, num_beams=1) == reference.generate_ids(PROMPT, 12)

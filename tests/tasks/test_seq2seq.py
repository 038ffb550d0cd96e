"""Translation, summarization and generation on encoder-decoders, against `generate`."""

import json
import random
import shutil

import pytest
import torch

from loramux.errors import InvalidInput, UnsupportedTask
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.reference import Reference

TEXTS = [
    "the man went to the store",
    "where is my card ?",
    "she met him in paris on monday and they were happy",
]


def ids_of(generation):
    return [token.id for token in generation.tokens]


def expected_ids(reference, text, **options):
    """Of each sequence, without the padding that follows its end."""
    inputs = reference.tokenizer(text, return_tensors="pt")
    with torch.no_grad():
        rows = reference.model.generate(**inputs, do_sample=False, **options)[:, 1:].tolist()
    end = reference.tokenizer.eos_token_id
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_beam_searches_that_share_steps_each_match_transformers(engines, tmp_path, family):
    engine = engines(family, max_batch_tokens=24)
    adapters = [
        None,
        *(make_adapter(engine.model, tmp_path / str(seed), "translation", seed) for seed in (1, 2)),
    ]
    models = [(a and engine.upload(a), Reference(engine.model, "translation", a)) for a in adapters]
    end = models[0][1].tokenizer.eos_token_id
    draw, calls = random.Random(0), []
    with engine.paused():
        for _ in range(24):
            beams = draw.choice([1, 2, 3, 5])
            options = {
                "num_beams": beams,
                "num_return_sequences": draw.randint(1, beams),
                "max_new_tokens": draw.randint(6, 14),
                "min_new_tokens": draw.choice([0, 4]),
                "no_repeat_ngram_size": draw.choice([0, 2]),
                "repetition_penalty": draw.choice([1.0, 1.3]),
            }
            if beams > 1:
                options |= {
                    "length_penalty": draw.choice([0.0, 1.0, 2.0]),
                    "early_stopping": draw.random() < 0.5,
                }
            # Random weights would seldom end by themselves. transformers applies this bias before the penalty.
            bias = draw.choice([0.0, 2.0, 5.0, 8.0]) * (options["repetition_penalty"] == 1)
            text, (digest, reference) = draw.choice(TEXTS), draw.choice(models)
            call = engine.start("translation", text, digest=digest, logit_bias={end: bias}, **options)
            calls.append((call, reference, text, options | {"sequence_bias": {(end,): bias}}))
    reasons = set()
    for call, reference, text, options in calls:
        results = call.result()
        assert list(map(ids_of, results)) == expected_ids(reference, text, **options), options
        reasons |= {result.finish_reason for result in results}
    assert reasons == {"eos_token", "length"}


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}])
def test_a_stream_joins_to_the_answers(engines, options):
    call = engines("t5").start("summarization", *TEXTS[:2], stream=True, max_new_tokens=8, **options)
    answers = [answer for results in call.done().results for answer in results]
    assert len(answers) == 2 * options.get("num_return_sequences", 1)
    for index, answer in enumerate(answers):
        deltas = [delta for delta in call.deltas if delta.index == index]
        assert "".join(delta.token.text for delta in deltas) == answer.text != ""
        assert [delta.finished for delta in deltas] == [None] * (len(deltas) - 1) + [answer]


@pytest.fixture(scope="module")
def translator(bases, tmp_path_factory):
    folder = shutil.copytree(bases("t5"), tmp_path_factory.mktemp("translator"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["task_specific_params"] = {
        "translation_en_to_de": {"prefix": "one two ", "num_beams": 3, "max_length": 9, "min_length": 5},
        "translation_en_to_fr": {"prefix": "three ", "max_length": 6, "forced_eos_token_id": 2},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with LocalEngine(folder) as engine:
        yield engine


def test_the_checkpoints_prefixes_and_settings_apply(translator):
    reference = Reference(translator.model, "translation")
    german = expected_ids(reference, "one two hello", num_beams=3, max_length=9, min_length=5)
    french = expected_ids(reference, "three hello", max_length=6, forced_eos_token_id=2)

    def ask(text, **options):
        return [ids_of(result) for result in translator.ask("translation", text, **options)]

    assert ask("hello") == ask("hello", src_lang="en", tgt_lang="de") == german
    assert ask("hello", tgt_lang="fr") == ask("three hello") == french
    assert ask("hello", prefix="", num_beams=1) == expected_ids(
        reference, "hello", max_length=9, min_length=5
    )
    assert translator.ask("translation", "hello", tgt_lang="fr")[0].finish_reason == "length"


def test_a_checkpoint_that_names_its_tasks_does_others_only_with_an_adapter(translator, tmp_path):
    with pytest.raises(UnsupportedTask, match="translation"):
        translator.ask("summarization", "hello")
    adapter = make_adapter(translator.model, tmp_path, "summarization")
    result = translator.ask("summarization", "hello", digest=translator.upload(adapter), max_new_tokens=5)
    assert result[0].text == Reference(translator.model, "summarization", adapter).generate("hello", 5)


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        ("", {}, "empty"),
        ("hello " * 600, {}, "window is 512"),
        ("hello", {"tgt_lang": "ja"}, "en to de, en to fr"),
        ("hello", {"num_beams": 2, "temperature": 1.0}, "sampling"),
        ("hello", {"num_beams": 2, "num_return_sequences": 3}, "more sequences than beams"),
        ("hello", {"max_new_tokens": 513}, "from 1 to 512"),
        ("hello", {"prompt_logprobs": True}, "cannot score"),
    ],
)
def test_what_cannot_be_done_is_refused(translator, text, options, reason):
    with pytest.raises(InvalidInput, match=reason):
        translator.ask("translation", text, **options)


def test_sampling_overrides_the_checkpoints_beams_and_follows_its_seed(translator):
    options = {"temperature": 1.0, "seed": 3, "num_return_sequences": 4}
    first, again = (list(map(ids_of, translator.ask("translation", "hello", **options))) for _ in range(2))
    assert first == again
    assert len(set(map(tuple, first))) == 4


def test_a_decoder_takes_the_same_rules(engines):
    engine = engines("llama")
    options = {"no_repeat_ngram_size": 2, "min_new_tokens": 12}
    bias = {2: 50.0, 300: 30.0}  # the end token, and one that would repeat
    result = engine.ask("text-generation", TEXTS[0], max_new_tokens=20, logit_bias=bias, **options)[0]
    sequence_bias = {(id,): value for id, value in bias.items()}
    reference = Reference(engine.model, "text-generation")
    assert ids_of(result) == reference.generate_ids(TEXTS[0], 20, sequence_bias=sequence_bias, **options)
    assert len(result.tokens) == 13

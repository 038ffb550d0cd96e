"""Summarization, translation and generation on an encoder-decoder, held against transformers and PEFT."""

import json

import pytest
import torch

from loramux.cli.terminal import harmless
from tests.api.rpcs import streamed_texts
from tests.api.zoo import TEXTS
from tests.conftest import T5_TASKS


@torch.no_grad()
def expected(zoo, text, own_settings=None, **options) -> list[str]:
    """A text for each sequence. `own_settings` names those of the checkpoint that `options` go on top of."""
    reference, options = zoo.references["rewriter"], T5_TASKS.get(own_settings, {}) | options
    encoded = reference.tokenizer(options.pop("prefix", "") + text, truncation=True, max_length=512)
    if "max_new_tokens" in options:
        options.pop("max_length", None)
    ids = reference.model.generate(input_ids=torch.tensor([encoded.input_ids]), **options)
    return reference.tokenizer.batch_decode(ids, skip_special_tokens=True)


def joined(events) -> list[str]:
    """Each sequence's text, which its last event must repeat."""
    ends = {event["sequence"]: event["generated_text"] for event in events if event["details"]}
    texts = [
        "".join(e["token"]["text"] for e in events if e["sequence"] == index) for index in range(len(ends))
    ]
    assert texts == [ends[index] for index in range(len(ends))]
    return texts


@pytest.mark.parametrize(
    ("task", "rpc", "field", "own_settings", "options"),
    [
        ("summarization", "Summarize", "summary_text", "summarization", {}),
        ("translation", "Translate", "translation_text", "translation_en_to_de", {}),
        (
            "translation",
            "Translate",
            "translation_text",
            "translation_en_to_fr",
            {"src_lang": "en", "tgt_lang": "fr"},
        ),
    ],
)
def test_the_checkpoints_own_settings_on_each_protocol(zoo, task, rpc, field, own_settings, options):
    texts = [expected(zoo, text, own_settings)[0] for text in TEXTS]
    assert len({*texts, *expected(zoo, TEXTS[0], max_length=9)}) == 3
    assert getattr(zoo.hub("rewriter", task), task)(TEXTS[0], **options)[field] == texts[0]
    assert zoo.post("rewriter", task, TEXTS, **options) == [{field: text} for text in texts]
    assert joined(zoo.events("rewriter", task, TEXTS, **options)) == texts

    request = {"model": "rewriter", "texts": TEXTS, **options}
    response, messages = zoo.rpc(rpc, **request), zoo.rpc(f"{rpc}Stream", **request)
    assert [result.text for result in response.results] == streamed_texts(messages) == texts
    assert messages[-1].usage == response.usage

    command = (
        "run",
        task,
        "rewriter",
        TEXTS[0],
        *(f"--parameter={name}={value}" for name, value in options.items()),
    )
    assert zoo.cli.json(*command) == [{field: texts[0]}]
    assert zoo.cli(*command).ok == harmless(texts[0], keep="\n\t") + "\n"


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 1},
        {"max_length": 5},
        {"no_repeat_ngram_size": 1, "num_beams": 2, "max_length": 20},
    ],
)
def test_generate_parameters_change_the_answer_as_in_transformers(zoo, options):
    [text] = expected(zoo, TEXTS[0], "summarization", **options)
    assert [text] != expected(zoo, TEXTS[0], "summarization")
    hub = zoo.hub("rewriter", "summarization")
    assert hub.summarization(TEXTS[0], generate_parameters=options).summary_text == text
    assert zoo.post("rewriter", "summarization", TEXTS[0], **options) == [{"summary_text": text}]
    assert zoo.rpc("Summarize", model="rewriter", texts=TEXTS[:1], parameters=options).results[0].text == text


def test_where_beams_end(zoo):
    """A bias makes the end token likely, so that each option has something to decide."""
    end, answers = zoo.references["rewriter"].tokenizer.eos_token_id, set()
    choices = [{}, {"length_penalty": 4.0}, {"length_penalty": 4.0, "early_stopping": True}]
    choices += [{"length_penalty": -2.0, "min_new_tokens": least} for least in (1, 3)]
    for options in choices:
        [text] = expected(zoo, TEXTS[0], "summarization", sequence_bias={(end,): 0.2}, **options)
        parameters = {"logit_bias": {end: 0.2}, **options}
        assert zoo.post("rewriter", "summarization", TEXTS[0], **parameters) == [{"summary_text": text}]
        [result] = zoo.rpc("Summarize", model="rewriter", texts=TEXTS[:1], parameters=parameters).results
        assert result.text == text
        answers.add(text)
    assert len(answers) == len(choices)
    [text] = expected(zoo, TEXTS[0], "summarization", sequence_bias={(end,): 100.0}, min_length=3)
    assert zoo.post("rewriter", "summarization", TEXTS[0], logit_bias={end: 100}, min_length=3) == [
        {"summary_text": text}
    ]


def test_several_beams_of_several_texts(zoo):
    options = {"num_beams": 4, "num_return_sequences": 2}
    beams = [expected(zoo, text, "summarization", **options) for text in TEXTS]
    outputs = [[{"summary_text": text} for text in own] for own in beams]
    assert zoo.post("rewriter", "summarization", TEXTS, generate_parameters=options) == outputs
    assert zoo.post("rewriter", "summarization", TEXTS[0], generate_parameters=options) == outputs[0]
    assert joined(zoo.events("rewriter", "summarization", TEXTS, **options)) == beams[0] + beams[1]
    results = zoo.rpc("Summarize", model="rewriter", texts=TEXTS, parameters=options).results
    assert [(result.index, result.text) for result in results] == list(enumerate(beams[0] + beams[1]))
    shown = zoo.cli(
        "run", "summarization", "rewriter", TEXTS[0], "-p", f"generate_parameters={json.dumps(options)}"
    )
    assert shown.ok == harmless("\n\n".join(beams[0]), keep="\n\t") + "\n"


def test_a_prefix_of_ones_own_and_truncation(zoo):
    text = "the man went to the store " * 200
    assert zoo.request("rewriter", "translation", text).status_code == 400
    for prefix in ("", "hello "):
        [cut] = expected(zoo, text, prefix=prefix, max_new_tokens=4)
        options = {"prefix": prefix, "truncation": True, "max_new_tokens": 4}
        assert zoo.post("rewriter", "translation", text, **options) == [{"translation_text": cut}]
        assert zoo.rpc("Translate", model="rewriter", texts=[text], **options).results[0].text == cut


def test_text_generation_has_no_prefix_and_takes_beams(zoo):
    [greedy], [searched] = (expected(zoo, TEXTS[0], max_new_tokens=8, num_beams=beams) for beams in (1, 4))
    assert greedy != searched
    hub = zoo.hub("rewriter", "text-generation")
    assert hub.text_generation(TEXTS[0], max_new_tokens=8) == greedy
    assert "".join(hub.text_generation(TEXTS[0], max_new_tokens=8, stream=True)) == greedy
    completion = zoo.openai.completions.create(model="rewriter", prompt=TEXTS[0], max_tokens=8, temperature=0)
    assert completion.choices[0].text == greedy
    outputs = zoo.post("rewriter", "text-generation", TEXTS[0], max_new_tokens=8, num_beams=4)
    assert outputs == [{"generated_text": searched}]
    response = zoo.rpc(
        "Generate", model="rewriter", prompt=TEXTS[0], max_new_tokens=8, parameters={"num_beams": 4}
    )
    assert response.results[0].text == searched

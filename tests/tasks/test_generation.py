import json
import math
from collections import Counter

import pytest
import torch
import transformers

from loramux.errors import InvalidInput
from loramux.parameters import Chat, Message
from tests.support.reference import Reference

PROMPT = "once upon a time"


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def engine(request, engines):
    return engines(request.param)


@pytest.fixture(scope="module")
def reference(engine):
    return Reference(engine.model, "text-generation")


def generate(engine, prompt=PROMPT, **options):
    return engine.ask("text-generation", prompt, **({"max_new_tokens": 20} | options))


def ids(generation):
    return [token.id for token in generation.tokens]


def test_a_seed_fixes_each_sequence_whatever_its_neighbours(engine):
    options = {"temperature": 1.0, "seed": 7, "num_return_sequences": 3, "max_new_tokens": 20}
    alone = generate(engine, **options)
    with engine.paused():
        others = [
            engine.start("text-generation", "hello", temperature=0.5, top_k=3, max_new_tokens=9)
            for _ in range(3)
        ]
        crowded = engine.start("text-generation", PROMPT, **options)
    assert list(map(ids, crowded.result())) == list(map(ids, alone))
    assert len({generation.text for generation in alone}) == 3
    unseeded = others[0].result()[0]
    assert ids(
        generate(engine, "hello", temperature=0.5, top_k=3, max_new_tokens=9, seed=unseeded.seed)[0]
    ) == ids(unseeded)


def test_samples_follow_transformers_distribution(engine, reference):
    logits = reference.outputs(PROMPT).logits[:, -1]
    for step in (
        transformers.TemperatureLogitsWarper(0.5),
        transformers.TopKLogitsWarper(8),
        transformers.TopPLogitsWarper(0.8),
    ):
        logits = step(None, logits)
    expected = logits.softmax(-1)[0]
    options = {"temperature": 0.5, "top_k": 8, "top_p": 0.8, "max_new_tokens": 1, "num_return_sequences": 128}
    counts = Counter(ids(one)[0] for seed in range(8) for one in generate(engine, seed=seed, **options))
    assert counts.keys() == set(expected.nonzero().flatten().tolist())
    assert {id: count / 1024 for id, count in counts.items()} == pytest.approx(
        {id: float(expected[id]) for id in counts}, abs=0.05
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1000, "top_k": 1},
    ],
)
def test_extreme_sampling_is_greedy(engine, reference, options):
    assert ids(generate(engine, **options)[0]) == reference.generate_ids(PROMPT, 20)


def test_a_huge_top_k_is_no_limit_and_nan_is_refused(engine):
    assert (
        generate(engine, temperature=1, seed=1, top_k=10**30)[0].text
        == generate(engine, temperature=1, seed=1)[0].text
    )
    with pytest.raises(InvalidInput, match="temperature"):
        generate(engine, temperature=math.nan)


def test_penalties_and_bias(engine, reference):
    assert ids(generate(engine, repetition_penalty=1.5)[0]) == reference.generate_ids(
        PROMPT, 20, repetition_penalty=1.5
    )
    start = len(reference.prompt_ids(PROMPT))

    def as_openai(input_ids, scores):
        counts = torch.bincount(input_ids[0, start:], minlength=scores.shape[1])
        return scores - 0.3 * counts - 0.5 * (counts > 0) + 4 * (torch.arange(scores.shape[1]) == 70)

    expected = reference.generate_ids(PROMPT, 20, logits_processor=[as_openai])
    assert 70 in expected
    assert (
        ids(generate(engine, frequency_penalty=0.3, presence_penalty=0.5, logit_bias={70: 4})[0]) == expected
    )


def test_log_probabilities_of_prompt_and_answer(engine, reference):
    prompt = "the man went to the store . " * 8
    for _ in range(2):  # The second time, its pages are stored, and must not be used.
        result = generate(engine, prompt, max_new_tokens=3, prompt_logprobs=True, top_logprobs=2)[0]
        tokens = result.prompt + result.tokens
        expected = (
            reference.model(torch.tensor([[token.id for token in tokens]])).logits[0].detach().log_softmax(-1)
        )
        assert tokens[0].logprob is None
        for token, row in zip(tokens[1:], expected, strict=False):
            assert token.logprob == pytest.approx(float(row[token.id]), abs=1e-4)
            assert [other.id for other in token.alternatives] == row.topk(2).indices.tolist()
    scored = generate(engine, prompt, max_new_tokens=0, prompt_logprobs=True)[0]
    assert "".join(token.text for token in scored.prompt if not token.special) == prompt
    assert (scored.text, scored.tokens) == ("", [])


def test_a_stream_joins_to_the_whole_text_without_its_stop_string(engine):
    whole = generate(engine, max_new_tokens=40, ignore_eos=True)[0].text
    stop = whole[11:17]
    call = engine.start(
        "text-generation", PROMPT, max_new_tokens=40, ignore_eos=True, stop=[stop], stream=True
    )
    result = call.result()[0]
    assert "".join(delta.token.text for delta in call.deltas) == result.text == whole[: whole.index(stop)]
    assert [delta.finished for delta in call.deltas] == [None] * (len(call.deltas) - 1) + [result]
    assert result.finish_reason == "stop_sequence"


def test_the_end_token(engine, reference):
    bias = {reference.tokenizer.eos_token_id: 100}
    result = generate(engine, logit_bias=bias)[0]
    assert (result.text, result.finish_reason, result.tokens[0].special) == ("", "eos_token", True)
    assert len(generate(engine, logit_bias=bias, ignore_eos=True)[0].tokens) == 20


def test_limits(engine, reference):
    window, length = engine.engine.info.window, len(reference.prompt_ids(PROMPT))
    assert len(generate(engine, max_new_tokens=None, max_length=15, ignore_eos=True)[0].tokens) == 15 - length
    assert len(generate(engine, [9] * (window - 3), max_new_tokens=None, ignore_eos=True)[0].tokens) == 3
    assert ids(generate(engine, [9] * window + [10, 11], truncate=2)[0]) == reference.generate_ids(
        [10, 11], 20
    )
    refused = [
        ([9] * window, {}, "no room"),
        ([9] * (window - 3), {}, "room for 3"),
        ([10**6], {}, "ids run"),
        ([-1], {}, "ids run"),
    ]
    for prompt, options, cause in [
        *refused,
        (PROMPT, {"logit_bias": {10**6: 1}}, "logit_bias"),
        ([], {}, "empty"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            generate(engine, prompt, **options)


def test_chat_uses_the_template_or_says_that_there_is_none(engine, reference):
    messages = [{"role": "user", "content": "hello {{ 7 * 7 }}"}]
    if reference.tokenizer.chat_template:
        assert generate(engine, Chat([Message(**each) for each in messages]))[0].text == reference.generate(
            messages, 20
        )
    else:
        with pytest.raises(InvalidInput, match="no chat template"):
            generate(engine, Chat([Message(**each) for each in messages]))


def test_a_json_schema_holds_even_a_random_model(engine):
    properties = {"mood": {"enum": ["glad", "sad"]}, "age": {"type": "integer", "minimum": 1, "maximum": 99}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    for result in generate(
        engine, json_schema=schema, temperature=1, seed=0, num_return_sequences=6, max_new_tokens=90
    ):
        answer = json.loads(result.text)
        assert answer["mood"] in ("glad", "sad")
        assert 1 <= answer["age"] <= 99
        assert result.finish_reason == "eos_token"
    with pytest.raises(InvalidInput, match="schema"):
        generate(engine, json_schema={"type": "nonsense"})

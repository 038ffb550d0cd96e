"""Generation in the Hugging Face dialect and over gRPC, held against transformers and PEFT."""

import json

import pytest

from loramux.v1 import inference_pb2 as pb
from tests.api.rpcs import streamed_texts
from tests.api.zoo import CHAT, PROMPT, close_to


def test_greedy_text_on_each_protocol(zoo):
    expected = zoo.expected_generation(PROMPT, 12)
    hub = zoo.hub("writer", "text-generation")
    assert hub.text_generation(PROMPT, max_new_tokens=12) == expected.text
    assert "".join(hub.text_generation(PROMPT, max_new_tokens=12, stream=True)) == expected.text
    assert hub.text_generation(PROMPT, max_new_tokens=12, return_full_text=True) == PROMPT + expected.text
    total = len(expected.prompt_ids) + 12
    assert zoo.post("writer", "text-generation", PROMPT, max_length=total) == [
        {"generated_text": expected.text}
    ]

    for prompt in ({"prompt": PROMPT}, {"prompt_token_ids": expected.prompt_ids}):
        response = zoo.rpc("Generate", model="writer", max_new_tokens=12, **prompt)
        assert [result.text for result in response.results] == [expected.text]
        assert response.results[0].finish_reason == pb.FINISH_REASON_LENGTH
        assert response.usage == pb.Usage(prompt_tokens=len(expected.prompt_ids), generated_tokens=12)
    messages = zoo.rpc("GenerateStream", model="writer", prompt=PROMPT, max_new_tokens=12)
    assert streamed_texts(messages) == [expected.text]
    assert messages[-2].results[0].finish_reason == pb.FINISH_REASON_LENGTH
    assert messages[-1] == pb.GenerateStreamResponse(model="writer@1", usage=response.usage)


def test_chat_over_grpc(zoo):
    response = zoo.rpc("Generate", model="writer", messages=CHAT, max_new_tokens=8)
    assert response.results[0].text == zoo.expected_generation(CHAT, 8).text


def test_details_hold_the_models_own_logprobs(zoo):
    expected = zoo.expected_generation(PROMPT, 6)
    options = {"details": True, "decoder_input_details": True, "top_n_tokens": 3}
    details = (
        zoo.hub("writer", "text-generation").text_generation(PROMPT, max_new_tokens=6, **options).details
    )
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 6, None)
    assert [token.id for token in details.prefill + details.tokens] == expected.prompt_ids + expected.ids
    assert [token.logprob for token in details.prefill + details.tokens] == close_to(expected.logprobs)
    assert [(len(top), top[0]["id"]) for top in details.top_tokens] == [(3, token) for token in expected.ids]

    [result] = zoo.rpc(
        "Generate", model="writer", prompt=PROMPT, max_new_tokens=6, parameters=options
    ).results
    assert not result.prefill[0].HasField("logprob")
    assert [token.logprob for token in [*result.prefill[1:], *result.tokens]] == close_to(
        expected.logprobs[1:]
    )
    assert [token.alternatives[0].id for token in result.tokens] == expected.ids


def test_stream_events_have_the_shape_of_tgi(zoo):
    expected = zoo.expected_generation(PROMPT, 5)
    hub = zoo.hub("writer", "text-generation")
    received = list(hub.text_generation(PROMPT, max_new_tokens=5, stream=True, details=True))
    assert [(event.index, event.token.id) for event in received] == list(enumerate(expected.ids, 1))
    assert [event.generated_text for event in received] == [None] * 4 + [expected.text]
    assert (received[-1].details.finish_reason, received[-1].details.input_length) == (
        "length",
        len(expected.prompt_ids),
    )


def test_the_end_token_has_no_text(zoo):
    [event] = zoo.events("writer", "text-generation", PROMPT, logit_bias={zoo.end_token: 100})
    assert (event["token"]["text"], event["token"]["special"]) == ("", True)
    assert (event["generated_text"], event["details"]["finish_reason"]) == ("", "eos_token")


def test_seeded_sequences_are_the_same_on_each_protocol(zoo):
    options = {"num_return_sequences": 5, "seed": 7, "ignore_eos": True}
    outputs = zoo.post("writer", "text-generation", PROMPT, max_new_tokens=20, **options)
    texts = [output["generated_text"] for output in outputs]
    assert len(set(texts)) == 5

    joined = [""] * 5
    for event in zoo.events("writer", "text-generation", PROMPT, max_new_tokens=20, **options):
        joined[event["sequence"]] += event["token"]["text"]
    assert joined == texts
    request = {"model": "writer", "prompt": PROMPT, "max_new_tokens": 20, "parameters": options}
    assert [result.text for result in zoo.rpc("Generate", **request).results] == texts
    assert streamed_texts(zoo.rpc("GenerateStream", **request)) == texts


def test_several_prompts(zoo):
    prompts = [PROMPT, "The weather"]
    expected = [prompt + zoo.expected_generation(prompt, 5).text for prompt in prompts]
    options = {"max_new_tokens": 5, "return_full_text": True, "num_return_sequences": 2, "do_sample": False}
    assert zoo.post("writer", "text-generation", prompts, **options) == [
        [{"generated_text": text}] * 2 for text in expected
    ]
    ends = {
        event["sequence"]: event["generated_text"]
        for event in zoo.events("writer", "text-generation", prompts, **options)
        if event["details"]
    }
    assert ends == {sequence: expected[sequence // 2] for sequence in range(4)}


@pytest.mark.parametrize(
    ("parameters", "sampled"),
    [
        ({"seed": 3}, False),
        ({"temperature": 0}, False),
        ({"do_sample": False, "temperature": 2}, False),
        ({"do_sample": True}, True),
        ({"temperature": 2}, True),
        ({"top_k": 50}, True),
        ({"top_p": 0.99}, True),
    ],
)
def test_greedy_unless_sampling_is_asked_for(zoo, parameters, sampled):
    [output] = zoo.post("writer", "text-generation", PROMPT, max_new_tokens=1, details=True, **parameters)
    assert (output["details"]["seed"] is not None) == sampled
    [result] = zoo.rpc(
        "Generate", model="writer", prompt=PROMPT, max_new_tokens=1, parameters=parameters
    ).results
    assert result.HasField("seed") == sampled


def test_a_stop_string_that_spans_tokens_is_never_sent(zoo):
    pieces = [
        event["token"]["text"] for event in zoo.events("writer", "text-generation", PROMPT, max_new_tokens=20)
    ]
    whole, cut = "".join(pieces), len("".join(pieces[:8]))
    stop = whole[cut - 1 : cut + 2]
    expected = whole[: whole.index(stop)]

    received = zoo.events("writer", "text-generation", PROMPT, max_new_tokens=20, stop=[stop])
    assert "".join(event["token"]["text"] for event in received) == received[-1]["generated_text"] == expected
    assert received[-1]["details"]["finish_reason"] == "stop_sequence"
    request = {"model": "writer", "prompt": PROMPT, "max_new_tokens": 20, "parameters": {"stop": [stop]}}
    assert zoo.rpc("Generate", **request).results[0].text == expected
    assert streamed_texts(zoo.rpc("GenerateStream", **request)) == [expected]


def test_a_grammar_shapes_the_answer(zoo):
    schema = {"enum": ["yes", "no"]}
    hub = zoo.hub("writer", "text-generation")
    for grammar in ({"type": "json", "value": schema}, {"type": "json_schema", "value": {"schema": schema}}):
        assert json.loads(hub.text_generation(PROMPT, grammar=grammar)) in schema["enum"]
    response = zoo.rpc(
        "Generate", model="writer", prompt=PROMPT, parameters={"json_schema": json.dumps(schema)}
    )
    assert json.loads(response.results[0].text) in schema["enum"]


@pytest.mark.parametrize("parameters", [{"no_repeat_ngram_size": 1}, {"min_new_tokens": 5}])
def test_transformers_rules_hold_on_a_decoder(zoo, parameters):
    # The bias makes a model that would end at once, or one that would repeat itself.
    token = zoo.end_token if "min_new_tokens" in parameters else zoo.expected_generation(PROMPT, 1).ids[0]
    expected = zoo.references["writer"].generate_ids(PROMPT, 8, sequence_bias={(token,): 100.0}, **parameters)
    assert expected.count(token) == 1 and len(expected) > 5
    options = {"logit_bias": {token: 100}, "details": True, **parameters}
    [output] = zoo.post("writer", "text-generation", PROMPT, max_new_tokens=8, **options)
    assert [token["id"] for token in output["details"]["tokens"]] == expected
    [result] = zoo.rpc(
        "Generate", model="writer", prompt=PROMPT, max_new_tokens=8, parameters=options
    ).results
    assert [token.id for token in result.tokens] == expected

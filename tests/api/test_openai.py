"""The OpenAI routes through the `openai` client, held against transformers and PEFT."""

import json
import shutil
from typing import Literal

import openai
import pydantic
import pytest
import safetensors.torch
from huggingface_hub import InferenceClient

from tests.api.rpcs import Rpcs
from tests.api.zoo import CHAT, PROMPT, close_to

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions
GREEDY = {"model": "writer", "temperature": 0}


def test_models(zoo):
    models = {model.id: model for model in zoo.openai.models.list()}
    assert list(models) == ["bert", "llama", "t5", *sorted(zoo.folders)]
    assert (models["bert"].quantization, models["bert"].owned_by) == ("none", "loramux")
    assert "fill-mask" in models["bert"].tasks
    intent = zoo.openai.models.retrieve("intent@1")
    assert (intent.base, intent.owned_by) == ("bert", zoo.tenant.name)
    assert intent.tasks == ["text-classification", "attention"]
    with pytest.raises(openai.NotFoundError, match="nothing"):
        zoo.openai.models.retrieve("nothing")
    assert [model.id for model in zoo.rpc("ListModels").models] == list(models)
    assert zoo.rpc("GetModel", model="intent").model.labels == intent.labels


def test_a_base_says_what_its_weights_take(zoo, base_paths):
    stored = safetensors.torch.load_file(base_paths["llama"] / "model.safetensors")
    expected = pytest.approx(sum(tensor.nbytes for tensor in stored.values()), rel=0.01)
    assert zoo.openai.models.retrieve("llama").weight_bytes == expected
    assert zoo.rpc("GetModel", model="llama").model.weight_bytes == expected
    described = zoo.rpc("GetModel", model="bert").model
    assert (described.layers, described.heads, described.labels) == (2, 4, [])


def test_completion_and_its_defaults(zoo):
    expected = zoo.expected_generation(PROMPT, 16)
    completion = zoo.openai.completions.create(prompt=PROMPT, **GREEDY)
    assert [(choice.text, choice.finish_reason) for choice in completion.choices] == [
        (expected.text, "length")
    ]
    assert completion.model == "writer@1"
    assert (completion.usage.completion_tokens, completion.usage.total_tokens) == (
        16,
        len(expected.prompt_ids) + 16,
    )
    sampled = zoo.openai.completions.create(model="writer", prompt=PROMPT, n=3, seed=1)
    assert len({choice.text for choice in sampled.choices}) == 3


def test_a_stop_string_waits_for_min_tokens(zoo):
    options = {"prompt": PROMPT, "max_tokens": 30, "logprobs": 0, **GREEDY}
    [whole] = zoo.openai.completions.create(**options).choices
    early, late = whole.logprobs.tokens[1], whole.text[whole.logprobs.text_offset[10] :][:6]
    assert zoo.openai.completions.create(stop=[early], **options).usage.completion_tokens <= 2
    answer = zoo.openai.completions.create(stop=[early, late], extra_body={"min_tokens": 10}, **options)
    assert 10 < answer.usage.completion_tokens < 30
    assert whole.text[: whole.logprobs.text_offset[10]].startswith(answer.choices[0].text[:10])
    assert early in answer.choices[0].text


def test_an_adapters_defaults_reach_every_protocol(zoo, tenant, tmp_path):
    folder = shutil.copytree(zoo.folders["writer"], tmp_path / "own")
    settings = {"do_sample": False, "repetition_penalty": 0.1, "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    tenant.upload("own", "llama", folder)
    penalized, plain = (
        zoo.references["writer"].generate(PROMPT, 9, repetition_penalty=x) for x in (0.1, 1.0)
    )
    assert penalized != plain
    for options, expected in (({}, penalized), ({"repetition_penalty": 1.0}, plain)):
        completion = tenant.http.post("/v1/completions", json={"model": "own", "prompt": PROMPT} | options)
        assert completion.json()["choices"][0]["text"] == expected
        rest = tenant.http.post(
            "/v1/models/own/text-generation", json={"inputs": PROMPT, "parameters": options}
        )
        assert rest.json() == [{"generated_text": expected}]
        rpc = Rpcs(zoo.rpc.channel, tenant.key)("Generate", model="own", prompt=PROMPT, parameters=options)
        assert rpc.results[0].text == expected


def test_every_form_of_prompt(zoo):
    prompts = [PROMPT, "The weather"]
    expected = [zoo.expected_generation(prompt, 5) for prompt in prompts]
    for prompt, start in ((prompts, ""), ([each.prompt_ids for each in expected], "<s>")):
        choices = zoo.openai.completions.create(prompt=prompt, n=2, max_tokens=5, echo=True, **GREEDY).choices
        assert [(choice.index, choice.text) for choice in choices] == [
            (index, start + prompts[index // 2] + expected[index // 2].text) for index in range(4)
        ]
    [choice] = zoo.openai.completions.create(prompt=expected[0].prompt_ids, max_tokens=5, **GREEDY).choices
    assert choice.text == expected[0].text


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_echo_scores_the_prompt(zoo, max_tokens):
    expected = zoo.expected_generation(PROMPT, 4)
    options = {"prompt": PROMPT, "max_tokens": max_tokens, "echo": True, "logprobs": 2, **GREEDY}
    [choice] = zoo.openai.completions.create(**options).choices
    length, logprobs = len(expected.prompt_ids), choice.logprobs
    assert logprobs.token_logprobs == close_to(expected.logprobs[: length + max_tokens])
    assert logprobs.top_logprobs[0] is None
    for position in range(1, length):
        token = logprobs.tokens[position]
        assert choice.text[logprobs.text_offset[position] :].startswith(
            token.lstrip() if position == 1 else token
        )
        assert logprobs.top_logprobs[position][token] == logprobs.token_logprobs[position]
    assert logprobs.text_offset[length : length + 1] == [len(PROMPT)][:max_tokens]
    [chunk] = zoo.openai.completions.create(stream=True, **options)
    assert (chunk.choices[0].text, chunk.choices[0].logprobs.tokens) == (choice.text, logprobs.tokens)


@pytest.mark.parametrize("more", [{"echo": True}, {"logprobs": 1}])
def test_streamed_completions_equal_unary_ones(zoo, more):
    options = {"model": "writer", "prompt": [PROMPT, "The weather"], "n": 2, "seed": 5, **more}
    whole = zoo.openai.completions.create(**options)
    *chunks, last = zoo.openai.completions.create(
        stream=True, stream_options={"include_usage": True}, **options
    )
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        if choice.logprobs:
            assert [piece.logprobs.text_offset[0] for piece in pieces] == choice.logprobs.text_offset
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_chat_with_logprobs_unary_and_streamed(zoo):
    expected = zoo.expected_generation(CHAT, 8)
    options = {
        "messages": CHAT,
        "max_completion_tokens": 8,
        "logprobs": True,
        "top_logprobs": 2,
        "n": 2,
        **GREEDY,
    }
    whole = zoo.openai.chat.completions.create(**options)
    chunks = list(
        zoo.openai.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    )
    assert chunks[-1].usage == whole.usage
    assert whole.usage.prompt_tokens == len(expected.prompt_ids)
    for choice in whole.choices:
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        content = choice.logprobs.content
        assert [token.logprob for token in content] == close_to(expected.logprobs[-8:])
        assert (
            bytes(byte for token in content for byte in token.bytes).decode(errors="replace") == expected.text
        )
        assert all(
            len(token.top_logprobs) == 2 and token.top_logprobs[0].token == token.token for token in content
        )

        opening, *pieces = (
            chunk.choices[0] for chunk in chunks[:-1] if chunk.choices[0].index == choice.index
        )
        assert opening.delta.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == expected.text
        assert [piece.logprobs.content[0].bytes for piece in pieces] == [token.bytes for token in content]
        assert pieces[-1].finish_reason == choice.finish_reason == "length"


def test_content_parts_and_the_developer_role(zoo):
    parts = [{"type": "text", "text": "Say"}, {"type": "text", "text": "hello"}]
    sent = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Say\nhello"}]
    message = zoo.openai.chat.completions.create(messages=sent, max_tokens=6, **GREEDY).choices[0].message
    assert message.content == zoo.expected_generation(meant, 6).text
    assert zoo.openai.chat.completions.create(
        messages=[*sent, message, *CHAT], max_tokens=1, **GREEDY
    ).choices


def test_bias_penalties_and_ignore_eos_reach_the_engine(zoo):
    def complete(**options):
        return zoo.openai.completions.create(prompt=PROMPT, max_tokens=8, **GREEDY, **options)

    ending = {str(zoo.end_token): 100}
    ended = complete(logit_bias=ending)
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")
    assert complete(logit_bias=ending, extra_body={"ignore_eos": True}).usage.completion_tokens == 8
    assert complete(logit_bias=ending, extra_body={"min_tokens": 3}).usage.completion_tokens == 4
    plain = complete().choices[0].text
    for rewarding in ({"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.05}):
        assert complete(extra_body=rewarding).choices[0].text != plain


def test_response_format_from_both_clients(zoo, server):
    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"]

    completion = zoo.openai.chat.completions.parse(
        messages=CHAT, response_format=Verdict, max_tokens=99, **GREEDY
    )
    assert completion.choices[0].message.parsed.answer in ("yes", "no")

    hub = InferenceClient(base_url=f"{server.url}/v1", api_key=zoo.tenant.key)
    shape = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": {"enum": ["yes"]}}}
    chunks = hub.chat_completion(CHAT, response_format=shape, max_tokens=99, stream=True, **GREEDY)
    assert json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)) == "yes"

    loose = zoo.openai.chat.completions.create(
        messages=CHAT, response_format={"type": "json_object"}, max_tokens=5, **GREEDY
    )
    assert loose.choices[0].message.content.startswith("{")


def test_a_stream_ends_with_done_and_fails_early_with_a_status(zoo):
    body = {"prompt": PROMPT, "max_tokens": 2, "stream": True, **GREEDY}
    assert zoo.tenant.http.post("/v1/completions", json=body).text.endswith("\n\ndata: [DONE]\n\n")
    with pytest.raises(openai.BadRequestError) as raised:
        zoo.openai.completions.create(**body | {"model": "intent"})
    assert raised.value.code == "unsupported_task"

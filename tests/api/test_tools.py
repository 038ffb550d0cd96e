"""Tools, thinking and the Responses API, through OpenAI's client and gRPC, on an adapter that has learnt to call."""

import json
from typing import Literal

import grpc
import jsonschema
import openai
import pydantic
import pytest

from tests.support.chat_templates import (
    CITIES,
    CONCLUSION,
    LLAMA,
    QUESTION,
    REMARK,
    THOUGHT,
    WEATHER,
    cities_of,
)

AGENT = {"model": "agent", "temperature": 0}
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}


class Switch(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    on: bool


def chat(client, streamed, **fields):
    if not streamed:
        return client.chat.completions.create(**AGENT | fields).choices[0]
    with client.chat.completions.stream(**AGENT | fields) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_two_turn_loop(agent, streamed):
    first = chat(agent.openai, streamed, messages=[QUESTION], tools=[WEATHER])
    message = first.message
    assert (first.finish_reason, message.content, message.reasoning_content) == (
        "tool_calls",
        REMARK,
        THOUGHT,
    )
    assert cities_of(message.tool_calls) == CITIES
    assert len({call.id for call in message.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "happy"} for call in message.tool_calls]
    for earlier in (message, message.model_dump()):
        second = chat(agent.openai, streamed, messages=[QUESTION, earlier, *results], tools=[WEATHER])
        assert (second.finish_reason, second.message.content) == ("stop", CONCLUSION)
        assert not second.message.tool_calls


def test_each_tool_choice(agent):
    def calls(**fields):
        choice = chat(agent.openai, False, messages=[QUESTION], tools=[WEATHER], max_tokens=200, **fields)
        return choice.message.tool_calls and cities_of(choice.message.tool_calls)

    assert calls(parallel_tool_calls=False) == CITIES[:1]
    assert calls(tool_choice="none") is None


@pytest.mark.parametrize("named", [False, True])
def test_a_required_call_is_valid_even_at_random(agent, named):
    tools = [openai.pydantic_function_tool(Switch, name=name) for name in ("lamp", "lamp_2")]
    choice = {"type": "function", "function": {"name": "lamp_2"}} if named else "required"
    fields = {"tools": tools, "tool_choice": choice, "reasoning_effort": "none", "temperature": 50, "seed": 1}
    answer = agent.openai.chat.completions.parse(model="agent", messages=[QUESTION], n=6, **fields)
    for each in answer.choices:
        calls = each.message.tool_calls
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
        assert all(isinstance(call.function.parsed_arguments, Switch) for call in calls)
        assert not named or [call.function.name for call in calls] == ["lamp_2"]


def test_a_call_that_is_cut_off_says_so(agent):
    whole = agent.openai.chat.completions.create(**AGENT, messages=[QUESTION], tools=[WEATHER])
    cut = chat(
        agent.openai,
        False,
        messages=[QUESTION],
        tools=[WEATHER],
        max_tokens=whole.usage.completion_tokens - 20,
    )
    assert cut.finish_reason == "length"


def test_a_schema_binds_the_answer_and_not_the_thinking(agent):
    fields = AGENT | {"messages": [QUESTION], "tools": [WEATHER], "tool_choice": "none"}
    schema = {
        "type": "json_schema",
        "json_schema": {"schema": Switch.model_json_schema() | {"additionalProperties": False}},
    }
    for options, thought in (
        ({}, THOUGHT),
        ({"reasoning_effort": "none"}, None),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, None),
    ):
        message = chat(agent.openai, False, **fields, response_format=schema, **options).message
        assert getattr(message, "reasoning_content", None) == thought
        Switch.model_validate_json(message.content)


@pytest.mark.parametrize("rpc", ["Generate", "GenerateStream"])
def test_a_loop_over_grpc(agent, rpc):
    function = WEATHER["function"]
    options = {"tools": [function | {"parameters": json.dumps(function["parameters"])}]}

    def ask(*messages):
        answer = agent.rpc(rpc, model="agent", messages=[QUESTION, *messages], chat=options)
        results = [
            result for each in (answer if isinstance(answer, list) else [answer]) for result in each.results
        ]
        calls = {}
        for piece in (piece for result in results for piece in result.tool_calls):
            call = calls.setdefault(piece.index, {"id": piece.id, "name": piece.name, "arguments": ""})
            call["arguments"] += piece.arguments
        texts = {"content": "text", "reasoning_content": "reasoning_content"}
        joined = {name: "".join(getattr(result, own) for result in results) for name, own in texts.items()}
        return {"role": "assistant", "tool_calls": list(calls.values()), **joined}

    first = ask()
    assert (first["content"], first["reasoning_content"]) == (REMARK, THOUGHT)
    assert cities_of([{"function": call} for call in first["tool_calls"]]) == CITIES
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "happy"} for call in first["tool_calls"]
    ]
    assert ask(first, *results)["content"] == CONCLUSION
    refusal = agent.rpc.refusal(rpc, model="llama", messages=[QUESTION], chat=options)
    assert (refusal.code(), "ignores `tools`" in refusal.details()) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        True,
    )


def respond(client, streamed, **fields):
    if not streamed:
        return client.responses.create(**AGENT | fields)
    with client.responses.stream(**AGENT | fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    for kind, whole in (
        ("output_text", response.output_text),
        ("function_call_arguments", "".join(getattr(item, "arguments", "") for item in response.output)),
    ):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == whole
    return response


@pytest.mark.parametrize("streamed", [False, True])
def test_a_two_turn_loop_of_responses(agent, streamed):
    first = respond(agent.openai, streamed, input=QUESTION["content"], tools=[FLAT_WEATHER], store=False)
    thinking, _, *calls = first.output
    assert (first.status, thinking.content[0].text, first.output_text) == ("completed", THOUGHT, REMARK)
    assert [json.loads(call.arguments)["city"] for call in calls] == CITIES
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "happy"} for call in calls]
    second = respond(agent.openai, streamed, input=[QUESTION, *first.output, *results], tools=[FLAT_WEATHER])
    assert second.output_text == CONCLUSION

    # The same conversation as a chat has the same prompt.
    earlier = chat(agent.openai, False, messages=[QUESTION], tools=[WEATHER]).message.model_dump()
    messages = [QUESTION, earlier, *[{"role": "tool", "content": "happy"}] * 2]
    counted = agent.tenant.http.post(
        "/tokenize", json={"model": "agent", "messages": messages, "tools": [WEATHER]}
    )
    assert second.usage.input_tokens == counted.json()["count"]
    again = respond(agent.openai, streamed, input=QUESTION["content"], tools=[FLAT_WEATHER]).usage
    assert again.input_tokens - 16 <= again.input_tokens_details.cached_tokens < again.input_tokens


def test_responses_fit_openais_own_types(agent):
    body = AGENT | {"input": QUESTION["content"], "tools": [FLAT_WEATHER], "metadata": {"a": "b"}}
    response = agent.tenant.http.post("/v1/responses", json=body).json()
    assert openai.types.responses.Response.model_validate(response).metadata == {"a": "b"}
    events = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for event in agent.tenant.http.post("/v1/responses", json=body | {"stream": True}).text.split("\n\n")[
        :-1
    ]:
        name, data = event.split("\n")
        assert f"event: {events.validate_json(data.removeprefix('data: ')).type}" == name


def test_responses_give_text_and_structure_and_store_nothing(zoo):
    fields = {"model": "writer", "input": "Say hello", "temperature": 0}
    expected = zoo.expected_generation(
        [{"role": "system", "content": "Hm"}, {"role": "user", "content": "Say hello"}], 6
    )
    response = zoo.openai.responses.create(**fields, instructions="Hm", max_output_tokens=6)
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    assert (response.incomplete_details.reason, response.usage.output_tokens) == ("max_output_tokens", 6)
    parsed = zoo.openai.responses.parse(**fields, text_format=Switch)
    jsonschema.validate(json.loads(parsed.output_text), Switch.model_json_schema())
    assert isinstance(parsed.output_parsed, Switch)
    with pytest.raises(
        openai.BadRequestError, match=r"`previous_response_id` is not supported\. Nothing is stored"
    ):
        zoo.openai.responses.create(**fields, previous_response_id=response.id)


def test_a_template_named_tool_use_is_used_for_tools(zoo, tenant):
    files = {path.name: path.read_bytes() for path in zoo.folders["writer"].iterdir()}
    files |= {"chat_template.jinja": b"plain", "additional_chat_templates/tool_use.jinja": LLAMA.encode()}
    parts = [("files", each) for each in files.items()]
    tenant.http.post("/v1/adapters/two/versions?base=llama", files=parts).raise_for_status()

    def prompt(**fields):
        tokens = tenant.http.post("/tokenize", json={"model": "two", "messages": [QUESTION], **fields}).json()
        return tenant.http.post("/detokenize", json={"model": "two", "tokens": tokens["tokens"]}).json()[
            "prompt"
        ]

    assert prompt() == "plain"
    assert prompt(tools=[WEATHER]).startswith("[tool] weather\n[user]")


def test_stop_token_ids_and_continuing_a_message(zoo):
    expected = zoo.expected_generation("Once upon", 8)
    at = max(at for at, id in enumerate(expected.ids) if id not in expected.ids[:at])
    fields = {"model": "writer", "prompt": "Once upon", "temperature": 0, "max_tokens": 8}
    stopped = zoo.tenant.http.post(
        "/v1/completions", json=fields | {"stop_token_ids": [expected.ids[at]]}
    ).json()
    assert (stopped["choices"][0]["finish_reason"], stopped["usage"]["completion_tokens"]) == ("stop", at + 1)
    assert stopped["choices"][0]["text"] == zoo.expected_generation("Once upon", at).text

    messages = [QUESTION | {"type": "text"}, {"role": "assistant", "content": "Once upon"}]
    tokenizer = zoo.references["writer"].tokenizer
    for options in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        ids = tokenizer.apply_chat_template(messages, **options).input_ids
        harmless = {"min_p": 0, "user": "u", "store": False, "metadata": {"a": "b"}}
        continued = chat(
            zoo.openai, False, model="writer", messages=messages, max_tokens=5, extra_body=options | harmless
        )
        completed = zoo.tenant.http.post(
            "/v1/completions", json=fields | {"prompt": ids, "max_tokens": 5}
        ).json()
        assert continued.message.content == completed["choices"][0]["text"]

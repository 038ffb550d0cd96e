"""The gRPC messages of the tasks that generate text: requests to `Work`, and results to `Generation`."""

import dataclasses
from collections import defaultdict
from itertools import chain
from typing import Any, get_args

from loramux.api.conversation import Effort, make_chat, template_tool, tool_choice
from loramux.api.generation import checked_schema, generation_parameters, show_token, show_tokens
from loramux.api.json_text import parse_json
from loramux.api.tasks.base import Work, message_fields, optional
from loramux.errors import InvalidInput
from loramux.jobs import Delta, Generation, Token, ToolCall, join_calls, join_reasoning
from loramux.parameters import (
    MAX_MESSAGES,
    MAX_SCHEMA_BYTES,
    MAX_TOOLS,
    Chat,
    GenerationParameters,
    Message,
    Seq2SeqParameters,
    check_biases,
    check_range,
)


def generation_work(request: Any) -> Work:
    if bool(request.prompt) + bool(request.messages) + bool(request.prompt_token_ids) != 1:
        raise InvalidInput("Give exactly one of `prompt`, `messages` and `prompt_token_ids`, and not empty.")
    if request.messages:
        return Work([_chat(request)], _parameters(request))
    if request.HasField("chat"):
        raise InvalidInput("`chat` goes with `messages`.")
    return Work([request.prompt or list(request.prompt_token_ids)], _parameters(request))


def _chat(request: Any) -> Chat:
    options = request.chat
    check_range("the number of `messages`", len(request.messages), 0, MAX_MESSAGES)
    check_range(
        "the number of tool calls", sum(len(each.tool_calls) for each in request.messages), 0, MAX_MESSAGES
    )
    check_range("the number of `tools`", len(options.tools), 0, MAX_TOOLS)
    check_range("the number of `allowed_tools`", len(options.allowed_tools), 0, MAX_TOOLS)
    check_range("the bytes of `chat`", options.ByteSize(), 0, 2 * MAX_SCHEMA_BYTES)
    if options.reasoning_effort not in ("", *get_args(Effort)):
        raise InvalidInput(f"`reasoning_effort` must be one of {', '.join(get_args(Effort))}.")
    variables = parse_json(options.template_kwargs.encode() or b"{}", "`template_kwargs`")
    if not isinstance(variables, dict):
        raise InvalidInput("`template_kwargs` must be a JSON object.")
    tools = [
        template_tool(
            each.name,
            each.description or None,
            checked_schema("parameters", each.parameters) if each.parameters else None,
        )
        for each in options.tools
    ]
    mode = message_fields(options, ["tool_choice"]).get("tool_choice")
    return make_chat(
        messages=[_message(index, message) for index, message in enumerate(request.messages)],
        tools=tools,
        template_variables=variables,
        reasoning_effort=options.reasoning_effort or None,
        add_generation_prompt=optional(options, "add_generation_prompt"),
        continue_final_message=options.continue_final_message,
        **tool_choice(mode, list(options.allowed_tools) or None, optional(options, "parallel_tool_calls")),
    )


def _message(index: int, message: Any) -> Message:
    if message.role not in ("system", "user", "assistant", "tool"):
        raise InvalidInput(f"`messages[{index}].role` must be 'system', 'user', 'assistant' or 'tool'.")
    calls = [ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls]
    return Message(
        message.role, message.content, None, message.reasoning_content, calls, message.tool_call_id
    )


def seq2seq_work(request: Any) -> Work:
    values = message_fields(request, Seq2SeqParameters.__dataclass_fields__)
    return Work(list(request.texts), Seq2SeqParameters(_parameters(request), **values))


def _parameters(request: Any) -> GenerationParameters:
    options = request.parameters
    check_biases(len(options.logit_bias))
    values = message_fields(options, GenerationParameters.__dataclass_fields__) | {
        "max_new_tokens": optional(request, "max_new_tokens"),
        "top_logprobs": options.top_n_tokens,
        "prompt_logprobs": options.decoder_input_details,
        "json_schema": checked_schema("json_schema", options.json_schema) if options.json_schema else None,
    }
    return generation_parameters(values, stream=request.DESCRIPTOR.name.endswith("StreamRequest"))


def whole_results(request: Any, results: list[list[Generation]]) -> list[Any]:
    sequences = enumerate(chain.from_iterable(results))
    return [_result(request, index, whole.tokens, whole) for index, whole in sequences]


def streamed_results(request: Any, deltas: list[Delta]) -> list[Any]:
    by_sequence: defaultdict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        by_sequence[delta.index].append(delta)
    return [
        _result(request, index, [delta.token for delta in own], own[-1].finished)
        for index, own in by_sequence.items()
    ]


def _token(token: Token) -> dict[str, Any]:
    return show_token(token) | {"alternatives": show_tokens(token.alternatives)}


def _result(request: Any, index: int, tokens: list[Token], end: Generation | None) -> dict[str, Any]:
    result = {
        "index": index,
        "text": "".join(token.text for token in tokens),
        "generated_tokens": len(tokens),
        "reasoning_content": join_reasoning(tokens),
        "tool_calls": [dataclasses.asdict(call) for call in join_calls(tokens)],
    }
    if request.parameters.details or request.parameters.top_n_tokens:
        result["tokens"] = [_token(token) for token in tokens]
    if end:
        result |= {
            "finish_reason": f"FINISH_REASON_{end.finish_reason.upper()}",
            "seed": end.seed,
            "prefill": [_token(token) for token in end.prompt],
        }
    return result

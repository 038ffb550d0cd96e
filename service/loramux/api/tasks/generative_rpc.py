"""The gRPC messages of the tasks that generate text: requests to `Work`, and results to `Generation`."""

from collections import defaultdict
from itertools import chain
from typing import Any

from loramux.api.generation import checked_schema, generation_parameters, show_token, show_tokens
from loramux.api.tasks.base import Work, message_fields, optional
from loramux.errors import InvalidInput
from loramux.jobs import Delta, Generation, Token
from loramux.parameters import (
    MAX_MESSAGES,
    Chat,
    GenerationParameters,
    Seq2SeqParameters,
    check_biases,
    check_range,
)


def generation_work(request: Any) -> Work:
    if bool(request.prompt) + bool(request.messages) + bool(request.prompt_token_ids) != 1:
        raise InvalidInput("Give exactly one of `prompt`, `messages` and `prompt_token_ids`, and not empty.")
    check_range("the number of `messages`", len(request.messages), 0, MAX_MESSAGES)
    for index, message in enumerate(request.messages):
        if message.role not in ("system", "user", "assistant"):
            raise InvalidInput(f"`messages[{index}].role` must be 'system', 'user' or 'assistant'.")
    messages = [{"role": message.role, "content": message.content} for message in request.messages]
    prompt = Chat(messages) if messages else request.prompt or list(request.prompt_token_ids)
    return Work([prompt], _parameters(request))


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

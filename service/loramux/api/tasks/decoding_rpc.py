"""What the tasks that write text share on gRPC: the messages `GenerationParameters` and `Generation`."""

from collections import defaultdict
from itertools import chain
from typing import Any

from loramux.api.generation import checked_schema
from loramux.api.tasks.base import optional
from loramux.api.tasks.decoding import PLAIN_OPTIONS, choose_decoding, show_token, show_tokens
from loramux.api.wire import given
from loramux.jobs import Delta, Generation, Token
from loramux.parameters import GenerationParameters, check_biases

_OPTIONAL_FIELDS = (
    *PLAIN_OPTIONS,
    "truncate",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
)


def generation_parameters(request: Any) -> GenerationParameters:
    """From any request that has `max_new_tokens` and `parameters`."""
    options = request.parameters
    check_biases(len(options.logit_bias))
    arguments = given(
        **{name: optional(options, name) for name in _OPTIONAL_FIELDS},
        max_new_tokens=optional(request, "max_new_tokens"),
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=dict(options.logit_bias),
        stop=list(options.stop) or None,
        ignore_eos=options.ignore_eos,
        top_logprobs=options.top_n_tokens,
        prompt_logprobs=options.decoder_input_details,
        json_schema=checked_schema("json_schema", options.json_schema) if options.json_schema else None,
    )
    stream = request.DESCRIPTOR.name.endswith("StreamRequest")
    return choose_decoding(optional(options, "do_sample"), stream, arguments)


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

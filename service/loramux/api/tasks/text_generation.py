"""Generation as text-generation-inference speaks it, and as gRPC does."""

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from loramux.api.generation import SamplingOptions, checked_schema, finite_logprob
from loramux.api.tasks.base import (
    Stream,
    Streaming,
    TaskRequest,
    WireTask,
    Work,
    as_list,
    optional,
    shaped_like,
)
from loramux.api.wire import Ignored, Int32, Items, Only, Wire, given
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Delta, FinishReason, Generation, Token
from loramux.parameters import Chat, GenerationParameters, check_range
from loramux.v1 import inference_pb2


class Grammar(Wire):
    type: Literal["json", "json_schema"]
    value: dict[str, Any] | str
    """A JSON Schema. With `json_schema` it may be wrapped as `{"name", "schema"}`."""

    def as_schema(self) -> dict[str, Any]:
        schema = checked_schema("grammar.value", self.value)
        if self.type == "json_schema" and "schema" in schema:
            return checked_schema("grammar.value.schema", schema["schema"])
        return schema


class GenerationOptions(SamplingOptions):
    max_new_tokens: Int32 | None = None
    """Default 256, or what fits in the window."""
    max_length: Int32 | None = None
    """The limit for prompt and answer together."""
    num_return_sequences: Int32 | None = None
    do_sample: bool | None = None
    """By default, true if `temperature`, `top_k`, `top_p` or several sequences are asked for."""
    grammar: Grammar | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    """Adds the prompt's tokens to `details`."""
    top_n_tokens: Int32 | None = None
    """Adds this many of the likeliest tokens at each position to `details`."""
    best_of: Annotated[Any, Only(1)] = None
    num_beams: Annotated[Any, Only(1)] = None
    typical_p: Annotated[Any, Only(1.0)] = None
    watermark: Annotated[Any, Only(False)] = None
    truncation: Annotated[Any, Only(False, "do_not_truncate", advice="Use `truncate`.")] = None
    pad_token_id: Ignored = None


_NO_OPTIONS = GenerationOptions()


class GenerationRequest(TaskRequest):
    inputs: str | Items[str]
    parameters: GenerationOptions | None = None
    stream: bool | None = None
    """Answers with server-sent events."""

    def work(self) -> Work:
        options = self.parameters or _NO_OPTIONS
        if self.stream:
            check_range("max_new_tokens", options.max_new_tokens, 1)
        arguments = options.shared_parameters() | given(
            max_new_tokens=options.max_new_tokens,
            max_length=options.max_length,
            num_return_sequences=options.num_return_sequences,
            temperature=options.temperature,
            top_logprobs=options.top_n_tokens,
            prompt_logprobs=options.decoder_input_details,
            json_schema=options.grammar and options.grammar.as_schema(),
        )
        return Work(as_list(self.inputs), _parameters(options.do_sample, arguments))

    def respond(self, answer: Answer) -> Any:
        results = [
            [self._output(prompt, generation) for generation in generations]
            for prompt, generations in zip(as_list(self.inputs), answer.results, strict=True)
        ]
        return shaped_like(self.inputs, results)

    async def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        counts: Counter[int] = Counter()
        async for deltas in stream:
            events = []
            for delta in deltas:
                counts[delta.index] += 1
                events.append(self._event(delta, counts[delta.index]))
            yield events

    def _text(self, prompt: str, generation: Generation) -> str:
        return (
            prompt + generation.text if (self.parameters or _NO_OPTIONS).return_full_text else generation.text
        )

    def _output(self, prompt: str, generation: Generation) -> dict[str, Any]:
        options = self.parameters or _NO_OPTIONS
        output: dict[str, Any] = {"generated_text": self._text(prompt, generation)}
        if options.details or options.decoder_input_details or options.top_n_tokens:
            output["details"] = _summary(generation) | {"tokens": _tokens(generation.tokens)}
            if options.top_n_tokens:
                output["details"]["top_tokens"] = [_tokens(token.alternatives) for token in generation.tokens]
        return output

    def _event(self, delta: Delta, position: int) -> dict[str, Any]:
        event = {
            "index": position,
            "sequence": delta.index,
            "token": _token(delta.token),
            "generated_text": None,
            "details": None,
        }
        if delta.token.alternatives:
            event["top_tokens"] = _tokens(delta.token.alternatives)
        if delta.finished:
            sequences = (self.parameters or _NO_OPTIONS).num_return_sequences or 1
            prompt = as_list(self.inputs)[delta.index // sequences]
            event |= {
                "generated_text": self._text(prompt, delta.finished),
                "details": _summary(delta.finished),
            }
        return event


class GeneratedToken(BaseModel):
    id: int
    text: str
    logprob: float | None
    special: bool


class GenerationSummary(BaseModel):
    finish_reason: FinishReason
    generated_tokens: int
    input_length: int
    seed: int | None
    prefill: list[GeneratedToken]


class GenerationDetails(GenerationSummary):
    tokens: list[GeneratedToken]
    top_tokens: list[list[GeneratedToken]] | None = None


class GeneratedText(BaseModel):
    generated_text: str
    details: GenerationDetails | None = None


class GenerationEvent(BaseModel):
    """`sequence` counts from 0, through each input's sequences; `index` counts its tokens from 1."""

    index: int
    sequence: int
    token: GeneratedToken
    top_tokens: list[GeneratedToken] | None = None
    generated_text: str | None
    details: GenerationSummary | None


def _parameters(do_sample: bool | None, arguments: dict[str, Any]) -> GenerationParameters:
    """`arguments` holds only what the caller gave."""
    if do_sample is None:
        asked = not arguments.keys().isdisjoint(("temperature", "top_k", "top_p"))
        do_sample = asked or arguments.get("num_return_sequences", 1) > 1
    temperature = arguments.pop("temperature", 1.0)
    return GenerationParameters(temperature=temperature if do_sample else 0.0, **arguments)


def _token(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": finite_logprob(token), "special": token.special}


def _tokens(tokens: list[Token]) -> list[dict[str, Any]]:
    return [_token(token) for token in tokens]


def _summary(generation: Generation) -> dict[str, Any]:
    return {
        "finish_reason": generation.finish_reason,
        "generated_tokens": len(generation.tokens),
        "input_length": generation.prompt_tokens,
        "seed": generation.seed,
        "prefill": _tokens(generation.prompt),
    }


_RpcRequest = inference_pb2.GenerateRequest | inference_pb2.GenerateStreamRequest
_OPTIONAL_FIELDS = (
    "max_length",
    "truncate",
    "num_return_sequences",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "repetition_penalty",
)


def _rpc_work(request: _RpcRequest) -> Work:
    options = request.parameters
    max_new_tokens = optional(request, "max_new_tokens")
    if isinstance(request, inference_pb2.GenerateStreamRequest):
        check_range("max_new_tokens", max_new_tokens, 1)
    arguments = given(
        **{name: optional(options, name) for name in _OPTIONAL_FIELDS},
        max_new_tokens=max_new_tokens,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=dict(options.logit_bias),
        stop=list(options.stop),
        ignore_eos=options.ignore_eos,
        top_logprobs=options.top_n_tokens,
        prompt_logprobs=options.decoder_input_details,
        json_schema=checked_schema("json_schema", options.json_schema) if options.json_schema else None,
    )
    return Work([_rpc_input(request)], _parameters(optional(options, "do_sample"), arguments))


def _rpc_input(request: _RpcRequest) -> str | list[int] | Chat:
    if bool(request.prompt) + bool(request.messages) + bool(request.prompt_token_ids) != 1:
        raise InvalidInput("Give exactly one of `prompt`, `messages` and `prompt_token_ids`, and not empty.")
    for index, message in enumerate(request.messages):
        if message.role not in ("system", "user", "assistant"):
            raise InvalidInput(f"`messages[{index}].role` must be 'system', 'user' or 'assistant'.")
    if request.messages:
        return Chat([{"role": message.role, "content": message.content} for message in request.messages])
    return request.prompt or list(request.prompt_token_ids)


def _rpc_token(token: Token) -> dict[str, Any]:
    return _token(token) | {"alternatives": _tokens(token.alternatives)}


def _rpc_result(
    request: _RpcRequest, index: int, tokens: list[Token], end: Generation | None
) -> dict[str, Any]:
    result = {
        "index": index,
        "text": "".join(token.text for token in tokens),
        "generated_tokens": len(tokens),
    }
    if request.parameters.details or request.parameters.top_n_tokens:
        result["tokens"] = [_rpc_token(token) for token in tokens]
    if end:
        result |= {
            "finish_reason": f"FINISH_REASON_{end.finish_reason.upper()}",
            "seed": end.seed,
            "prefill": [_rpc_token(token) for token in end.prompt],
        }
    return result


def _rpc_results(request: _RpcRequest, results: list[list[Generation]]) -> list[Any]:
    return [_rpc_result(request, index, whole.tokens, whole) for index, whole in enumerate(results[0])]


def _rpc_deltas(request: _RpcRequest, deltas: list[Delta]) -> list[Any]:
    by_sequence: defaultdict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        by_sequence[delta.index].append(delta)
    return [
        _rpc_result(request, index, [delta.token for delta in own], own[-1].finished)
        for index, own in by_sequence.items()
    ]


TASK = WireTask(
    name="text-generation",
    summary="Continue a text",
    request=GenerationRequest,
    response=list[GeneratedText] | list[list[GeneratedText]],
    rpc="Generate",
    rpc_work=_rpc_work,
    rpc_results=_rpc_results,
    streaming=Streaming(event=GenerationEvent, rpc="GenerateStream", rpc_results=_rpc_deltas),
)

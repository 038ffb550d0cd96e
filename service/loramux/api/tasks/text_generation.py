"""Generation as text-generation-inference speaks it, and as gRPC does."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any

from pydantic import BaseModel

from loramux.api.tasks import decoding, decoding_rpc
from loramux.api.tasks.base import Stream, Streaming, TaskRequest, WireTask, Work, as_list, shaped_like
from loramux.api.tasks.decoding import GeneratedToken, show_tokens
from loramux.api.wire import Int32, Items, Only
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Generation
from loramux.parameters import MAX_MESSAGES, Chat, check_range
from loramux.v1 import inference_pb2


class GenerationOptions(decoding.DecodingOptions):
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    """Adds the prompt's tokens to `details`."""
    top_n_tokens: Int32 | None = None
    """Adds this many of the likeliest tokens at each position to `details`."""
    truncation: Annotated[Any, Only(False, "do_not_truncate", advice="Use `truncate`.")] = None


_NO_OPTIONS = GenerationOptions()


class GenerationRequest(TaskRequest):
    inputs: str | Items[str]
    parameters: GenerationOptions | None = None
    stream: bool | None = None
    """Answers with server-sent events."""

    def work(self) -> Work:
        options = self.parameters or _NO_OPTIONS
        parameters = options.generation_parameters(
            self.stream, top_logprobs=options.top_n_tokens, prompt_logprobs=options.decoder_input_details
        )
        return Work(as_list(self.inputs), parameters)

    def respond(self, answer: Answer) -> Any:
        results = [
            [self._output(prompt, generation) for generation in generations]
            for prompt, generations in zip(as_list(self.inputs), answer.results, strict=True)
        ]
        return shaped_like(self.inputs, results)

    def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        prompts, each = as_list(self.inputs), (self.parameters or _NO_OPTIONS).num_return_sequences or 1
        return decoding.token_events(stream, lambda index, end: self._text(prompts[index // each], end))

    def _text(self, prompt: str, generation: Generation) -> str:
        return (
            prompt + generation.text if (self.parameters or _NO_OPTIONS).return_full_text else generation.text
        )

    def _output(self, prompt: str, generation: Generation) -> dict[str, Any]:
        options = self.parameters or _NO_OPTIONS
        output: dict[str, Any] = {"generated_text": self._text(prompt, generation)}
        if options.details or options.decoder_input_details or options.top_n_tokens:
            output["details"] = decoding.show_summary(generation) | {"tokens": show_tokens(generation.tokens)}
            if options.top_n_tokens:
                output["details"]["top_tokens"] = [
                    show_tokens(token.alternatives) for token in generation.tokens
                ]
        return output


class GenerationDetails(decoding.GenerationSummary):
    tokens: list[GeneratedToken]
    top_tokens: list[list[GeneratedToken]] | None = None


class GeneratedText(BaseModel):
    generated_text: str
    details: GenerationDetails | None = None


_RpcRequest = inference_pb2.GenerateRequest | inference_pb2.GenerateStreamRequest


def _rpc_input(request: _RpcRequest) -> str | list[int] | Chat:
    if bool(request.prompt) + bool(request.messages) + bool(request.prompt_token_ids) != 1:
        raise InvalidInput("Give exactly one of `prompt`, `messages` and `prompt_token_ids`, and not empty.")
    check_range("the number of `messages`", len(request.messages), 0, MAX_MESSAGES)
    for index, message in enumerate(request.messages):
        if message.role not in ("system", "user", "assistant"):
            raise InvalidInput(f"`messages[{index}].role` must be 'system', 'user' or 'assistant'.")
    if request.messages:
        return Chat([{"role": message.role, "content": message.content} for message in request.messages])
    return request.prompt or list(request.prompt_token_ids)


TASK = WireTask(
    name="text-generation",
    summary="Continue a text",
    request=GenerationRequest,
    response=list[GeneratedText] | list[list[GeneratedText]],
    rpc="Generate",
    rpc_work=lambda request: Work([_rpc_input(request)], decoding_rpc.generation_parameters(request)),
    rpc_results=decoding_rpc.whole_results,
    streaming=Streaming(decoding.GenerationEvent, "GenerateStream", decoding_rpc.streamed_results),
)

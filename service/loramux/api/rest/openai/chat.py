from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from loramux.api.conversation import Conversation, ToolMode, tool_choice
from loramux.api.generation import finite_logprob
from loramux.api.rest.inference import job_router
from loramux.api.rest.openai import shared
from loramux.api.tasks.base import Stream, Work
from loramux.api.validation import Ignored, Int32, Items, Only, StrictModel, given
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Delta, Generation, Token, ToolCall, join_calls, join_reasoning
from loramux.parameters import MAX_TOOLS, check_range


class FunctionName(StrictModel):
    name: str


class NamedFunction(StrictModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedFunctions(StrictModel):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedFunction], Field(max_length=MAX_TOOLS)]


class AllowedChoice(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions


class ChatRequest(shared.OpenAIRequest, Conversation):
    max_completion_tokens: Int32 | None = None
    """Default all that fits in the window. It wins over `max_tokens`."""
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    tool_choice: ToolMode | NamedFunction | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Annotated[Any, Only([], advice="Use `tools`.")] = None
    function_call: Annotated[Any, Only("none", "auto", advice="Use `tool_choice`.")] = None
    modalities: Annotated[Any, Only(["text"])] = None
    verbosity: Annotated[Any, Only("medium")] = None
    prediction: Ignored = None

    def work(self) -> Work:
        check_range("max_tokens", self.max_tokens, 1)
        check_range("max_completion_tokens", self.max_completion_tokens, 1)
        if self.top_logprobs and not self.logprobs:
            raise InvalidInput("`top_logprobs` needs `logprobs` to be true.")
        parameters = self.generation_parameters(
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            default_new_tokens=None,
            top_logprobs=self.top_logprobs or 0,
        )
        return Work([self.as_chat(**self._choice())], parameters)

    def _choice(self) -> dict[str, Any]:
        choice = self.tool_choice
        if isinstance(choice, NamedFunction):
            return tool_choice("function", [choice.function.name], False)
        if isinstance(choice, AllowedChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return tool_choice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return tool_choice(choice, None, self.parallel_tool_calls)

    def respond(self, answer: Answer) -> Any:
        choices = [
            {
                "index": index,
                "message": _message(generation),
                "logprobs": self._logprobs(generation.tokens, generation),
                "finish_reason": shared.finish_reason(generation),
            }
            for index, generation in enumerate(shared.sequences(answer))
        ]
        heading = shared.heading("chatcmpl", "chat.completion", answer.model)
        return heading | {"choices": choices, "usage": shared.usage(answer)}

    async def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        heading = self.chunk_heading("chatcmpl", "chat.completion.chunk", stream.model)
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        choices = [{"index": index, **opening} for index in range(self.n or 1)]
        async for deltas in stream:
            choices += map(self._chunk_choice, deltas)
            yield [heading | {"choices": [choice]} for choice in choices]
            choices = []
        if self.wants_usage:
            yield [heading | {"choices": [], "usage": shared.usage(stream.answer)}]

    def _chunk_choice(self, delta: Delta) -> dict[str, Any]:
        return {
            "index": delta.index,
            "delta": _delta(delta.token),
            "logprobs": self._logprobs([delta.token], delta.finished),
            "finish_reason": shared.finish_reason(delta.finished),
        }

    def _logprobs(self, tokens: list[Token], end: Generation | None) -> dict[str, Any] | None:
        if not self.logprobs:
            return None
        if end and end.finish_reason == "eos_token":
            tokens = tokens[:-1]  # the end token is no part of the content
        content = [
            _logprob(token) | {"top_logprobs": [_logprob(other) for other in token.alternatives]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}


def _message(generation: Generation) -> dict[str, Any]:
    calls = [_call(call) for call in join_calls(generation.tokens)]
    return {
        "role": "assistant",
        "content": generation.text or (None if calls else ""),
        "refusal": None,
    } | given(reasoning_content=join_reasoning(generation.tokens) or None, tool_calls=calls or None)


def _delta(token: Token) -> dict[str, Any]:
    delta: dict[str, Any] = {"content": token.text}
    if token.reasoning:
        delta["reasoning_content"] = token.reasoning
    if token.tool_calls:
        delta["tool_calls"] = [{"index": call.index} | _call(call) for call in join_calls([token])]
    return delta


def _call(call: ToolCall) -> dict[str, Any]:
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprob(token: Token) -> dict[str, Any]:
    return {"token": shared.token_name(token), "logprob": finite_logprob(token), "bytes": list(token.piece)}


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None


class CalledFunction(BaseModel):
    name: str | None = None
    arguments: str


class ChatToolCall(BaseModel):
    """In a stream it has `index`, and only a call's first piece has `id`, `type` and a `name`."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class ChatDelta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None


class AssistantMessage(ChatDelta):
    role: Literal["assistant"]
    refusal: None


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: shared.FinishReason


class ChatCompletion(shared.Heading):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: shared.Usage


class ChatChunkChoice(BaseModel):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: shared.FinishReason | None


class ChatChunk(shared.Heading):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: shared.Usage | None = None


ROUTER = job_router(
    "/v1/chat/completions",
    ChatRequest,
    task=shared.TASK,
    protocol="openai",
    name="create_chat_completion",
    summary="Answer a conversation",
    response=ChatCompletion,
    event=ChatChunk,
)

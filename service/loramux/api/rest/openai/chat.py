from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from loramux.api.generation import finite_logprob
from loramux.api.rest.inference import job_router
from loramux.api.rest.openai import shared
from loramux.api.tasks.base import Stream, Work
from loramux.api.validation import Ignored, Int32, Items, Only, StrictModel, given
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Delta, Generation, Token
from loramux.parameters import MAX_MESSAGES, Chat, check_range


class TextPart(StrictModel):
    type: Literal["text"]
    text: str


class ChatMessage(StrictModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[Items[TextPart], Field(max_length=MAX_MESSAGES)]
    """Parts are joined with newlines."""
    name: str | None = None
    tool_calls: Annotated[Any, Only([])] = None
    annotations: Ignored = None

    def for_template(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)
        return given(
            role="system" if self.role == "developer" else self.role, content=content, name=self.name
        )


class ChatRequest(shared.OpenAIRequest):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Int32 | None = None
    """Default all that fits in the window. It wins over `max_tokens`."""
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    tools: Annotated[Any, Only([])] = None
    tool_choice: Annotated[Any, Only("none", "auto")] = None
    functions: Annotated[Any, Only([])] = None
    function_call: Annotated[Any, Only("none", "auto")] = None
    modalities: Annotated[Any, Only(["text"])] = None
    reasoning_effort: Annotated[Any, Only("none")] = None
    verbosity: Annotated[Any, Only("medium")] = None
    store: Annotated[Any, Only(False)] = None
    parallel_tool_calls: Ignored = None
    prediction: Ignored = None
    metadata: Ignored = None
    service_tier: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None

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
        return Work([Chat([message.for_template() for message in self.messages])], parameters)

    def respond(self, answer: Answer) -> Any:
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": generation.text, "refusal": None},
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
            "delta": {"content": delta.token.text},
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


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str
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


class ChatDelta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str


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

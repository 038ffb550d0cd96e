"""What the OpenAI routes have in common."""

import os
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from loramux.api.generation import SamplingOptions, TokenIds, checked_schema, generation_parameters
from loramux.api.tasks.base import JobRequest
from loramux.api.validation import Ignored, Int32, Items, Only, StrictModel, given
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Generation, Token
from loramux.parameters import MAX_SEQUENCES, GenerationParameters, check_range

TASK = "text-generation"
FinishReason = Literal["stop", "length", "tool_calls"]
Prompts = str | Items[str] | TokenIds | Items[TokenIds]


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    """Adds a last chunk that has `usage` and no choices."""
    include_obfuscation: Ignored = None
    continuous_usage_stats: Ignored = None


class NamedSchema(StrictModel):
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: dict[str, Any] | str | None = None
    """Where `InferenceClient` puts the schema, with the type `json_object`."""

    def as_schema(self) -> dict[str, Any] | None:
        schema = self.json_schema.definition if self.json_schema else self.value
        if self.type == "text" and schema is not None:
            raise InvalidInput("`response_format` has a schema, so its `type` must be `json_schema`.")
        if self.type == "json_schema" and schema is None:
            raise InvalidInput("`response_format.json_schema.schema` is required.")
        if self.type == "text":
            return None
        return {"type": "object"} if schema is None else checked_schema("response_format", schema)


class Bookkeeping(StrictModel):
    """For OpenAI's billing, caching and monitoring."""

    user: Ignored = None
    service_tier: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None


class OpenAIRequest(JobRequest, SamplingOptions, Bookkeeping):
    stream_ending = b"data: [DONE]\n\n"

    model: str
    max_tokens: Int32 | None = None
    min_tokens: Int32 | None = None
    """Neither the end token nor a stop string ends the answer until it has this many."""
    n: Int32 | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    """Answers with server-sent events."""
    stream_options: StreamOptions | None = None
    metadata: Ignored = None
    store: Annotated[Any, Only(False)] = None

    def generation_parameters(self, **more: Any) -> GenerationParameters:
        check_range("n", self.n, 1, MAX_SEQUENCES)
        check_range("min_tokens", self.min_tokens, 0)
        values = given(
            num_return_sequences=self.n,
            min_new_tokens=self.min_tokens,
            tokens_before_stop=self.min_tokens,
            samples_by_default=True,
            json_schema=self.response_format and self.response_format.as_schema(),
        )
        return generation_parameters(self.sampling_values() | values | more)

    def chunk_heading(self, prefix: str, kind: str, model: str) -> dict[str, Any]:
        return heading(prefix, kind, model) | ({"usage": None} if self.wants_usage else {})

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Heading(BaseModel):
    id: str
    created: int
    model: str


def each_prompt(prompts: str | list[Any]) -> list[Any]:
    """From a text, token ids, or a list of either."""
    return (
        [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else list(prompts)
    )


def heading(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {
        "id": f"{prefix}-{os.urandom(12).hex()}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def usage(answer: Answer) -> dict[str, int]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.generated_tokens,
        "total_tokens": answer.prompt_tokens + answer.generated_tokens,
    }


def sequences(answer: Answer) -> list[Generation]:
    """In the order of choices: each prompt's `n` together."""
    return [generation for generations in answer.results for generation in generations]


def finish_reason(generation: Generation | None) -> FinishReason | None:
    if generation is None:
        return None
    if generation.finish_reason == "length":
        return "length"
    return "tool_calls" if any(token.tool_calls for token in generation.tokens) else "stop"


def token_name(token: Token) -> str:
    """A token's own text, or OpenAI's `bytes:\\xe2\\x80` when it is not whole characters."""
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)

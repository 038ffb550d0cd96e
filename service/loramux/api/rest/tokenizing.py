"""/tokenize and /detokenize, in vLLM's JSON, with the model's own tokenizer."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from loramux.api.conversation import ChatMessage, Conversation
from loramux.api.generation import TokenIds
from loramux.api.rest.inference import job_router
from loramux.api.tasks.base import JobRequest, Work
from loramux.api.validation import Items
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.parameters import MAX_MESSAGES, TokenizeParameters, Tokens


class TokenizeRequest(JobRequest, Conversation):
    model: str
    prompt: str | None = None
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)] | None = None  # type: ignore[assignment]
    add_special_tokens: bool | None = None
    """Default true for `prompt`, and false for `messages`, whose template writes its own."""
    return_token_strs: bool | None = None

    def work(self) -> Work:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidInput("Give exactly one of `prompt` and `messages`.")
        if self.prompt is not None and self.tools:
            raise InvalidInput("`tools` go with `messages`, not with `prompt`.")
        item = self.as_chat() if self.prompt is None else self.prompt
        return Work([item], TokenizeParameters(**self.values_for(TokenizeParameters)))

    def respond(self, answer: Answer) -> Any:
        return answer.results[0]


class DetokenizeRequest(JobRequest):
    model: str
    tokens: TokenIds

    def work(self) -> Work:
        return Work([self.tokens], None)

    def respond(self, answer: Answer) -> Any:
        return {"prompt": answer.results[0]}


class Detokenized(TypedDict):
    prompt: str


ROUTERS = [
    job_router(
        "/tokenize",
        TokenizeRequest,
        task="tokenize",
        protocol="rest",
        name="tokenize",
        summary="Give the token ids of a text or a chat",
        response=Tokens,
    ),
    job_router(
        "/detokenize",
        DetokenizeRequest,
        task="detokenize",
        protocol="rest",
        name="detokenize",
        summary="Give the text of token ids",
        response=Detokenized,
    ),
]

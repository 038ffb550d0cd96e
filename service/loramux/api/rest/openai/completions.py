import codecs
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from loramux.api.generation import finite_logprob
from loramux.api.rest.inference import job_router
from loramux.api.rest.openai import shared
from loramux.api.tasks.base import Stream, Work
from loramux.api.validation import Int32, Only
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Generation, Token
from loramux.parameters import MAX_ALTERNATIVES, check_range

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(shared.OpenAIRequest):
    prompt: shared.Prompts
    echo: bool | None = None
    """Puts the prompt before the text, and its tokens before the `logprobs`."""
    logprobs: Int32 | None = None
    """How many of the likeliest tokens to list at each position."""
    best_of: Int32 | None = None
    """Supported only when it equals `n`."""
    suffix: Annotated[Any, Only("")] = None

    def work(self) -> Work:
        if self.best_of not in (None, 1, self.n):
            raise InvalidInput("`best_of` is not supported, except when it equals `n`. Leave it out.")
        check_range("max_tokens", self.max_tokens, 0 if self.echo else 1)
        check_range("logprobs", self.logprobs, 0, MAX_ALTERNATIVES)
        parameters = self.generation_parameters(
            max_new_tokens=self.max_tokens,
            default_new_tokens=_DEFAULT_MAX_TOKENS,
            top_logprobs=self.logprobs or 0,
            prompt_logprobs=self._echoes_tokens,
        )
        return Work(self._prompts, parameters)

    def respond(self, answer: Answer) -> Any:
        choices = [
            self._choice(index).extend(generation.tokens, generation)
            for index, generation in enumerate(shared.sequences(answer))
        ]
        heading = shared.heading("cmpl", "text_completion", answer.model)
        return heading | {"choices": choices, "usage": shared.usage(answer)}

    async def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        heading = self.chunk_heading("cmpl", "text_completion", stream.model)
        choices = [self._choice(index) for index in range(len(self._prompts) * (self.n or 1))]
        # A prompt's tokens come only with the finished sequence, and must go out before its text.
        at_once = self._echoes_tokens or self.max_tokens == 0
        async for deltas in stream:
            if not at_once:
                pieces = (choices[delta.index].extend([delta.token], delta.finished) for delta in deltas)
                yield [heading | {"choices": [piece]} for piece in pieces]
        if at_once:
            yield [heading | {"choices": [choice]} for choice in self.respond(stream.answer)["choices"]]
        if self.wants_usage:
            yield [heading | {"choices": [], "usage": shared.usage(stream.answer)}]

    @property
    def _prompts(self) -> list[Any]:
        return shared.each_prompt(self.prompt)

    @property
    def _echoes_tokens(self) -> bool:
        has_text = all(isinstance(prompt, str) for prompt in self._prompts[:1])
        return bool(self.echo) and (self.logprobs is not None or not has_text)

    def _choice(self, index: int) -> "_ChoiceWriter":
        prompt = self._prompts[index // (self.n or 1)]
        return _ChoiceWriter(index, prompt if self.echo else None, self.logprobs is not None)


class _ChoiceWriter:
    """Writes one choice, whole or in pieces."""

    def __init__(self, index: int, echo: str | list[int] | None, with_logprobs: bool) -> None:
        self._index = index
        self._echo = echo
        self._with_logprobs = with_logprobs
        self._offset = 0  # characters into the choice's text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def extend(self, tokens: list[Token], end: Generation | None) -> dict[str, Any]:
        text = "".join(token.text for token in tokens)
        prompt_tokens: list[Token] = []
        offsets: list[int] = []
        if self._echo is not None:
            prompt_tokens = end.prompt if end else []
            prompt = self._echo if isinstance(self._echo, str) else "".join(t.text for t in prompt_tokens)
            offsets = _prompt_offsets(prompt, prompt_tokens)
            text, self._offset, self._echo = prompt + text, len(prompt), None

        logprobs = None
        if self._with_logprobs:
            for token in tokens:  # by its bytes, because `text` lags while a stop string may be forming
                offsets.append(self._offset)
                self._offset += len(token.text if token.special else self._decoder.decode(token.piece))
            logprobs = _logprobs(prompt_tokens + tokens, offsets)
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": shared.finish_reason(end),
        }


def _prompt_offsets(prompt: str, tokens: list[Token]) -> list[int]:
    """Counted from the end, which `truncate` keeps. A token that the tokenizer added takes no room."""
    offsets, offset = [], len(prompt)
    for token in reversed(tokens):
        if not token.special or prompt.endswith(token.text, 0, offset):
            offset = max(offset - len(token.text), 0)
        offsets.append(offset)
    return offsets[::-1]


def _logprobs(tokens: list[Token], offsets: list[int]) -> dict[str, Any]:
    return {
        "tokens": [shared.token_name(token) for token in tokens],
        "token_logprobs": [finite_logprob(token) for token in tokens],
        "top_logprobs": [None if token.logprob is None else _top_logprobs(token) for token in tokens],
        "text_offset": offsets,
    }


def _top_logprobs(token: Token) -> dict[str, float | None]:
    """The likeliest tokens and the chosen one. Of two tokens that read alike, the likelier stays."""
    top: dict[str, float | None] = {}
    for candidate in (*token.alternatives, token):
        top.setdefault(shared.token_name(candidate), finite_logprob(candidate))
    return top


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: shared.FinishReason | None


class Completion(shared.Heading):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: shared.Usage | None = None


ROUTER = job_router(
    "/v1/completions",
    CompletionRequest,
    task=shared.TASK,
    protocol="openai",
    name="create_completion",
    summary="Continue a prompt",
    response=Completion,
    event=Completion,
)

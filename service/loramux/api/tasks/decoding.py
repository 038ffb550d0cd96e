"""What the tasks that write text share on REST: their options, and text-generation-inference's events."""

from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from loramux.api.generation import SamplingOptions, asks_for_sampling, checked_schema, finite_logprob
from loramux.api.tasks.base import Stream
from loramux.api.wire import Ignored, Int32, Only, Wire, given
from loramux.jobs import Delta, FinishReason, Generation, Token
from loramux.parameters import GenerationParameters, check_range


class Grammar(Wire):
    type: Literal["json", "json_schema"]
    value: dict[str, Any] | str
    """A JSON Schema. With `json_schema` it may be wrapped as `{"name", "schema"}`."""

    def as_schema(self) -> dict[str, Any]:
        schema = checked_schema("grammar.value", self.value)
        if self.type == "json_schema" and "schema" in schema:
            return checked_schema("grammar.value.schema", schema["schema"])
        return schema


class DecodingOptions(SamplingOptions):
    max_new_tokens: Int32 | None = None
    """Default the model's own limit, or else 256, and at most what fits in the window."""
    min_new_tokens: Int32 | None = None
    """The end token is barred until the answer has this many."""
    max_length: Int32 | None = None
    """The limit for prompt and answer together. On an encoder-decoder, for the start token and the answer."""
    num_return_sequences: Int32 | None = None
    do_sample: bool | None = None
    """Default true with `temperature`, `top_k`, `top_p`, `min_p`, or several sequences. Else the model's own."""
    no_repeat_ngram_size: Int32 | None = None
    """No run of this many tokens comes twice. 0 turns it off."""
    num_beams: Int32 | None = None
    """Beam search, on encoder-decoders. Default the checkpoint's own."""
    length_penalty: float | None = None
    """A beam's score is divided by its length to this power."""
    early_stopping: bool | None = None
    """Ends beam search once `num_beams` answers are whole."""
    grammar: Grammar | None = None
    best_of: Annotated[Any, Only(1)] = None
    typical_p: Annotated[Any, Only(1.0)] = None
    watermark: Annotated[Any, Only(False)] = None
    pad_token_id: Ignored = None
    use_cache: Ignored = None

    def generation_parameters(self, stream: bool | None, **more: Any) -> GenerationParameters:
        arguments = self.shared_parameters() | given(
            **{name: getattr(self, name) for name in PLAIN_OPTIONS},
            max_new_tokens=self.max_new_tokens,
            json_schema=self.grammar and self.grammar.as_schema(),
        )
        return choose_decoding(self.do_sample, bool(stream), arguments | given(**more))


# `GenerationParameters` takes these as JSON and the protos spell them.
PLAIN_OPTIONS = (
    "min_new_tokens",
    "max_length",
    "num_return_sequences",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
)


def choose_decoding(do_sample: bool | None, stream: bool, arguments: dict[str, Any]) -> GenerationParameters:
    """`arguments` holds only what the caller gave."""
    if stream:
        check_range("max_new_tokens", arguments.get("max_new_tokens"), 1)
    if do_sample is None and asks_for_sampling(arguments):
        do_sample = True
    return GenerationParameters(do_sample=do_sample, **arguments)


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


class GenerationEvent(BaseModel):
    """`sequence` counts from 0, through each input's sequences; `index` counts its tokens from 1."""

    index: int
    sequence: int
    token: GeneratedToken
    top_tokens: list[GeneratedToken] | None = None
    generated_text: str | None
    details: GenerationSummary | None


async def token_events(
    stream: Stream, whole_text: Callable[[int, Generation], str] = lambda _, generation: generation.text
) -> AsyncGenerator[list[Any], None]:
    """`whole_text` gives `generated_text` from a sequence's number and its end."""
    counts: Counter[int] = Counter()

    def event(delta: Delta) -> dict[str, Any]:
        counts[delta.index] += 1
        shown = {
            "index": counts[delta.index],
            "sequence": delta.index,
            "token": show_token(delta.token),
            "generated_text": delta.finished and whole_text(delta.index, delta.finished),
            "details": delta.finished and show_summary(delta.finished),
        }
        if delta.token.alternatives:
            shown["top_tokens"] = show_tokens(delta.token.alternatives)
        return shown

    async for deltas in stream:
        yield [event(delta) for delta in deltas]


def show_token(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": finite_logprob(token), "special": token.special}


def show_tokens(tokens: Iterable[Token]) -> list[dict[str, Any]]:
    return [show_token(token) for token in tokens]


def show_summary(generation: Generation) -> dict[str, Any]:
    return {
        "finish_reason": generation.finish_reason,
        "generated_tokens": len(generation.tokens),
        "input_length": generation.prompt_tokens,
        "seed": generation.seed,
        "prefill": show_tokens(generation.prompt),
    }

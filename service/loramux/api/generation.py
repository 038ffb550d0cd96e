"""What the three dialects of generation (Hugging Face, OpenAI, gRPC) have in common."""

from collections.abc import Iterable
from typing import Annotated, Any

import orjson
from pydantic import Field
from typing_extensions import TypedDict

from loramux.api.json_text import check_depth, parse_json
from loramux.api.validation import Int32, Items, Seed, StrictModel, given, numbered
from loramux.errors import InvalidInput, TooLarge
from loramux.jobs import Token
from loramux.parameters import MAX_SCHEMA_BYTES, GenerationParameters, check_biases, check_range

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in

TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31)]]


class SamplingOptions(StrictModel):
    """The fields that both JSON dialects spell alike."""

    temperature: float | None = None
    """Zero is greedy."""
    top_k: Int32 | None = None
    """0 and -1 turn it off."""
    top_p: float | None = None
    min_p: float | None = None
    """Leaves out tokens that are less likely than this share of the likeliest."""
    seed: Seed | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    """Added to logits, by token id. From -100 to 100."""
    stop: str | Items[str] | None = None
    """The answer ends before the first of these."""
    stop_token_ids: TokenIds | None = None
    """The answer ends before the first of these."""
    ignore_eos: bool | None = None
    """Goes on past the end token."""
    truncate: Int32 | None = None
    """Keeps only this many of the prompt's last tokens."""

    def sampling_values(self) -> dict[str, Any]:
        """The given fields that `GenerationParameters` has too, in its types."""
        check_biases(len(self.logit_bias or ()))
        return self.values_for(GenerationParameters) | given(
            top_k=0 if self.top_k == -1 else self.top_k,
            logit_bias=numbered("logit_bias", self.logit_bias or {}),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
        )


class GeneratedToken(TypedDict):
    id: int
    text: str
    logprob: float | None
    special: bool


def checked_schema(name: str, schema: Any) -> dict[str, Any]:
    """A JSON Schema, given as an object or as JSON text."""
    if isinstance(schema, str):
        schema = parse_json(schema.encode(), f"`{name}`")
    if not isinstance(schema, dict):
        raise InvalidInput(f"`{name}` must be a JSON Schema, which is an object.")
    checked_object(name, schema)
    return schema


def checked_object(name: str, value: Any) -> bytes:
    """Bounds free-form JSON that goes on to an engine, and gives its compact text."""
    try:
        text = orjson.dumps(value)
    except orjson.JSONEncodeError:
        text = b""  # It is nested too deeply, as the check below says.
    if len(text) > MAX_SCHEMA_BYTES:
        raise TooLarge(
            f"`{name}` has {len(text):,} bytes as compact JSON, and the limit is {MAX_SCHEMA_BYTES:,}."
        )
    check_depth(name, value)
    return text


def generation_parameters(values: dict[str, Any], stream: bool = False) -> GenerationParameters:
    """From the values that a caller gave. An option that only sampling can honour turns sampling on."""
    if stream:
        check_range("max_new_tokens", values.get("max_new_tokens"), 1)
    filters = values.get("top_k") or values.get("min_p") or "top_p" in values
    several = values.get("num_return_sequences", 1) > 1 and values.get("num_beams", 1) == 1
    if filters or several:
        values = {"do_sample": True} | values
    return GenerationParameters(**values)


def show_token(token: Token) -> GeneratedToken:
    return {"id": token.id, "text": token.text, "logprob": finite_logprob(token), "special": token.special}


def show_tokens(tokens: Iterable[Token]) -> list[GeneratedToken]:
    return [show_token(token) for token in tokens]


def finite_logprob(token: Token) -> float | None:
    return None if token.logprob is None else max(token.logprob, _LOWEST_LOGPROB)

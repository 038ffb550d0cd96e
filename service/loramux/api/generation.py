"""What the three dialects of generation (Hugging Face, OpenAI, gRPC) have in common."""

from typing import Annotated, Any

import orjson
from pydantic import Field

from loramux.api.json_text import check_depth, parse_json
from loramux.api.wire import Int32, Items, Seed, Wire, given, numbered
from loramux.errors import InvalidInput, TooLarge
from loramux.jobs import Token
from loramux.parameters import MAX_SCHEMA_BYTES, check_biases

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in

TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31)]]


class SamplingOptions(Wire):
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
    ignore_eos: bool | None = None
    """Goes on past the end token."""
    truncate: Int32 | None = None
    """Keeps only this many of the prompt's last tokens."""

    def shared_parameters(self) -> dict[str, Any]:
        """Arguments for `GenerationParameters`."""
        check_biases(len(self.logit_bias or ()))
        return given(
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=numbered("logit_bias", self.logit_bias or {}),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            ignore_eos=self.ignore_eos,
            truncate=self.truncate,
        )


def checked_schema(name: str, schema: Any) -> dict[str, Any]:
    """A JSON Schema, given as an object or as JSON text."""
    if isinstance(schema, str):
        schema = parse_json(schema.encode(), f"`{name}`")
    if not isinstance(schema, dict):
        raise InvalidInput(f"`{name}` must be a JSON Schema, which is an object.")
    try:
        size = len(orjson.dumps(schema))
    except orjson.JSONEncodeError:
        size = 0  # It is nested too deeply, as the check below says.
    if size > MAX_SCHEMA_BYTES:
        raise TooLarge(f"`{name}` has {size:,} bytes as compact JSON, and the limit is {MAX_SCHEMA_BYTES:,}.")
    check_depth(name, schema)
    return schema


def asks_for_sampling(arguments: dict[str, Any]) -> bool:
    """Whether a caller gave something that only sampling can do. A value that turns a filter off is not that."""
    filters = arguments.get("top_k") or arguments.get("min_p") or "top_p" in arguments
    several = arguments.get("num_return_sequences", 1) > 1 and arguments.get("num_beams", 1) == 1
    return bool(filters or several)


def finite_logprob(token: Token) -> float | None:
    return None if token.logprob is None else max(token.logprob, _LOWEST_LOGPROB)

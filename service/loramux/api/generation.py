"""What the three dialects of generation (Hugging Face, OpenAI, gRPC) have in common."""

from typing import Annotated, Any

from pydantic import Field

from loramux.api.json_text import check_depth, parse_json
from loramux.api.wire import Int32, Items, Seed, Wire, given, numbered
from loramux.errors import InvalidInput
from loramux.jobs import Token

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in

TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31)]]


class SamplingOptions(Wire):
    """The fields that both JSON dialects spell alike."""

    temperature: float | None = None
    """Zero is greedy."""
    top_k: Int32 | None = None
    """0 and -1 turn it off."""
    top_p: float | None = None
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
        """Arguments for `GenerationParameters`. Not `temperature`, whose default is each dialect's own."""
        return given(
            top_k=None if self.top_k in (0, -1) else self.top_k,
            top_p=self.top_p,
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
    check_depth(name, schema)
    return schema


def finite_logprob(token: Token) -> float | None:
    return None if token.logprob is None else max(token.logprob, _LOWEST_LOGPROB)

"""What travels between a gateway and an engine: jobs one way, events the other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from loramux.errors import LoramuxError

# "eos_token": the model ended; "stop_sequence": a stop string; "length": the token limit.
FinishReason = Literal["eos_token", "stop_sequence", "length"]
# Work that no caller waits for: a copy of a live request, or one of a gate's examples.
Background = Literal["shadow", "gate"]


@dataclass(slots=True)
class Job:
    """One admitted request. An engine answers with any number of `Delta`s, then one `Done` or `Failed`."""

    id: str  # unique among all gateways; never the caller's request id
    tenant: str  # the tenant's immutable id
    task: str
    inputs: list[Any]  # items as `loramux.parameters` describes for the task
    parameters: Any  # the task's class in `loramux.parameters`
    digest: str | None = None  # the adapter; None is the bare base
    weight: float = 1.0  # the tenant's share when tenants compete
    timeout: float | None = None  # seconds left; relative, because hosts' clocks differ
    stream: bool = False
    traced: bool = False  # its `Done` has `stages`
    background: Background | None = None  # it fails as `Overloaded` unless the engine has time to spare


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of a tool, or in a stream a piece of one. Only its first piece has an `id` and a `name`."""

    id: str
    name: str
    arguments: str  # a JSON object, as text
    index: int = 0  # among the reply's calls


@dataclass(slots=True)
class Token:
    """A token of a generation. The `text`s of a sequence's tokens join to its whole text."""

    id: int
    text: str  # empty for the end token, and while a character or a stop string may be incomplete
    logprob: float | None  # None for a prompt's first token
    special: bool = False
    piece: bytes = b""  # the token's own bytes, which need not be whole characters
    alternatives: tuple["Token", ...] = ()  # the likeliest tokens here, best first
    # What it adds to a chat reply besides `text`:
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(slots=True)
class Generation:
    """One generated sequence. A job's results hold `num_return_sequences` of these for each input."""

    text: str  # the new text only, without the stop string
    finish_reason: FinishReason
    tokens: list[Token]
    prompt_tokens: int
    seed: int | None  # None when greedy
    prompt: list[Token] = field(default_factory=list)  # only with `prompt_logprobs`


def join_calls(tokens: Iterable[Token]) -> list[ToolCall]:
    """The tokens' pieces of calls, joined into one for each call."""
    calls = []
    for index, group in groupby(
        (piece for token in tokens for piece in token.tool_calls), attrgetter("index")
    ):
        pieces = list(group)
        arguments = "".join(piece.arguments for piece in pieces)
        calls.append(ToolCall(pieces[0].id, pieces[0].name, arguments, index))
    return calls


def join_reasoning(tokens: Iterable[Token]) -> str:
    return "".join(token.reasoning for token in tokens)


@dataclass(slots=True)
class Delta:
    """One new token of a streamed job."""

    job: str
    index: int  # input's index * num_return_sequences + sequence's index
    token: Token
    finished: Generation | None = None  # set on the sequence's last token


class Stage(NamedTuple):
    """A part of a job's time in the engine, in seconds since it arrived there."""

    name: str
    start: float
    end: float


@dataclass(slots=True)
class Done:
    job: str
    results: list[Any]  # one for each input, in order
    prompt_tokens: int
    generated_tokens: int
    queue_seconds: float
    compute_seconds: float
    cached_tokens: int = 0  # of the first prompt
    stages: Sequence[Stage] = ()
    step_seconds: float = 0.0  # its share of the steps that it was in, by tokens
    cold: bool = False  # it waited for its adapter to load


@dataclass(slots=True)
class Failed:
    job: str
    error: LoramuxError
    # What it had used by then, as in `Done`:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    step_seconds: float = 0.0


Event = Delta | Done | Failed


@dataclass(frozen=True, slots=True)
class BaseInfo:
    """What a loaded base is."""

    model: str
    fingerprint: str  # of the checkpoint's weights; the same under every quantization and path
    quantization: str  # never "auto"
    device: str
    tasks: tuple[str, ...]  # what it answers with no adapter
    window: int  # tokens
    weight_bytes: int
    labels: tuple[str, ...] = ()  # of its own classifier, if it has one
    attention_shape: tuple[int, int] | None = None  # layers and heads, if it answers `attention`
    embedding_window: int | None = None  # tokens, if it embeds
    shard_bytes: tuple[int, ...] = ()  # if it is split: each worker's part of the layers


@dataclass(frozen=True, slots=True)
class AdapterReport:
    """What a trial load found."""

    method: str  # PEFT's name for it, such as "LORA", or one such as "ADAPTERHUB_BOTTLENECK"
    tasks: tuple[str, ...]
    labels: tuple[str, ...]
    notices: tuple[str, ...]
    max_model_len: int | None = None  # tokens; None is as the base


@dataclass(slots=True)
class EngineStats:
    """Gauges as they stand, and the observations made since stats were last taken."""

    requests_waiting: int = 0
    requests_running: int = 0
    kv_cache_usage_ratio: float = 0.0
    adapters_resident: int = 0
    adapter_bytes: int = 0
    # Keyed by the histograms of `gateway/metrics.py`.
    observations: dict[str, list[float]] = field(default_factory=dict)

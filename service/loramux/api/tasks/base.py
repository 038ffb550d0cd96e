"""What a task's wire file provides, and the pieces that several of them share."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from google.protobuf.message import Message

from loramux.api.wire import Ignored, Only, Wire
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Delta


class Work(NamedTuple):
    """A request as `loramux.parameters` describes it."""

    inputs: list[Any]
    parameters: Any


class Stream(Protocol):
    """What `Inference.stream` gives."""

    @property
    def model(self) -> str: ...

    @property
    def answer(self) -> Answer: ...

    def __aiter__(self) -> AsyncIterator[list[Delta]]: ...


class JobRequest(Wire):
    """The JSON body of a request that an engine answers."""

    stream: Annotated[Any, Only(False, advice="Only generation streams.")] = None

    @abstractmethod
    def work(self) -> Work: ...

    @abstractmethod
    def respond(self, answer: Answer) -> Any:
        """The response's JSON."""

    def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        """Server-sent events' JSON, in lists of those ready together. For types that allow `stream`."""
        raise NotImplementedError


class TaskRequest(JobRequest):
    """The body of `POST /v1/models/{model}/{task}`."""

    options: Ignored = None  # the Inference API's `wait_for_model` and `use_cache`


@dataclass(frozen=True)
class Streaming:
    event: Any  # the type of a server-sent event, for the schema
    rpc: str  # a server-streaming method of InferenceService
    rpc_results: Callable[[Any, list[Delta]], list[Any]]


@dataclass(frozen=True)
class WireTask:
    name: str
    summary: str
    request: type[TaskRequest]
    response: Any  # the type of the response's JSON, for the schema
    rpc: str  # a method of InferenceService, whose response has `model`, `results` and `usage`
    rpc_work: Callable[[Any], Work]  # from the request message
    rpc_results: Callable[
        [Any, list[Any]], list[Any]
    ]  # `results` as dicts, from the request and the engine's
    streaming: Streaming | None = None


TruncationStrategy = Literal["longest_first", "only_first", "only_second"]
Truncation = bool | Literal["do_not_truncate", TruncationStrategy]


def truncation_strategy(truncation: Truncation | None) -> TruncationStrategy | None:
    if truncation is None or truncation is False or truncation == "do_not_truncate":
        return None
    return "longest_first" if truncation is True else truncation


def as_list(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]


def shaped_like(inputs: Any, results: list[Any]) -> Any:
    """A list of inputs gets a list of results; a lone input gets its result alone."""
    return results if isinstance(inputs, list) else results[0]


def paired(request: Any, field: str) -> list[tuple[str, str]]:
    """A request's `texts`, each with its item of another repeated field."""
    texts, others = request.texts, getattr(request, field)
    if len(others) != len(texts):
        raise InvalidInput(
            f"`{field}` has {len(others)} items and `texts` has {len(texts)}. Give one for each text."
        )
    return list(zip(texts, others, strict=True))


def optional(message: Message, field: str) -> Any:
    """A proto3 `optional` field, or None when it is unset."""
    return getattr(message, field) if message.HasField(field) else None


def enum_word(message: Message, field: str) -> Any:
    """An enum field as REST spells it (TRUNCATION_ONLY_FIRST is "only_first"), or None when unspecified."""
    number = getattr(message, field)
    if number == 0:
        return None
    enum = message.DESCRIPTOR.fields_by_name[field].enum_type
    assert enum is not None
    values = enum.values_by_number
    if number not in values:
        raise InvalidInput(f"`{field}` has no value numbered {number}.")
    return values[number].name.removeprefix(values[0].name.removesuffix("UNSPECIFIED")).lower()

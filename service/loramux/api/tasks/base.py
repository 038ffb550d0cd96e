"""How a task's request becomes the inputs and parameters of `loramux.parameters`, on REST and on gRPC."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from pydantic import AfterValidator

from loramux.api.validation import Ignored, Items, Only, StrictModel
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Delta
from loramux.parameters import TruncationStrategy


class Work(NamedTuple):
    """A request as `loramux.parameters` describes it."""

    inputs: list[Any]
    parameters: Any


NO_WORK = Work([], None)  # of a request that is refused before it is read


class Stream(Protocol):
    """What `Inference.stream` gives."""

    @property
    def model(self) -> str: ...

    @property
    def answer(self) -> Answer: ...

    def __aiter__(self) -> AsyncIterator[list[Delta]]: ...


class JobRequest(StrictModel):
    """The JSON body of a request that an engine answers."""

    stream_ending: ClassVar[bytes] = b""  # sent after the last event of a stream that succeeds

    stream: Annotated[Any, Only(False, advice="Only generation streams.")] = None

    @abstractmethod
    def work(self) -> Work: ...

    @abstractmethod
    def respond(self, answer: Answer) -> Any:
        """The response's JSON."""

    def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        """Server-sent events' JSON, in lists of those ready together. For types that allow `stream`."""
        raise NotImplementedError

    def event_name(self, event: Any) -> str | None:
        return None

    def failure_event(self, body: dict[str, Any]) -> Any:
        """The last event of a stream that fails, from the error's usual JSON."""
        return body


class TaskRequest(JobRequest):
    """The body of `POST /v1/models/{model}/{task}`."""

    inputs: str | Items[str]
    options: Ignored = None  # the Inference API's `wait_for_model` and `use_cache`

    def results(self, answer: Answer) -> list[Any]:
        """One JSON value for each input."""
        return answer.results

    def respond(self, answer: Answer) -> Any:
        """A list of inputs gets a list of results; a lone input gets its result alone."""
        results = self.results(answer)
        return results if isinstance(self.inputs, list) else results[0]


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
    rpc_results: Callable[[Any, list[Any]], list[Any]]  # from the request message and the engine's results
    streaming: Streaming | None = None


def _strategy(truncation: bool | str) -> str | None:
    if truncation in (False, "do_not_truncate"):
        return None
    return "longest_first" if truncation is True else str(truncation)


# Each takes `truncation` as transformers does. The first becomes a strategy or None, and the second a bool.
Truncation = Annotated[bool | Literal["do_not_truncate", TruncationStrategy], AfterValidator(_strategy)]
TruncationFlag = Annotated[Truncation, AfterValidator(bool)]


def as_list(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]


def message_fields(message: Message, names: Container[str]) -> dict[str, Any]:
    """Those of the named fields that are set, as plain Python values."""
    return {field.name: _plain(field, value) for field, value in message.ListFields() if field.name in names}


def _plain(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type:  # TRUNCATION_ONLY_FIRST is "only_first"
        words = field.enum_type.values_by_number
        if value not in words:
            raise InvalidInput(f"`{field.name}` has no value numbered {value}.")
        return words[value].name.removeprefix(words[0].name.removesuffix("UNSPECIFIED")).lower()
    if field.message_type:  # a map, or the LabelList that tells an empty list from none
        return dict(value) if field.is_repeated else list(value.labels)
    return list(value) if field.is_repeated else value


def optional(message: Message, field: str) -> Any:
    """A proto3 `optional` field, or None when it is unset."""
    return getattr(message, field) if message.HasField(field) else None

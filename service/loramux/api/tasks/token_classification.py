from typing import Any, Literal

from pydantic import BaseModel

from loramux.api.tasks.base import TaskRequest, WireTask, Work, as_list, enum_word, optional, shaped_like
from loramux.api.wire import Int32, Items, Wire, given
from loramux.gateway.types import Answer
from loramux.parameters import TaggingParameters
from loramux.v1 import inference_pb2


class TaggingOptions(Wire):
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] | None = None
    """How tokens are joined into spans. Default `first`."""
    ignore_labels: Items[str] | None = None
    """Labels to leave out. Default `["O"]`."""
    stride: Int32 | None = None
    """Tokens that neighbouring windows share. Default a quarter of the window."""


class TaggingRequest(TaskRequest):
    inputs: str | Items[str]
    parameters: TaggingOptions | None = None

    def work(self) -> Work:
        options = self.parameters.model_dump(exclude_none=True) if self.parameters else {}
        return Work(as_list(self.inputs), TaggingParameters(**options))

    def respond(self, answer: Answer) -> Any:
        return shaped_like(self.inputs, answer.results)


class _Span(BaseModel):
    score: float
    word: str
    start: int
    end: int


class Entity(_Span):
    """`word` is the text from `start` to `end`, counted in code points."""

    entity_group: str


class TaggedToken(_Span):
    """What `"aggregation_strategy": "none"` gives."""

    entity: str
    index: int


def _rpc_work(request: inference_pb2.TagTokensRequest) -> Work:
    options = given(
        aggregation_strategy=enum_word(request, "aggregation_strategy"),
        ignore_labels=list(request.ignore_labels.labels) if request.HasField("ignore_labels") else None,
        stride=optional(request, "stride"),
    )
    return Work(list(request.texts), TaggingParameters(**options))


TASK = WireTask(
    name="token-classification",
    summary="Find named entities or parts of speech",
    request=TaggingRequest,
    response=list[Entity | TaggedToken] | list[list[Entity | TaggedToken]],
    rpc="TagTokens",
    rpc_work=_rpc_work,
    rpc_results=lambda _, results: [{"entities": entities} for entities in results],
)

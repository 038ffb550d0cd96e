from typing import Any

from pydantic import BaseModel

from loramux.api.tasks.base import TaskRequest, WireTask, Work, as_list, optional, shaped_like
from loramux.api.wire import Int32, Items, Wire, given
from loramux.gateway.types import Answer
from loramux.parameters import AttentionParameters
from loramux.v1 import inference_pb2


class AttentionOptions(Wire):
    layer: Int32 | None = None
    """From 0, or negative from the end. Default the last."""
    head: Int32 | None = None
    """From 0. Default the mean of the heads."""


class AttentionRequest(TaskRequest):
    inputs: str | Items[str]
    parameters: AttentionOptions | None = None

    def work(self) -> Work:
        options = self.parameters.model_dump(exclude_none=True) if self.parameters else {}
        return Work(as_list(self.inputs), AttentionParameters(**options))

    def respond(self, answer: Answer) -> Any:
        return shaped_like(self.inputs, answer.results)


class Attention(BaseModel):
    """`weights[i][j]` is how much token i looks at token j."""

    tokens: list[str]
    weights: list[list[float]]


def _rpc_work(request: inference_pb2.GetAttentionRequest) -> Work:
    options = given(layer=optional(request, "layer"), head=optional(request, "head"))
    return Work(list(request.texts), AttentionParameters(**options))


def _rpc_results(_: Any, results: list[Any]) -> list[Any]:
    return [result | {"weights": [{"values": row} for row in result["weights"]]} for result in results]


TASK = WireTask(
    name="attention",
    summary="Give the attention weights of one layer",
    request=AttentionRequest,
    response=Attention | list[Attention],
    rpc="GetAttention",
    rpc_work=_rpc_work,
    rpc_results=_rpc_results,
)

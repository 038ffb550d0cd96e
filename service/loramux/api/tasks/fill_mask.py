from typing import Any

from pydantic import BaseModel

from loramux.api.tasks.base import (
    TaskRequest,
    Truncation,
    WireTask,
    Work,
    as_list,
    optional,
    shaped_like,
    truncation_strategy,
)
from loramux.api.wire import Int32, Items, Wire, given
from loramux.gateway.types import Answer
from loramux.parameters import FillMaskParameters
from loramux.v1 import inference_pb2


class FillMaskOptions(Wire):
    top_k: Int32 | None = None
    """Candidates for each mask. Default 5."""
    targets: str | Items[str] | None = None
    """Scores only these words."""
    truncation: Truncation | None = None


class FillMaskRequest(TaskRequest):
    inputs: str | Items[str]
    """Each holds at least one `[MASK]` or `<mask>`."""
    parameters: FillMaskOptions | None = None

    def work(self) -> Work:
        options = self.parameters or FillMaskOptions()
        parameters = FillMaskParameters(
            targets=None if options.targets is None else as_list(options.targets),
            truncation=truncation_strategy(options.truncation) is not None,
            **given(top_k=options.top_k),
        )
        return Work(as_list(self.inputs), parameters)

    def respond(self, answer: Answer) -> Any:
        results = [masks[0] if len(masks) == 1 else masks for masks in answer.results]
        return shaped_like(self.inputs, results)


class Candidate(BaseModel):
    score: float
    token: int
    token_str: str
    sequence: str


def _rpc_work(request: inference_pb2.FillMaskRequest) -> Work:
    parameters = FillMaskParameters(
        targets=list(request.targets) or None,
        truncation=request.truncation,
        **given(top_k=optional(request, "top_k")),
    )
    return Work(list(request.texts), parameters)


_Result = list[Candidate] | list[list[Candidate]]

TASK = WireTask(
    name="fill-mask",
    summary="Predict the token behind each mask",
    request=FillMaskRequest,
    response=_Result | list[_Result],
    rpc="FillMask",
    rpc_work=_rpc_work,
    rpc_results=lambda _, results: [{"masks": [{"candidates": mask} for mask in masks]} for masks in results],
)

from typing import Any, Literal

from pydantic import BaseModel

from loramux.api.tasks.base import (
    TaskRequest,
    Truncation,
    WireTask,
    Work,
    as_list,
    enum_word,
    optional,
    paired,
    truncation_strategy,
)
from loramux.api.wire import Ignored, Int32, Items, Wire
from loramux.gateway.types import Answer
from loramux.parameters import ClassificationParameters, TextPair
from loramux.v1 import inference_pb2


class Pair(Wire):
    text: str
    text_pair: str | None = None

    def as_input(self) -> str | TextPair:
        return self.text if self.text_pair is None else TextPair(self.text, self.text_pair)


class ClassificationOptions(Wire):
    top_k: Int32 | None = None
    """Labels for each input. Default all."""
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None
    """Default softmax; sigmoid for a multi-label head or a single output; none for regression."""
    truncation: Truncation | None = None
    padding: Ignored = None


class ClassificationRequest(TaskRequest):
    inputs: str | Pair | Items[str | Pair]
    parameters: ClassificationOptions | None = None

    def work(self) -> Work:
        inputs = [item if isinstance(item, str) else item.as_input() for item in as_list(self.inputs)]
        options = self.parameters or ClassificationOptions()
        truncation = truncation_strategy(options.truncation)
        return Work(inputs, ClassificationParameters(options.top_k, options.function_to_apply, truncation))

    def respond(self, answer: Answer) -> Any:
        return answer.results


class Label(BaseModel):
    label: str
    score: float


def rpc_work(request: inference_pb2.ClassifyRequest | inference_pb2.PredictNextSentenceRequest) -> Work:
    is_paired = request.text_pairs or isinstance(request, inference_pb2.PredictNextSentenceRequest)
    inputs = [TextPair(*pair) for pair in paired(request, "text_pairs")] if is_paired else request.texts
    parameters = ClassificationParameters(
        top_k=optional(request, "top_k"),
        function_to_apply=enum_word(request, "function_to_apply"),
        truncation=enum_word(request, "truncation"),
    )
    return Work(list(inputs), parameters)


def rpc_results(_: Any, results: list[Any]) -> list[Any]:
    return [{"labels": labels} for labels in results]


TASK = WireTask(
    name="text-classification",
    summary="Label texts or pairs of texts",
    request=ClassificationRequest,
    response=list[list[Label]],
    rpc="Classify",
    rpc_work=rpc_work,
    rpc_results=rpc_results,
)

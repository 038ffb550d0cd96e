from typing import Annotated, Any, Literal

from loramux.api.tasks.base import TaskRequest, WireTask, Work, as_list, enum_word, optional, shaped_like
from loramux.api.wire import Items, Only, Wire, given
from loramux.gateway.types import Answer
from loramux.parameters import EmbeddingParameters
from loramux.v1 import inference_pb2


class EmbeddingOptions(Wire):
    normalize: bool | None = None
    """Scales each vector to length 1."""
    truncate: bool | None = None
    """Cuts a text that is longer than the window, which is otherwise refused."""
    truncation_direction: Literal["left", "right"] | None = None
    """The side that is cut. Default the tokenizer's own, which is usually `right`."""

    def for_engine(self, **defaults: Any) -> EmbeddingParameters:
        options = given(**{name: getattr(self, name) for name in EmbeddingOptions.model_fields})
        return EmbeddingParameters(**defaults | options)


class FeatureExtractionRequest(TaskRequest, EmbeddingOptions):
    inputs: str | Items[str]
    parameters: EmbeddingOptions | None = None
    """Its fields may also stand beside it, where `InferenceClient` puts them."""
    encoding_format: Annotated[Any, Only("float", advice="/v1/embeddings gives base64.")] = None

    def work(self) -> Work:
        return Work(as_list(self.inputs), self.joined_with("parameters").for_engine())

    def respond(self, answer: Answer) -> Any:
        return shaped_like(self.inputs, answer.results)


def _rpc_work(request: inference_pb2.EmbedRequest) -> Work:
    parameters = EmbeddingParameters(
        optional(request, "normalize"),
        request.truncate,
        **given(truncation_direction=enum_word(request, "truncation_direction")),
    )
    return Work(list(request.texts), parameters)


TASK = WireTask(
    name="feature-extraction",
    summary="Give a vector for a text",
    request=FeatureExtractionRequest,
    response=list[float] | list[list[float]],
    rpc="Embed",
    rpc_work=_rpc_work,
    rpc_results=lambda _, results: [{"embedding": vector} for vector in results],
)

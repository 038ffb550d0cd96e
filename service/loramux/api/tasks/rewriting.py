"""What summarization and translation share."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar

from loramux.api.tasks import decoding, decoding_rpc
from loramux.api.tasks.base import (
    Stream,
    TaskRequest,
    Truncation,
    Work,
    as_list,
    optional,
    truncation_strategy,
)
from loramux.api.wire import Int32, Items, Only
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.parameters import RewritingParameters, check_range


class GenerateParameters(decoding.DecodingOptions):
    min_length: Int32 | None = None
    """As `min_new_tokens`, counting the start token too."""


class RewritingOptions(GenerateParameters):
    generate_parameters: GenerateParameters | None = None
    """Its fields may also stand beside it."""
    truncation: Truncation | None = None
    prefix: str | None = None
    """Goes before the text. Default the checkpoint's own for the task."""
    clean_up_tokenization_spaces: Annotated[Any, Only(False)] = None

    def for_engine(self, stream: bool | None, **languages: str | None) -> RewritingParameters:
        options = self.joined_with("generate_parameters")
        least = options.min_new_tokens
        if options.min_length is not None:
            if least is not None:
                raise InvalidInput("Give `min_length` or `min_new_tokens`, not both.")
            check_range("min_length", options.min_length, 0)
            least = max(options.min_length - 1, 0)
        generation = options.generation_parameters(stream, min_new_tokens=least)
        truncation = truncation_strategy(self.truncation) is not None
        return RewritingParameters(generation, truncation, self.prefix, **languages)


class RewritingRequest(TaskRequest):
    output_field: ClassVar[str]

    inputs: str | Items[str]
    parameters: RewritingOptions | None = None
    stream: bool | None = None
    """Answers with server-sent events, as text-generation does."""

    def work(self) -> Work:
        return Work(as_list(self.inputs), (self.parameters or RewritingOptions()).for_engine(self.stream))

    def respond(self, answer: Answer) -> Any:
        """As transformers' pipelines: lists are nested only for several inputs with several sequences each."""
        results = [[{self.output_field: one.text} for one in sequences] for sequences in answer.results]
        if isinstance(self.inputs, list) and len(results[0]) > 1:
            return results
        return [output for outputs in results for output in outputs]

    def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        return decoding.token_events(stream)


def rpc_work(request: Any, **languages: str | None) -> Work:
    generation = decoding_rpc.generation_parameters(request)
    parameters = RewritingParameters(generation, request.truncation, optional(request, "prefix"), **languages)
    return Work(list(request.texts), parameters)

"""The tasks that generate no text.

A task's JSON `parameters`, their schema and its RPC's fields come from its dataclass in `loramux.parameters`,
by name. Only what differs from that is written here.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, create_model

from loramux import parameters as types
from loramux.api.tasks.base import (
    TaskRequest,
    Truncation,
    TruncationFlag,
    WireTask,
    Work,
    as_list,
    message_fields,
)
from loramux.api.validation import Ignored, Items, Only, StrictModel, json_model
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer


class SinglePassRequest(TaskRequest):
    parameters_class: ClassVar[type]
    parameters: Any = None  # `_task` gives each task's own type

    def work(self) -> Work:
        values = self.parameters.values_for(self.parameters_class) if self.parameters else {}
        inputs = [item if isinstance(item, str) else item.as_input() for item in as_list(self.inputs)]
        return Work(inputs, self.parameters_class(**values))


def _task(
    name: str,
    summary: str,
    parameters: Any,
    *,
    response: Any,
    rpc: str,
    rpc_result: Callable[[Any], dict[str, Any]],
    rpc_inputs: Callable[[Any], Iterable[Any]] = lambda message: message.texts,
    request: type[SinglePassRequest] = SinglePassRequest,
    json_types: Mapping[str, Any] | None = None,
) -> WireTask:
    """`json_types` has the options that JSON spells otherwise than the dataclass, or has besides."""
    title = name.title().replace("-", "")
    options = json_model(f"{title}Options", parameters, json_types or {})
    required = [option for option, field in options.model_fields.items() if field.is_required()]
    declared: Any = (options, ...) if required else (options | None, None)
    body = create_model(f"{title}Request", __base__=request, parameters=declared)
    body.parameters_class = parameters

    def rpc_work(message: Any) -> Work:
        inputs = list(rpc_inputs(message))
        values = {option: getattr(message, option) for option in required}  # An empty list is not "set".
        values |= message_fields(message, parameters.__dataclass_fields__)
        return Work(inputs, parameters(**values))

    return WireTask(name, summary, body, response, rpc, rpc_work, lambda _, each: list(map(rpc_result, each)))


class Pair(StrictModel):
    text: str
    text_pair: str | None = None

    def as_input(self) -> str | types.TextPair:
        return self.text if self.text_pair is None else types.TextPair(self.text, self.text_pair)


class SentencePair(Pair):
    text_pair: str
    """The text that may follow."""


class QuestionInput(StrictModel):
    question: str
    context: str
    """Of any length: a long one is read in overlapping windows."""

    def as_input(self) -> types.Question:
        return types.Question(self.question, self.context)


class ClassificationRequest(SinglePassRequest):
    inputs: str | Pair | Items[str | Pair]  # type: ignore[assignment]

    def respond(self, answer: Answer) -> Any:
        """A list even for a lone input, as the Inference API gives."""
        return answer.results


class NextSentenceRequest(ClassificationRequest):
    inputs: SentencePair | Items[SentencePair]  # type: ignore[assignment]


class FillMaskRequest(SinglePassRequest):
    inputs: str | Items[str]
    """Each holds at least one `[MASK]` or `<mask>`."""

    def results(self, answer: Answer) -> list[Any]:
        return [masks[0] if len(masks) == 1 else masks for masks in answer.results]


class AnsweringRequest(SinglePassRequest):
    inputs: QuestionInput | Items[QuestionInput]  # type: ignore[assignment]

    def results(self, answer: Answer) -> list[Any]:
        several = self.parameters and (self.parameters.top_k or 1) > 1
        return [spans if several else spans[0] for spans in answer.results]


EmbeddingOptions: Any = json_model("EmbeddingOptions", types.EmbeddingParameters, {})


class FeatureExtractionRequest(SinglePassRequest, EmbeddingOptions):
    """The fields of `parameters` may also stand beside it, where `InferenceClient` puts them."""

    encoding_format: Annotated[Any, Only("float", advice="/v1/embeddings gives base64.")] = None

    def work(self) -> Work:
        values = self.joined_with("parameters").values_for(types.EmbeddingParameters)
        return Work(as_list(self.inputs), types.EmbeddingParameters(**values))


def _paired(message: Any, field: str, kind: type) -> list[Any]:
    """A request's `texts`, each with its item of another repeated field."""
    texts, others = message.texts, getattr(message, field)
    if len(others) != len(texts):
        raise InvalidInput(
            f"`{field}` has {len(others)} items and `texts` has {len(texts)}. Give one for each text."
        )
    return list(map(kind, texts, others))


def _text_pairs(message: Any) -> list[types.TextPair]:
    return _paired(message, "text_pairs", types.TextPair)


def _split_labels(labels: str | list[str]) -> list[str]:
    if isinstance(labels, list):
        return labels
    return [label.strip() for label in labels.split(",") if label.strip()]


def _cuts_text(strategy: str | None) -> bool:
    if strategy == "only_second":
        raise ValueError("cuts only the text here, so it cannot be `only_second`")
    return strategy is not None


_Candidates = list[types.Candidate] | list[list[types.Candidate]]
_Entities = list[types.Entity | types.TaggedToken]

TASKS = [
    _task(
        "text-classification",
        "Label texts or pairs of texts",
        types.ClassificationParameters,
        request=ClassificationRequest,
        json_types={"truncation": Truncation, "padding": Ignored},
        response=list[list[types.Label]],
        rpc="Classify",
        rpc_inputs=lambda message: _text_pairs(message) if message.text_pairs else message.texts,
        rpc_result=lambda labels: {"labels": labels},
    ),
    _task(
        "next-sentence-prediction",
        "Say whether one text follows another",
        types.ClassificationParameters,
        request=NextSentenceRequest,
        json_types={"truncation": Truncation, "padding": Ignored},
        response=list[list[types.Label]],
        rpc="PredictNextSentence",
        rpc_inputs=_text_pairs,
        rpc_result=lambda labels: {"labels": labels},
    ),
    _task(
        "zero-shot-classification",
        "Score labels that the model was not trained on",
        types.ZeroShotParameters,
        json_types={
            "candidate_labels": Annotated[str | Items[str], AfterValidator(_split_labels)],
            "truncation": Annotated[Truncation, AfterValidator(_cuts_text)],
        },
        response=list[types.Label] | list[list[types.Label]],
        rpc="ClassifyZeroShot",
        rpc_result=lambda labels: {"labels": labels},
    ),
    _task(
        "token-classification",
        "Find named entities or parts of speech",
        types.TaggingParameters,
        response=_Entities | list[_Entities],
        rpc="TagTokens",
        rpc_result=lambda entities: {"entities": entities},
    ),
    _task(
        "fill-mask",
        "Predict the token behind each mask",
        types.FillMaskParameters,
        request=FillMaskRequest,
        json_types={
            "targets": Annotated[str | Items[str], AfterValidator(as_list)],
            "truncation": TruncationFlag,
        },
        response=_Candidates | list[_Candidates],
        rpc="FillMask",
        rpc_result=lambda masks: {"masks": [{"candidates": mask} for mask in masks]},
    ),
    _task(
        "question-answering",
        "Find the span of a context that answers a question",
        types.AnsweringParameters,
        request=AnsweringRequest,
        json_types={"max_question_len": Annotated[Any, Only(64, advice="A question is never cut.")]},
        response=types.AnswerSpan | list[types.AnswerSpan] | list[list[types.AnswerSpan]],
        rpc="AnswerQuestions",
        rpc_inputs=lambda message: _paired(message, "contexts", types.Question),
        rpc_result=lambda spans: {"answers": spans},
    ),
    _task(
        "feature-extraction",
        "Give a vector for a text",
        types.EmbeddingParameters,
        request=FeatureExtractionRequest,
        response=list[float] | list[list[float]],
        rpc="Embed",
        rpc_result=lambda vector: {"embedding": vector},
    ),
    _task(
        "attention",
        "Give the attention weights of one layer",
        types.AttentionParameters,
        response=types.Attention | list[types.Attention],
        rpc="GetAttention",
        rpc_result=lambda result: result | {"weights": [{"values": row} for row in result["weights"]]},
    ),
]

from typing import Annotated, Any

from pydantic import BaseModel

from loramux.api.tasks.base import TaskRequest, WireTask, Work, as_list, optional, paired, shaped_like
from loramux.api.wire import Int32, Items, Only, Wire, given
from loramux.gateway.types import Answer
from loramux.parameters import AnsweringParameters, Question
from loramux.v1 import inference_pb2


class QuestionInput(Wire):
    question: str
    context: str
    """Of any length: a long one is read in overlapping windows."""


class AnsweringOptions(Wire):
    top_k: Int32 | None = None
    """Answers for each question. Default 1; more gives a list."""
    max_answer_len: Int32 | None = None
    """In tokens. Default 15."""
    max_seq_len: Int32 | None = None
    """Tokens in a window. Default 384, or the model's window if that is smaller."""
    doc_stride: Int32 | None = None
    """Tokens that neighbouring windows share. Default up to 128."""
    handle_impossible_answer: bool | None = None
    """Lets the empty answer compete."""
    align_to_words: bool | None = None
    """Widens an answer to whole words. Default true."""
    max_question_len: Annotated[Any, Only(64, advice="A question is never cut.")] = None


class AnsweringRequest(TaskRequest):
    inputs: QuestionInput | Items[QuestionInput]
    parameters: AnsweringOptions | None = None

    def work(self) -> Work:
        options = (self.parameters or AnsweringOptions()).model_dump(exclude={"max_question_len"})
        questions = [Question(item.question, item.context) for item in as_list(self.inputs)]
        return Work(questions, AnsweringParameters(**given(**options)))

    def respond(self, answer: Answer) -> Any:
        several = self.parameters and (self.parameters.top_k or 1) > 1
        return shaped_like(self.inputs, [spans if several else spans[0] for spans in answer.results])


class AnswerSpan(BaseModel):
    """`answer` is the context from `start` to `end`, counted in code points."""

    answer: str
    score: float
    start: int
    end: int


_OPTIONAL_FIELDS = ("top_k", "max_answer_len", "max_seq_len", "doc_stride", "align_to_words")


def _rpc_work(request: inference_pb2.AnswerQuestionsRequest) -> Work:
    parameters = AnsweringParameters(
        handle_impossible_answer=request.handle_impossible_answer,
        **given(**{name: optional(request, name) for name in _OPTIONAL_FIELDS}),
    )
    return Work([Question(*pair) for pair in paired(request, "contexts")], parameters)


TASK = WireTask(
    name="question-answering",
    summary="Find the span of a context that answers a question",
    request=AnsweringRequest,
    response=AnswerSpan | list[AnswerSpan] | list[list[AnswerSpan]],
    rpc="AnswerQuestions",
    rpc_work=_rpc_work,
    rpc_results=lambda _, results: [{"answers": spans} for spans in results],
)

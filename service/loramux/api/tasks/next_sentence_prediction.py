from loramux.api.tasks.base import WireTask
from loramux.api.tasks.text_classification import ClassificationRequest, Label, Pair, rpc_results, rpc_work
from loramux.api.wire import Items


class SentencePair(Pair):
    text_pair: str
    """The text that may follow."""


class NextSentenceRequest(ClassificationRequest):
    inputs: SentencePair | Items[SentencePair]  # type: ignore[assignment]


TASK = WireTask(
    name="next-sentence-prediction",
    summary="Say whether one text follows another",
    request=NextSentenceRequest,
    response=list[list[Label]],
    rpc="PredictNextSentence",
    rpc_work=rpc_work,
    rpc_results=rpc_results,
)

from typing import Any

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
from loramux.api.tasks.text_classification import Label, rpc_results
from loramux.api.wire import Items, Wire, given
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.parameters import ZeroShotParameters
from loramux.v1 import inference_pb2


class ZeroShotOptions(Wire):
    candidate_labels: str | Items[str]
    """A list, or one text with commas between the labels."""
    hypothesis_template: str | None = None
    """Each label takes the place of `{}`. Default `This example is {}.`"""
    multi_label: bool | None = None
    """Scores each label by itself, so that the scores need not sum to 1."""
    truncation: Truncation | None = None
    """Cuts the text, and never the hypothesis."""


class ZeroShotRequest(TaskRequest):
    inputs: str | Items[str]
    parameters: ZeroShotOptions

    def work(self) -> Work:
        options, labels = self.parameters, self.parameters.candidate_labels
        if options.truncation == "only_second":
            raise InvalidInput("`truncation` cuts only the text here, so it cannot be `only_second`.")
        if isinstance(labels, str):
            labels = [label.strip() for label in labels.split(",") if label.strip()]
        parameters = ZeroShotParameters(
            labels,
            truncation=truncation_strategy(options.truncation) is not None,
            **given(hypothesis_template=options.hypothesis_template, multi_label=options.multi_label),
        )
        return Work(as_list(self.inputs), parameters)

    def respond(self, answer: Answer) -> Any:
        return shaped_like(self.inputs, answer.results)


def _rpc_work(request: inference_pb2.ClassifyZeroShotRequest) -> Work:
    parameters = ZeroShotParameters(
        list(request.candidate_labels),
        multi_label=request.multi_label,
        truncation=request.truncation,
        **given(hypothesis_template=optional(request, "hypothesis_template")),
    )
    return Work(list(request.texts), parameters)


TASK = WireTask(
    name="zero-shot-classification",
    summary="Score labels that the model was not trained on",
    request=ZeroShotRequest,
    response=list[Label] | list[list[Label]],
    rpc="ClassifyZeroShot",
    rpc_work=_rpc_work,
    rpc_results=rpc_results,
)

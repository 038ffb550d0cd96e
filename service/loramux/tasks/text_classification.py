"""A score for each label, for a text or a pair of texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loramux.adapters.blueprint import SEQUENCE_CLASSIFIER
from loramux.parameters import ClassificationParameters, Label, TextPair
from loramux.tasks.budget import labels_bytes
from loramux.tasks.inputs import encode, fit, need_for, ranked_labels, sigmoid, softmax
from loramux.tasks.work import Pass, Plan, TaskModel

QUICK = True


def serves(model: TaskModel) -> bool:
    return SEQUENCE_CLASSIFIER in model.heads


def plan(item: Any, parameters: ClassificationParameters, model: TaskModel) -> Plan:
    function = parameters.function_to_apply or _usual_function(model)
    return classify(item, parameters, model, SEQUENCE_CLASSIFIER, model.labels, function)


def classify(
    item: Any,
    parameters: ClassificationParameters,
    model: TaskModel,
    head: str,
    labels: Sequence[str],
    function: str,
) -> Plan:
    texts = [item.text, item.text_pair] if isinstance(item, TextPair) else [item]
    model.budget.answer(labels_bytes(labels, parameters.top_k))
    ids = [encode(text, model, need_for(parameters.truncation, model)).ids for text in texts]
    if parameters.truncation and len(ids) == 2 and min(map(len, ids)) > 2 * model.window:
        ids = [encode(text, model).ids for text in texts]  # The longer one gets the odd token.
    framed = fit(ids, model, parameters.truncation)
    model.budget.run(1, len(framed.ids))

    def finish(reads: list[np.ndarray]) -> list[Label]:
        logits = scores = reads[0][0]
        if function == "softmax":
            scores = softmax(logits)
        elif function == "sigmoid":
            scores = sigmoid(logits)
        return ranked_labels(labels, scores, logits, parameters.top_k)

    return Plan([Pass(framed.ids, head, rows=None, type_ids=framed.type_ids)], finish)


def _usual_function(model: TaskModel) -> str:
    if model.problem_type == "regression":
        return "none"
    return (
        "sigmoid"
        if model.problem_type == "multi_label_classification" or len(model.labels) == 1
        else "softmax"
    )

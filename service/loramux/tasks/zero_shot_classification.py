"""A score for each of the caller's labels, by asking an entailment model whether the text implies it."""

from typing import Any

import numpy as np

from loramux.adapters.blueprint import SEQUENCE_CLASSIFIER
from loramux.parameters import Label, ZeroShotParameters
from loramux.tasks.budget import labels_bytes
from loramux.tasks.inputs import encode, fit, need_for, ranked_labels, softmax
from loramux.tasks.work import Pass, Plan, TaskModel


def serves(model: TaskModel) -> bool:
    return SEQUENCE_CLASSIFIER in model.heads and len(model.labels) > 1 and _find("entail", model) is not None


def plan(text: Any, parameters: ZeroShotParameters, model: TaskModel) -> Plan:
    labels = parameters.candidate_labels
    model.budget.answer(labels_bytes(labels))
    premise = encode(text, model, need_for(parameters.truncation, model)).ids
    passes = []
    for label in labels:
        hypothesis = encode(parameters.hypothesis_template.replace("{}", label), model, "fit").ids
        framed = fit([premise, hypothesis], model, "only_first" if parameters.truncation else None)
        model.budget.run(1, len(framed.ids))
        passes.append(Pass(framed.ids, SEQUENCE_CLASSIFIER, rows=None, type_ids=framed.type_ids))

    def finish(reads: list[np.ndarray]) -> list[Label]:
        logits = np.concatenate(reads)
        yes, no = _find("entail", model), _find("contra", model)
        if parameters.multi_label or len(labels) == 1:
            scores = softmax(logits[:, [yes, (0 if yes else -1) if no is None else no]])[:, 0]
        else:
            scores = softmax(logits[:, yes])
        return ranked_labels(labels, scores, scores)

    return Plan(passes, finish)


def _find(start: str, model: TaskModel) -> Any:
    return next((index for index, label in enumerate(model.labels) if label.lower().startswith(start)), None)

"""How well a document answers a query, from a cross-encoder: a classifier of pairs with one output."""

import numpy as np

from loramux.adapters.blueprint import SEQUENCE_CLASSIFIER
from loramux.errors import UnsupportedTask
from loramux.parameters import RerankParameters, TextPair
from loramux.tasks.budget import NUMBER_BYTES
from loramux.tasks.inputs import check_text, encode, fit, need_for, sigmoid
from loramux.tasks.work import Pass, Plan, TaskModel

QUICK = True
UNLISTED = True


def serves(model: TaskModel) -> bool:
    return SEQUENCE_CLASSIFIER in model.heads


def plan(item: TextPair, parameters: RerankParameters, model: TaskModel) -> Plan:
    if len(model.labels) != 1:
        raise UnsupportedTask(
            f"Reranking needs a classifier with one output, and this has {len(model.labels)}."
        )
    if model.reranking.refusal:
        raise UnsupportedTask(model.reranking.refusal)
    need = need_for(parameters.truncation, model)
    query = encode(model.reranking.prompt + check_text(item.text, model), model, "fit").ids
    if item.text_pair.strip():
        document = encode(item.text_pair, model, "start" if parameters.max_tokens_per_doc else need).ids
    else:  # A retriever may return an empty document, and it is scored like any other.
        document = model.vocabulary.encode(item.text_pair).ids
    document = document[: parameters.max_tokens_per_doc]
    framed = fit([query, document], model, "longest_first" if parameters.truncation else None)
    model.budget.run(1, len(framed.ids))
    model.budget.answer(2 * NUMBER_BYTES)

    def finish(reads: list[np.ndarray]) -> float:
        return sigmoid(reads[0][0]).item()

    return Plan([Pass(framed.ids, SEQUENCE_CLASSIFIER, rows=None, type_ids=framed.type_ids)], finish)

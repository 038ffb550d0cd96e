"""Whether one text follows another, by BERT's pretraining head."""

from typing import Any

from loramux.adapters.blueprint import NEXT_SENTENCE
from loramux.errors import InvalidInput
from loramux.parameters import ClassificationParameters, TextPair
from loramux.tasks.text_classification import classify
from loramux.tasks.work import Plan, TaskModel

QUICK = True


def serves(model: TaskModel) -> bool:
    return NEXT_SENTENCE in model.heads


def plan(item: Any, parameters: ClassificationParameters, model: TaskModel) -> Plan:
    if not isinstance(item, TextPair):
        raise InvalidInput("Expected two texts: `text` and `text_pair`.")
    function = parameters.function_to_apply or "softmax"
    return classify(item, parameters, model, NEXT_SENTENCE, ("IsNext", "NotNext"), function)

"""How much each token of a short text looks at each other token."""

from typing import Any

import numpy as np

from loramux.errors import InvalidInput
from loramux.parameters import Attention, AttentionParameters, check_range
from loramux.tasks.budget import NUMBER_BYTES
from loramux.tasks.inputs import encode
from loramux.tasks.work import Pass, Plan, TaskModel

NEEDS_NO_HEAD = True
MAX_TOKENS = 256  # The answer grows with the square.


def serves(model: TaskModel) -> bool:
    return model.attention_shape is not None


def plan(text: Any, parameters: AttentionParameters, model: TaskModel) -> Plan:
    assert model.attention_shape
    layers, heads = model.attention_shape
    check_range("layer", parameters.layer, -layers, layers - 1)
    check_range("head", parameters.head, 0, heads - 1)
    ids = model.vocabulary.frame(encode(text, model, "fit").ids).ids
    if len(ids) > (limit := min(MAX_TOKENS, model.window)):
        raise InvalidInput(f"The text has {len(ids)} tokens, and attention is shown for at most {limit}.")
    model.budget.run(1, len(ids))
    model.budget.answer(len(ids) ** 2 * NUMBER_BYTES)

    def finish(reads: list[np.ndarray]) -> Attention:
        # An adapter's virtual tokens come first, and are left out.
        weights = reads[0][:, -len(ids) :].tolist()
        return {
            "tokens": [model.vocabulary.tokenizer.id_to_token(id) or "" for id in ids],
            "weights": weights,
        }

    return Plan(
        [Pass(ids, None, range(len(ids)), attention=(parameters.layer % layers, parameters.head))], finish
    )

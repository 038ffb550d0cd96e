"""Token ids as text, special tokens included. It runs no pass."""

from loramux.tasks.inputs import check_ids
from loramux.tasks.work import Plan, TaskModel

UNLISTED = True


def serves(model: TaskModel) -> bool:
    return True


def plan(ids: list[int], parameters: None, model: TaskModel) -> Plan:
    check_ids("`tokens`", ids, model)
    model.budget.answer(sum(len(model.vocabulary.piece(id)) for id in ids))
    text = model.vocabulary.decode(ids, keep_special=True)
    return Plan([], lambda _: text)

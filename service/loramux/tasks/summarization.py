"""A shorter text that says the same."""

from typing import Any

from loramux.errors import InvalidInput
from loramux.parameters import Seq2SeqParameters
from loramux.tasks import seq2seq
from loramux.tasks.work import Plan, TaskModel


def serves(model: TaskModel) -> bool:
    return seq2seq.serves_task(model, "summarization")


def plan(text: Any, parameters: Seq2SeqParameters, model: TaskModel) -> Plan:
    if parameters.src_lang or parameters.tgt_lang:
        raise InvalidInput("`src_lang` and `tgt_lang` are for translation.")
    by_task = model.generation_settings
    return seq2seq.plan_text(text, parameters, model, by_task.get("summarization", by_task[""]))

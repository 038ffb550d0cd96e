"""A shorter text that says the same."""

from typing import Any

from loramux.errors import InvalidInput
from loramux.parameters import RewritingParameters
from loramux.tasks import rewriting
from loramux.tasks.work import Model, Plan


def serves(model: Model) -> bool:
    return rewriting.does(model, "summarization")


def plan(text: Any, parameters: RewritingParameters, model: Model) -> Plan:
    if parameters.src_lang or parameters.tgt_lang:
        raise InvalidInput("`src_lang` and `tgt_lang` are for translation.")
    by_task = model.generation_settings
    return rewriting.plan_text(text, parameters, model, by_task.get("summarization", by_task[""]))

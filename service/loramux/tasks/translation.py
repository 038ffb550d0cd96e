"""A text in another language."""

import re
from typing import Any

from loramux.errors import InvalidInput
from loramux.parameters import Seq2SeqParameters
from loramux.tasks import seq2seq
from loramux.tasks.work import Plan, TaskModel

_PAIR = re.compile(r"translation_(\w+)_to_(\w+)")


def serves(model: TaskModel) -> bool:
    return seq2seq.serves_task(model, "translation")


def plan(text: Any, parameters: Seq2SeqParameters, model: TaskModel) -> Plan:
    by_task = model.generation_settings
    pairs = {(found[1], found[2]): by_task[name] for name in by_task if (found := _PAIR.fullmatch(name))}
    fitting = [
        settings
        for (source, target), settings in pairs.items()
        if parameters.src_lang in (None, source) and parameters.tgt_lang in (None, target)
    ]
    if not fitting and (parameters.src_lang or parameters.tgt_lang):
        known = ", ".join(f"{source} to {target}" for source, target in pairs) or "no pairs"
        raise InvalidInput(
            f"`src_lang` and `tgt_lang` match none of the checkpoint's languages: it names {known}. "
            "Leave them out, and give any instruction that the model needs as `prefix`."
        )
    # A text that starts with a pair's own prefix has chosen that pair. Otherwise it is the first.
    chosen = [
        s for s in fitting if isinstance(text, str) and s.get("prefix") and text.startswith(s["prefix"])
    ]
    settings = [*chosen, *fitting, by_task.get("translation", by_task[""])][0]
    return seq2seq.plan_text(text, parameters, model, settings)

"""A text in another language."""

import dataclasses
import difflib
import re
from typing import Any

from loramux.errors import InvalidInput
from loramux.model_files.generation import Settings
from loramux.parameters import Seq2SeqParameters
from loramux.tasks import seq2seq
from loramux.tasks.work import Plan, TaskModel
from loramux.text.languages import Languages

_PAIR = re.compile(r"translation_(\w+)_to_(\w+)")
_TARGET_SETTINGS = {"first": "forced_bos_token_id", "start": "decoder_start_token_id"}


def serves(model: TaskModel) -> bool:
    return seq2seq.serves_task(model, "translation")


def plan(text: Any, parameters: Seq2SeqParameters, model: TaskModel) -> Plan:
    languages, by_task = model.vocabulary.languages, model.generation_settings
    if languages is None:
        return seq2seq.plan_text(text, parameters, model, _settings_by_prefix(text, parameters, model))
    settings = next((by_task[name] for name in by_task if name.startswith("translation")), by_task[""])
    if languages.target_place == "source":
        return seq2seq.plan_text(text, _with_target_prefix(text, parameters, languages), model, settings)

    name = _TARGET_SETTINGS[languages.target_place]
    if parameters.tgt_lang or settings.get(name) not in languages.ids.values():
        settings = {**settings, name: _id_of("tgt_lang", parameters.tgt_lang or languages.target, languages)}
    source = _id_of("src_lang", parameters.src_lang or languages.source, languages)
    return seq2seq.plan_text(text, parameters, model, settings, source)


def _settings_by_prefix(text: Any, parameters: Seq2SeqParameters, model: TaskModel) -> Settings:
    """For T5, whose config has a prefix for each pair of languages."""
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
    return [*chosen, *fitting, by_task.get("translation", by_task[""])][0]


def _with_target_prefix(text: Any, parameters: Seq2SeqParameters, languages: Languages) -> Seq2SeqParameters:
    """For Marian. A model with several targets reads one before the text, as in `>>fra<< Hello`."""
    target, several = parameters.tgt_lang, len(languages.ids) > 1
    if parameters.src_lang not in (None, languages.source):
        raise InvalidInput(f"The model translates from `{languages.source}`. Leave out `src_lang`.")
    if not several and target not in (None, languages.target, *languages.ids):
        raise InvalidInput(f"The model translates into `{languages.target}`. Leave out `tgt_lang`.")
    if not several:
        return parameters
    if written := re.match(">>(.{1,40}?)<<", parameters.prefix or str(text)):
        _id_of("tgt_lang", written[1], languages)
        if target not in (None, written[1]):
            raise InvalidInput(f"The text starts with {written[0]}, and `tgt_lang` names another language.")
        return parameters
    _id_of("tgt_lang", target, languages)
    return dataclasses.replace(parameters, prefix=f">>{target}<< {parameters.prefix or ''}")


def _id_of(name: str, code: str | None, languages: Languages) -> int:
    if code in languages.ids:
        return languages.ids[code]
    start = (code or "")[:20].lower()
    near = [each for each in languages.ids if each.lower().startswith(start)]
    examples = ", ".join((near or difflib.get_close_matches(start, languages.ids, cutoff=0))[:4])
    fault = f"The model has no language {code[:40]!r}" if code else "The model knows many languages"
    raise InvalidInput(f"{fault}. Set `{name}` to one of its codes, such as {examples}.")

"""Generation on an encoder-decoder, under the checkpoint's own settings unless the caller gives others."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from loramux.adapters.blueprint import LANGUAGE_MODEL
from loramux.errors import InvalidInput
from loramux.parameters import MAX_BEAMS, GenerationParameters, RewritingParameters
from loramux.tasks.beams import BeamSearch
from loramux.tasks.inputs import encode, fit
from loramux.tasks.rules import Rules
from loramux.tasks.work import Model, Pass, Plan, Writer
from loramux.tasks.writer import make_writers

Settings = Mapping[str, Any]  # as in generation_config.json


def does(model: Model, task: str) -> bool:
    """A checkpoint that names its tasks does no others, unless an adapter has taught it."""
    if model.generation_settings is None or LANGUAGE_MODEL not in model.heads:
        return False
    named = [name for name in model.generation_settings if name]
    return model.adapted or not named or any(name.startswith(task) for name in named)


def plan_text(text: Any, parameters: RewritingParameters, model: Model, settings: Settings) -> Plan:
    encode(text, model)  # A prefix must not hide an empty text.
    prefix = (settings.get("prefix") or "") if parameters.prefix is None else parameters.prefix
    ids = encode(text if text.startswith(prefix) else prefix + text, model).ids
    return plan_ids(
        fit([ids], model, "only_first" if parameters.truncation else None).ids,
        parameters.generation, model, settings,
    )  # fmt: skip


def plan_ids(source: list[int], parameters: GenerationParameters, model: Model, settings: Settings) -> Plan:
    if parameters.prompt_logprobs or parameters.max_new_tokens == 0:
        raise InvalidInput("An encoder-decoder does not predict its prompt, so it cannot score one.")
    parameters = _with_defaults(parameters, settings)
    rules = _rules(parameters, settings, model)
    lead = [settings["decoder_start_token_id"]]
    sequences = make_writers(source, rules, parameters, model, lead)
    writers: list[Writer] = list(sequences)
    if parameters.num_beams != 1:
        writers = [BeamSearch(parameters, rules, lead, sequences)]
    passes = [Pass(source, LANGUAGE_MODEL, (), writer=writer) for writer in writers]
    return Plan(passes, lambda _: [sequence.result for sequence in sequences], prompt_tokens=len(source))


def _with_defaults(parameters: GenerationParameters, settings: Settings) -> GenerationParameters:
    beams = parameters.num_beams or min(settings.get("num_beams", 1), MAX_BEAMS)
    conflicts = {
        "sampling": parameters.temperature,
        "a JSON schema": parameters.json_schema is not None,
        "alternative tokens": parameters.top_logprobs,
        "more sequences than beams": parameters.num_return_sequences > beams,
    }
    if conflict := next((name for name, asked in conflicts.items() if asked), None):
        if (parameters.num_beams or 1) > 1:
            raise InvalidInput(f"Beam search cannot be combined with {conflict}. Leave out `num_beams`.")
        beams = 1
    own = {
        name: settings[name]
        for name in ("length_penalty", "early_stopping")
        if name in settings and getattr(parameters, name) is None
    }
    if own.get("early_stopping") == "never":
        own["early_stopping"] = False
    if parameters.repetition_penalty == 1:
        own["repetition_penalty"] = settings.get("repetition_penalty", 1.0)
    return dataclasses.replace(parameters, num_beams=beams, **own)


def _rules(parameters: GenerationParameters, settings: Settings, model: Model) -> Rules:
    """`max_length` and `min_length` count the decoder's start token."""
    limit = parameters.max_new_tokens or (parameters.max_length and parameters.max_length - 1)
    if limit is None:
        own = settings.get("max_new_tokens") or settings.get("max_length", 1) - 1
        limit = min(own or parameters.default_new_tokens or model.window, model.window)
    if not 0 < limit <= model.window:
        raise InvalidInput(f"The model writes from 1 to {model.window} new tokens, not {limit}.")
    if parameters.json_schema is not None:
        return Rules(limit, model.vocabulary.end_ids)
    least, size = parameters.min_new_tokens, parameters.no_repeat_ngram_size
    bad_words = [word[0] for word in settings.get("bad_words_ids", ()) if len(word) == 1]
    return Rules(
        limit,
        model.vocabulary.end_ids,
        settings.get("min_new_tokens", settings.get("min_length", 0) - 1) if least is None else least,
        settings.get("no_repeat_ngram_size", 0) if size is None else size,
        (*settings.get("suppress_tokens", ()), *bad_words),
        settings.get("forced_bos_token_id"),
        settings.get("forced_eos_token_id"),
    )

"""Chooses sampling, beams, the grammar and stop strings: from the request, or else from generation_config.json."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from loramux.errors import InvalidInput, InvalidModelFile, UnsupportedTask
from loramux.model_files.generation import Settings, as_list, check_supported
from loramux.parameters import MAX_BEAMS, Chat, GenerationParameters
from loramux.tasks.grammar import Grammar
from loramux.tasks.inputs import check_ids
from loramux.tasks.reply_grammar import reply_grammar
from loramux.tasks.rules import Rules
from loramux.tasks.work import Sampling, TaskModel
from loramux.text.reply_parser import ReplyShape

_USUAL_TOP_K = 50  # transformers' own, which a model that is set to sample was tried with


@dataclass(frozen=True, slots=True)
class Decoding:
    sampling: Sampling
    rules: Rules
    stop: list[str]
    beams: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    grammar: Grammar | None  # each sequence forks it
    reply: ReplyShape | None


def choose_decoding(
    parameters: GenerationParameters,
    settings: Settings,
    model: TaskModel,
    lead: int,
    limit: int,
    chat: Chat | None = None,
    reply: ReplyShape | None = None,
) -> Decoding:
    """The decoder is given `lead` tokens, and writes up to `limit`."""

    def chosen(name: str, otherwise: Any) -> Any:
        asked = getattr(parameters, name)
        return settings.get(name, otherwise) if asked is None else asked

    samples = parameters.do_sample
    if samples is None and (parameters.temperature is not None or (parameters.num_beams or 1) > 1):
        samples = bool(parameters.temperature)
    elif samples is None:
        samples = settings.get("do_sample", parameters.samples_by_default)
    temperature = chosen("temperature", 1.0) if samples else 0.0
    has_tools = bool(chat and chat.tools)
    beams = _beams(parameters, settings, bool(temperature), has_tools)
    try:
        check_supported(settings, bool(temperature), beams > 1)
    except InvalidModelFile as reason:
        raise UnsupportedTask(str(reason)) from None

    rules, suppressed = Rules(limit, model.vocabulary.end_ids), list[int]()
    if parameters.json_schema is None and not has_tools:
        rules, suppressed = _rules(parameters, settings, model, lead, limit)
    elif parameters.min_new_tokens or parameters.no_repeat_ngram_size:
        raise InvalidInput(
            "A JSON schema or tools cannot be combined with `min_new_tokens` or `no_repeat_ngram_size`."
        )
    check_ids("`logit_bias`", list(parameters.logit_bias), model)
    check_ids("`stop_token_ids`", parameters.stop_token_ids, model)
    biases = parameters.logit_bias | dict.fromkeys(suppressed, -np.inf)
    sampling = Sampling(
        temperature,
        max(chosen("top_k", _USUAL_TOP_K if settings.get("do_sample") else 0), 0),
        chosen("top_p", 1.0),
        chosen("min_p", 0.0),
        chosen("repetition_penalty", 1.0),
        parameters.presence_penalty,
        parameters.frequency_penalty,
        (np.array(list(biases)), np.array(list(biases.values()), np.float32)) if biases else None,
        parameters.top_logprobs,
    )
    stop = as_list(settings.get("stop_strings")) if parameters.stop is None else parameters.stop
    grammar = reply_grammar(parameters.json_schema, chat, reply, model.vocabulary)
    return Decoding(
        sampling,
        rules,
        stop,
        beams,
        chosen("length_penalty", 1.0),
        chosen("early_stopping", False),
        grammar,
        reply,
    )


def _beams(parameters: GenerationParameters, settings: Settings, samples: bool, has_tools: bool) -> int:
    """A request that conflicts with the checkpoint's default beam search gets one beam."""
    beams = parameters.num_beams or min(settings.get("num_beams") or 1, MAX_BEAMS)
    conflicts = {
        "sampling": samples,
        "a JSON schema or tools": parameters.json_schema is not None or has_tools,
        "`stop_token_ids`": parameters.stop_token_ids,
        "alternative tokens": parameters.top_logprobs,
        "the prompt's log-probabilities": parameters.prompt_logprobs,
        "more sequences than beams": parameters.num_return_sequences > beams,
    }
    conflict = next((name for name, asked in conflicts.items() if asked), None)
    if conflict and (parameters.num_beams or 1) > 1:
        raise InvalidInput(f"Beam search cannot be combined with {conflict}. Leave out `num_beams`.")
    return 1 if conflict else beams


def _rules(
    parameters: GenerationParameters, settings: Settings, model: TaskModel, lead: int, limit: int
) -> tuple[Rules, list[int]]:
    """Also gives the tokens that are never written."""
    ends, suppressed = model.vocabulary.end_ids, list(settings.get("suppress_tokens", ()))
    bad_words: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for *start, last in settings.get("bad_words_ids", ()):
        if start:
            bad_words[len(start)][tuple(start)].append(last)
        elif last not in ends:
            suppressed.append(last)
    least, size = parameters.min_new_tokens, parameters.no_repeat_ngram_size
    rules = Rules(
        limit,
        ends,
        max(settings.get("min_new_tokens", settings.get("min_length", 0) - lead), 0)
        if least is None
        else least,
        settings.get("no_repeat_ngram_size", 0) if size is None else size,
        bad_words,
        tuple(settings.get("begin_suppress_tokens", ())),
        settings.get("forced_bos_token_id") if lead == 1 else None,
        min(as_list(settings.get("forced_eos_token_id")), default=None),
    )
    return rules, suppressed

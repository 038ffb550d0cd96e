"""Continuations of a prompt, or the next turn of a chat."""

from typing import Any

from loramux.adapters.blueprint import LANGUAGE_MODEL
from loramux.errors import InvalidInput
from loramux.jobs import Generation
from loramux.model_files.generation import Settings
from loramux.parameters import Chat, GenerationParameters
from loramux.tasks import seq2seq
from loramux.tasks.beams import searching
from loramux.tasks.chat import render_chat, reply_shape
from loramux.tasks.decoding import choose_decoding
from loramux.tasks.inputs import Need, encode, token_ids, too_long
from loramux.tasks.sequence_state import affordable_tokens, make_states
from loramux.tasks.work import Pass, Plan, PromptLogprobs, TaskModel

_NO_MAX_LENGTH = 20  # what transformers has saved for a model whose author set none


def serves(model: TaskModel) -> bool:
    return LANGUAGE_MODEL in model.heads


def plan(item: Any, parameters: GenerationParameters, model: TaskModel) -> Plan:
    need: Need = "end" if parameters.truncate else "fit"
    settings, chat, reply = model.generation_settings[""], None, None
    if isinstance(item, Chat):
        text = render_chat(item, model)  # with the template's own special tokens
        chat, reply = item, reply_shape(item, text, parameters.json_schema is not None, model)
        prompt = encode(text, model, need).ids
    elif isinstance(item, list):
        prompt = token_ids("The prompt", item, model)
    else:
        prompt = model.vocabulary.frame(encode(item, model, need).ids).ids
    if parameters.truncate:
        prompt = prompt[-parameters.truncate :]
    if model.encoder_decoder:
        if len(prompt) > model.window:
            raise too_long(len(prompt), model, "Shorten it, or set `truncate`.")
        return seq2seq.plan_ids(prompt, parameters, model, settings)
    limit = _new_token_limit(len(prompt), parameters, model, settings)
    decoding = choose_decoding(parameters, settings, model, len(prompt), limit, chat, reply)
    states = make_states(prompt, prompt, decoding, parameters, model)

    def finish(reads: list[Any]) -> list[Generation]:
        return [state.result or state.finish("length", reads[index]) for index, state in enumerate(states)]

    rows = range(len(prompt) - 1 if parameters.prompt_logprobs else 0)
    reduce = PromptLogprobs(parameters.top_logprobs)
    running = searching(decoding, parameters.ignore_eos, prompt, states) if limit else [None] * len(states)
    passes = [Pass(prompt, LANGUAGE_MODEL, rows, reduce=reduce, state=state) for state in running]
    return Plan(passes, finish, prompt_tokens=len(prompt))


def _new_token_limit(
    prompt_tokens: int, parameters: GenerationParameters, model: TaskModel, settings: Settings
) -> int:
    room = model.window - prompt_tokens
    asked = parameters.max_new_tokens
    if room < (0 if asked == 0 else 1):
        raise too_long(
            prompt_tokens, model, "That leaves no room for an answer. Shorten it, or set `truncate`."
        )
    if asked is None and parameters.max_length is not None:
        asked = parameters.max_length - prompt_tokens
        if asked < 1:
            raise InvalidInput(
                f"The prompt has {prompt_tokens} tokens, so `max_length` must be more than that."
            )
    if asked is None:
        length = settings.get("max_length", _NO_MAX_LENGTH)
        own = settings.get("max_new_tokens") or (length != _NO_MAX_LENGTH and max(length - prompt_tokens, 0))
        return min(room, own or parameters.default_new_tokens or room, affordable_tokens(parameters, model))
    if asked > room:
        raise too_long(prompt_tokens, model, f"That leaves room for {room} new tokens, not {asked}.")
    return asked

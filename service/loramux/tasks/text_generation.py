"""Continuations of a prompt, or the next turn of a chat."""

from typing import Any

from jinja2 import TemplateError

from loramux.adapters.blueprint import LANGUAGE_MODEL
from loramux.errors import InvalidInput
from loramux.jobs import Generation
from loramux.parameters import Chat, GenerationParameters
from loramux.tasks import rewriting
from loramux.tasks.inputs import encode, token_ids, too_long
from loramux.tasks.rules import Rules
from loramux.tasks.work import Model, Pass, Plan, PromptLogprobs
from loramux.tasks.writer import make_writers


def serves(model: Model) -> bool:
    return LANGUAGE_MODEL in model.heads


def plan(item: Any, parameters: GenerationParameters, model: Model) -> Plan:
    prompt = _prompt(item, model)
    if parameters.truncate:
        prompt = prompt[-parameters.truncate :]
    if model.generation_settings is not None:
        if len(prompt) > model.window:
            raise too_long(len(prompt), model, "Shorten it, or set `truncate`.")
        return rewriting.plan_ids(prompt, parameters, model, model.generation_settings[""])
    if (parameters.num_beams or 1) > 1:
        raise InvalidInput("`num_beams` is for encoder-decoders. This model decodes greedily, or samples.")
    limit = _new_token_limit(len(prompt), parameters, model)
    rules = Rules(
        limit, model.vocabulary.end_ids, parameters.min_new_tokens or 0, parameters.no_repeat_ngram_size or 0
    )
    writers = make_writers(prompt, rules, parameters, model, prompt)

    def finish(reads: list[Any]) -> list[Generation]:
        return [
            writer.result or writer.finish("length", read)
            for writer, read in zip(writers, reads, strict=True)
        ]

    rows = range(len(prompt) - 1 if parameters.prompt_logprobs else 0)
    reduce = PromptLogprobs(parameters.top_logprobs)
    passes = [Pass(prompt, LANGUAGE_MODEL, rows, reduce=reduce, writer=w if limit else None) for w in writers]
    return Plan(passes, finish, prompt_tokens=len(prompt))


def _prompt(item: Any, model: Model) -> list[int]:
    if isinstance(item, list):
        return token_ids("The prompt", item, model)
    if not isinstance(item, Chat):
        return model.vocabulary.frame(encode(item, model).ids).ids
    if not model.vocabulary.chat_template:
        raise InvalidInput("This model has no chat template. Send it a plain prompt instead of messages.")
    if not item.messages:
        raise InvalidInput("The chat has no messages.")
    try:
        text = model.vocabulary.chat_template(item.messages)
    except TemplateError as error:
        raise InvalidInput(f"The model's chat template refused the messages: {error}") from None
    return list(encode(text, model).ids)  # A template writes its own special tokens.


def _new_token_limit(prompt_tokens: int, parameters: GenerationParameters, model: Model) -> int:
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
        return min(room, parameters.default_new_tokens or room)
    if asked > room:
        raise too_long(prompt_tokens, model, f"That leaves room for {room} new tokens, not {asked}.")
    return asked

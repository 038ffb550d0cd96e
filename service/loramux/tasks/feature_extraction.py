"""One vector for a text."""

import dataclasses
from typing import Any

import numpy as np

from loramux.errors import InvalidInput
from loramux.model_files.pooling import Pooling
from loramux.parameters import EmbeddingParameters, check_range
from loramux.tasks.budget import NUMBER_BYTES
from loramux.tasks.inputs import (
    Need,
    check_control_tokens,
    check_text,
    encode,
    template_of,
    token_ids,
    too_long,
)
from loramux.tasks.work import Pass, Plan, TaskModel

QUICK = True
NEEDS_NO_HEAD = True
# With fewer ids than this, another tokenizer's ids may survive decoding and encoding by chance.
_TELLING_IDS = 32


def serves(model: TaskModel) -> bool:
    return model.pooling is not None


def plan(item: Any, parameters: EmbeddingParameters, model: TaskModel) -> Plan:
    assert model.pooling and model.embedding_window
    pooling = _as_asked(model.pooling, parameters)
    if isinstance(item, list) and parameters.prompt_name is not None:
        raise InvalidInput("`prompt_name` needs text, and the input is token ids.")
    vocabulary = model.vocabulary.lowercased if pooling.lowercase else model.vocabulary
    model = dataclasses.replace(model, window=model.embedding_window, vocabulary=vocabulary)
    model.budget.answer(min(pooling.dimensions or pooling.size, pooling.size) * NUMBER_BYTES)
    side = parameters.truncation_direction or ("left" if vocabulary.cuts_left else "right")
    need: Need = "fit" if not parameters.truncate else "end" if side == "left" else "start"
    if isinstance(item, list):
        ids, (before, after) = _own_ids(item, model, pooling), (0, 0)
    else:
        ids, before, after = _encode(item, model, pooling, need)
    if (excess := len(ids) - model.window) > 0:
        if not parameters.truncate or before + after >= model.window:
            raise too_long(len(ids), model, "Shorten it, or set `truncate`.")
        cut = before if side == "left" else len(ids) - after - excess
        ids = ids[:cut] + ids[cut + excess :]

    model.budget.run(1, len(ids))
    first = 0 if isinstance(item, list) else _unpooled_tokens(model, pooling)
    if first >= len(ids):
        raise InvalidInput("The model's prompt leaves none of the text to embed.")
    rows = range(first, len(ids))
    rows = rows[:1] if pooling.modes == ["cls"] else rows[-1:] if pooling.modes == ["lasttoken"] else rows

    def finish(reads: list[np.ndarray]) -> list[float]:
        return pooling.finish(reads[0], parameters.normalize).tolist()

    return Plan([Pass(ids, None, rows, condense=lambda read: pooling.pool(read, first))], finish)


def _as_asked(pooling: Pooling, parameters: EmbeddingParameters) -> Pooling:
    name, dimensions = parameters.prompt_name, parameters.dimensions
    check_range("dimensions", dimensions, 1, pooling.size)
    if name is not None and name not in pooling.prompts:
        raise InvalidInput(f"The model has no prompt {name[:60]!r}. It has {', '.join(pooling.prompts)}.")
    prompt = pooling.prompt if name is None else pooling.prompts[name]
    return dataclasses.replace(pooling, prompt=prompt, dimensions=dimensions or pooling.dimensions)


def _encode(text: Any, model: TaskModel, pooling: Pooling, need: Need) -> tuple[list[int], int, int]:
    """The tokens, and how many at their start and at their end are never cut."""
    if pooling.prompt or pooling.messages:
        check_text(text, model)  # A prompt must not hide an empty text.
    if not pooling.messages:
        ids = encode(pooling.prompt + text if pooling.prompt else text, model, need).ids
        framed = model.vocabulary.frame(ids)
        return framed.ids, framed.starts[0], len(framed.ids) - framed.starts[0] - len(ids)

    def chat(content: str) -> list[int]:
        assert pooling.messages
        template = template_of(model)
        check_control_tokens([pooling.prompt, content], model)
        messages = pooling.messages.of(pooling.prompt, content, template.source)
        rendered = template(messages, pooling.messages.add_generation_prompt)
        return encode(rendered, model, "fit" if need == "fit" else "all").ids

    ids = chat(text)
    if len(ids) <= model.window:
        return ids, 0, 0
    endings = zip(
        chat("0")[::-1], chat("1 2 3 4")[::-1], strict=False
    )  # The template's own is the same in both.
    return ids, 0, next((count for count, (one, other) in enumerate(endings) if one != other), 0)


def _unpooled_tokens(model: TaskModel, pooling: Pooling) -> int:
    """As sentence-transformers counts the prompt: framed alone, without a special token at its end."""
    if pooling.pools_prompt or not pooling.prompt or pooling.messages:
        return 0
    ids = model.vocabulary.frame(model.vocabulary.encode(pooling.prompt).ids).ids
    return len(ids) - (not model.vocabulary.special_ids.isdisjoint(ids[-1:]))


def _own_ids(ids: list[Any], model: TaskModel, pooling: Pooling) -> list[int]:
    """Any ids give some vector, so they must show that they are this model's."""
    well_formed = ids and all(type(id) is int and id >= 0 for id in ids)
    if well_formed and (max(ids) >= model.embedding_rows or not _are_own(ids, model, pooling)):
        raise InvalidInput(
            "The token ids are not recognisably this model's own, with its special tokens. Send text instead. "
            "With LangChain's `OpenAIEmbeddings`, set `check_embedding_ctx_length=False`."
        )
    return token_ids("The input", ids, model)


def _are_own(ids: list[int], model: TaskModel, pooling: Pooling) -> bool:
    vocabulary = model.vocabulary
    frame, _, (start,) = vocabulary.frame([])
    before, after = ([], []) if pooling.messages else (frame[:start], frame[start:])
    inner = ids[len(before) : len(ids) - len(after)]
    if ids != before + inner + after:
        return False
    if before and after:
        return True
    inner = inner[: 8 * _TELLING_IDS]
    # The last word may have been cut, and then be written otherwise.
    kept = len(inner) if len(inner) < 8 * _TELLING_IDS else 4 * _TELLING_IDS
    again = vocabulary.encode(vocabulary.decode(inner, keep_special=True)).ids
    return again[:kept] == inner[:kept] and bool(before or after or len(inner) >= _TELLING_IDS)

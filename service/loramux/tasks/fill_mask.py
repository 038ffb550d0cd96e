"""The likeliest tokens for each mask in a text."""

import re
from typing import Any

import numpy as np

from loramux.adapters.blueprint import MASKED_LM
from loramux.errors import InvalidInput
from loramux.parameters import Candidate, FillMaskParameters
from loramux.tasks.budget import ITEM_BYTES, NUMBER_BYTES
from loramux.tasks.inputs import check_text, encode, fit, need_for
from loramux.tasks.work import Pass, Plan, TaskModel, TopTokens

_MASK = re.compile(r"\[MASK\]|<mask>")
_AT_START, _AFTER_SPACE, _ATTACHED = "", "a ", "a"
_MAX_CANDIDATES = 5000  # for all of a text's masks, since each repeats the text


def serves(model: TaskModel) -> bool:
    return MASKED_LM in model.heads and "mask_token" in model.vocabulary.special_tokens


def plan(text: Any, parameters: FillMaskParameters, model: TaskModel) -> Plan:
    vocabulary = model.vocabulary
    mask = vocabulary.special_tokens["mask_token"]
    mask_id = vocabulary.tokenizer.token_to_id(mask)
    assert mask_id is not None
    text = _MASK.sub(lambda _: mask, check_text(text, model))
    whole = encode(text, model, need_for(parameters.truncation, model)).ids
    ids = fit([whole], model, "only_first" if parameters.truncation else None).ids
    rows = [row for row, id in enumerate(ids) if id == mask_id]
    masks = max(whole.count(mask_id), text.count(mask))
    if not masks:
        raise InvalidInput(f"The text has no mask. Write {mask} where a word is missing.")
    if len(rows) < masks:
        raise InvalidInput(
            f"A {mask} lies past the model's window of {model.window} tokens. Shorten the text."
        )

    count = min(parameters.top_k, len(parameters.targets or ()) or model.embedding_rows)
    if count * len(rows) > _MAX_CANDIDATES:
        raise InvalidInput(
            f"{len(rows)} masks with `top_k` {count} is more than {_MAX_CANDIDATES} candidates."
        )
    model.budget.run(1, len(ids))
    model.budget.answer(count * len(rows) * (ITEM_BYTES + len(vocabulary.decode(ids, keep_special=True))))

    # A word's token depends on what is before it, so masks may have different tokens for the same targets.
    befores = text.split(mask) + [" "] * len(rows)  # A tokenizer may also find masks in another case.
    leads = [_lead(before, at) for at, before in enumerate(befores[: len(rows)])]
    by_lead = {
        lead: {_target_id(each, lead, model) for each in parameters.targets or ()} for lead in set(leads)
    }
    targets = sorted(set().union(*by_lead.values()))
    read = len(targets) if len(by_lead) > 1 and targets else min(count, len(targets) or count)
    model.budget.answer(2 * read * len(rows) * NUMBER_BYTES)

    def candidate(row: int, score: float, id: int) -> Candidate:
        # As transformers does, keep special tokens when other masks must stay visible.
        sequence = vocabulary.decode([*ids[:row], id, *ids[row + 1 :]], keep_special=len(rows) > 1)
        return {"score": score, "token": id, "token_str": vocabulary.decode([id], True), "sequence": sequence}

    def best(row: int, lead: str, values: list[float]) -> list[Candidate]:
        chosen = (targets[int(place)] if targets else int(place) for place in values[read:])
        scored = [
            (score, id)
            for score, id in zip(values, chosen, strict=False)
            if not targets or id in by_lead[lead]
        ]
        return [candidate(row, score, id) for score, id in scored[:count]]

    def finish(reads: list[np.ndarray]) -> list[list[Candidate]]:
        return [best(*each) for each in zip(rows, leads, reads[0].tolist(), strict=True)]

    return Plan([Pass(ids, MASKED_LM, rows, reduce=TopTokens(read, tuple(targets)))], finish)


def _lead(before: str, number: int) -> str:
    """Stands for the text between the mask of this number and the one before."""
    return _AFTER_SPACE if before[-1:].isspace() else _ATTACHED if before or number else _AT_START


def _target_id(target: str, lead: str, model: TaskModel) -> int:
    """The token that the target is after `lead`. A name such as `##ing` or `Ġcat` is that very token."""
    vocabulary = model.vocabulary
    named = vocabulary.tokenizer.token_to_id(target)
    if named is not None and (lead == _ATTACHED or named in vocabulary.special_ids):
        return int(named)
    context = _AFTER_SPACE if lead == _AFTER_SPACE else ""
    text = context + target.removeprefix(" ") if context else target
    ids = vocabulary.encode(text).ids[len(vocabulary.encode(context.rstrip())) :]
    if len(ids) == 1 and ids[0] not in vocabulary.special_ids:
        return int(ids[0])
    if named is not None and vocabulary.piece(named) != target.encode():
        return int(named)
    raise InvalidInput(
        f"The target {target[:80]!r} is not one token of the model's vocabulary in that place."
    )

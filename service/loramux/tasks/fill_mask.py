"""The likeliest tokens for each mask in a text."""

import re
from typing import Any

import numpy as np

from loramux.adapters.blueprint import MASKED_LM
from loramux.errors import InvalidInput
from loramux.parameters import FillMaskParameters
from loramux.tasks.inputs import encode, fit
from loramux.tasks.work import Model, Pass, Plan, TopTokens

_MASK = re.compile(r"\[MASK\]|<mask>")
_MAX_CANDIDATES = 5000  # for all of a text's masks, since each repeats the text


def serves(model: Model) -> bool:
    return MASKED_LM in model.heads and "mask_token" in model.vocabulary.special_tokens


def plan(text: Any, parameters: FillMaskParameters, model: Model) -> Plan:
    vocabulary = model.vocabulary
    mask = vocabulary.special_tokens["mask_token"]
    mask_id = vocabulary.tokenizer.token_to_id(mask)
    whole = encode(_MASK.sub(lambda _: mask, text) if isinstance(text, str) else text, model).ids
    ids = fit([whole], model, "only_first" if parameters.truncation else None).ids
    rows = [row for row, id in enumerate(ids) if id == mask_id]
    if mask_id not in whole:
        raise InvalidInput(f"The text has no mask. Write {mask} where a word is missing.")
    if len(rows) < whole.count(mask_id):
        raise InvalidInput(
            f"A {mask} lies past the model's window of {model.window} tokens. Shorten the text."
        )

    targets = sorted({_target_id(target, model) for target in parameters.targets or ()})
    count = min(parameters.top_k, len(targets) if targets else model.embedding_rows)
    if count * len(rows) > _MAX_CANDIDATES:
        raise InvalidInput(
            f"{len(rows)} masks with `top_k` {count} is more than {_MAX_CANDIDATES} candidates."
        )

    def candidate(row: int, score: float, place: int) -> dict[str, Any]:
        id = targets[place] if targets else place
        # As transformers does, keep special tokens when other masks must stay visible.
        sequence = vocabulary.decode([*ids[:row], id, *ids[row + 1 :]], keep_special=len(rows) > 1)
        return {"score": score, "token": id, "token_str": vocabulary.decode([id], True), "sequence": sequence}

    def finish(reads: list[np.ndarray]) -> list[list[dict[str, Any]]]:
        return [
            [candidate(row, read[rank], int(read[count + rank])) for rank in range(count)]
            for row, read in zip(rows, reads[0].tolist(), strict=True)
        ]

    return Plan([Pass(ids, MASKED_LM, rows, reduce=TopTokens(count, tuple(targets)))], finish)


def _target_id(target: str, model: Model) -> int:
    ids = model.vocabulary.encode(target).ids
    named = model.vocabulary.tokenizer.token_to_id(target)
    if named is not None:
        return int(named)
    if len(ids) != 1 or ids[0] in model.vocabulary.special_ids:
        raise InvalidInput(f"The target {target[:80]!r} is not one token of the model's vocabulary.")
    return int(ids[0])

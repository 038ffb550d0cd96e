"""One vector for a text."""

import dataclasses
from typing import Any

import numpy as np

from loramux.parameters import EmbeddingParameters
from loramux.tasks.inputs import encode, token_ids, too_long
from loramux.tasks.work import Model, Pass, Plan

QUICK = True
NEEDS_NO_HEAD = True


def serves(model: Model) -> bool:
    return model.pooling is not None


def plan(item: Any, parameters: EmbeddingParameters, model: Model) -> Plan:
    pooling = model.pooling
    assert pooling
    model = dataclasses.replace(model, window=min(model.window, pooling.limit))
    if isinstance(item, list):
        ids, frame_size = token_ids("The input", item, model), 0
    else:
        ids, frame_size = encode(item, model).ids, model.vocabulary.frame_size()
        if pooling.prompt or pooling.lowercase:
            text = pooling.prompt + item
            ids = encode(text.lower() if pooling.lowercase else text, model).ids
    room = model.window - frame_size
    if len(ids) > room and not parameters.truncate:
        raise too_long(len(ids) + frame_size, model, "Shorten it, or set `truncate`.")
    ids = ids[-room:] if parameters.truncation_direction == "left" else ids[:room]
    ids = ids if isinstance(item, list) else model.vocabulary.frame(ids).ids

    def finish(reads: list[np.ndarray]) -> list[float]:
        vector = pooling(reads[0])
        if pooling.normalize if parameters.normalize is None else parameters.normalize:
            vector = vector / max(np.linalg.norm(vector), 1e-12)
        return vector.astype(np.float32).tolist()

    rows: dict[tuple[str, ...], range] = {("cls",): range(1), ("lasttoken",): range(len(ids) - 1, len(ids))}
    return Plan([Pass(ids, None, rows.get(tuple(pooling.modes), range(len(ids))))], finish)

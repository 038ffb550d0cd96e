"""Checks and arithmetic that several tasks share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Encoding

from loramux.errors import InvalidInput, TooLarge
from loramux.tasks.work import Model
from loramux.text.vocabulary import Framed


def encode(text: object, model: Model) -> Encoding:
    if not isinstance(text, str):
        raise InvalidInput(f"Expected a text, not {'null' if text is None else type(text).__name__}.")
    if len(text) > model.max_text_characters:
        raise TooLarge(f"The text has {len(text)} characters, and the limit is {model.max_text_characters}.")
    encoding = model.vocabulary.encode(text)
    if not len(encoding):
        raise InvalidInput("The text is empty, or holds nothing that the model can read.")
    return encoding


def check_ids(name: str, ids: list[Any], model: Model) -> None:
    for id in ids:
        if type(id) is not int or not 0 <= id < model.embedding_rows:
            raise InvalidInput(
                f"{name} holds {id!r}, and token ids run from 0 to {model.embedding_rows - 1}."
            )


def token_ids(name: str, ids: list[Any], model: Model) -> list[int]:
    if not ids:
        raise InvalidInput(f"{name} is empty.")
    check_ids(name, ids, model)
    return list(ids)


def too_long(tokens: int, model: Model, advice: str) -> InvalidInput:
    return InvalidInput(f"The text has {tokens} tokens, and the model's window is {model.window}. {advice}")


def fit(texts: list[list[int]], model: Model, truncation: str | None) -> Framed:
    """One text or a pair, framed. They are cut only by a `truncation` strategy, as transformers names them."""
    room = model.window - model.vocabulary.frame_size(len(texts))
    lengths = [len(text) for text in texts]
    excess = sum(lengths) - room
    if excess > 0:
        if truncation is None:
            raise too_long(model.window + excess, model, "Shorten it, or ask for truncation.")
        if len(texts) == 2 and truncation == "longest_first":
            shorter = int(lengths[0] > lengths[1])
            lengths[shorter] = min(lengths[shorter], room // 2)
            lengths[1 - shorter] = room - lengths[shorter]
        else:
            lengths[-1 if truncation == "only_second" else 0] -= excess
        if min(lengths) < 1:
            raise too_long(model.window + excess, model, f"Truncating with {truncation} cannot make it fit.")
    return model.vocabulary.frame(*(text[:length] for text, length in zip(texts, lengths, strict=True)))


def window_starts(tokens: int, room: int, overlap: int) -> range:
    # Nearer the window, a short request could ask for any amount of work.
    if tokens > room and overlap > room * 3 // 4:
        raise InvalidInput(f"Windows hold {room} tokens of text, so they can share at most {room * 3 // 4}.")
    return range(0, tokens - overlap, room - overlap) if tokens > room else range(1)


def ranked_labels(
    labels: Sequence[str], scores: np.ndarray, logits: np.ndarray, top_k: int | None = None
) -> list[dict[str, Any]]:
    """Best first, by `logits`, which still differ where scores have rounded to 0 or 1."""
    order = np.argsort(-logits, kind="stable")[:top_k]
    ranked = zip(order.tolist(), scores[order].tolist(), strict=True)
    return [{"label": labels[index], "score": score} for index, score in ranked]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)

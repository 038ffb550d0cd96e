"""Checks and arithmetic that several tasks share."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from tokenizers import Encoding

from loramux.errors import InvalidInput, TooLarge
from loramux.parameters import Label
from loramux.tasks.work import TaskModel
from loramux.text.templates import ChatTemplate
from loramux.text.vocabulary import Framed

# Which of a text's tokens are needed. With "fit", all are, and it is refused unless they fit the window.
Need = Literal["all", "fit", "start", "end"]

# A text of this many characters for each token of the window hardly ever fits.
_CHARACTERS_TRIED = 16
_EMPTY = "The text is empty, or holds nothing that the model can read."


def check_text(text: object, model: TaskModel) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f"Expected a text, not {'null' if text is None else type(text).__name__}.")
    check_characters(len(text), model)
    if not text or (text.isspace() and not len(model.vocabulary.encode(text[:100]))):
        raise InvalidInput(_EMPTY)
    return text


def check_characters(count: int, model: TaskModel) -> None:
    if count > model.max_text_characters:
        raise TooLarge(f"The text has {count} characters, and the limit is {model.max_text_characters}.")


def encode(text: object, model: TaskModel, need: Need = "all") -> Encoding:
    """Of a text that is far longer than the window, only a part that has the tokens that are needed."""
    text = check_text(text, model)
    part = None if need == "all" else _part(text, model, from_end=need == "end")
    if part is not None and need == "fit":
        raise too_long(f"over {len(part)}", model, "Shorten it, or ask for truncation.")
    encoding = model.vocabulary.encode(text) if part is None else part
    if not len(encoding):
        raise InvalidInput(_EMPTY)
    return encoding


def _part(text: str, model: TaskModel, from_end: bool) -> Encoding | None:
    """Over two windows of tokens, of which the outer one does not depend on where the text was cut."""
    size, window = _CHARACTERS_TRIED * model.window, model.window
    while 4 * size < len(text):
        one, other = (model.vocabulary.encode(text[-n:] if from_end else text[:n]) for n in (size, size + 1))
        outer = slice(-window, None) if from_end else slice(window)
        if len(one) > 2 * window and one.ids[outer] == other.ids[outer]:
            return one
        size *= 4
    return None


def need_for(truncation: object, model: TaskModel) -> Need:
    return "fit" if not truncation else "end" if model.vocabulary.cuts_left else "start"


def template_of(model: TaskModel) -> ChatTemplate:
    if not model.vocabulary.chat_template:
        raise InvalidInput("This model has no chat template. Send it a plain prompt instead of messages.")
    return model.vocabulary.chat_template


def check_control_tokens(texts: Sequence[str], model: TaskModel) -> None:
    """For the caller's texts that go into a chat template."""
    vocabulary = model.vocabulary
    if vocabulary.control_tokens:
        for token in vocabulary.encode(" ".join(texts)).tokens:
            if token in vocabulary.control_tokens:
                raise InvalidInput(
                    f"A message holds the control token {token!r}. The model's `sanitize_control_tokens` asks for "
                    "it to be read as plain text, which is not supported."
                )


def check_ids(name: str, ids: list[Any], model: TaskModel) -> None:
    for id in ids:
        if type(id) is not int or not 0 <= id < model.embedding_rows:
            raise InvalidInput(
                f"{name} holds {id!r}, and token ids run from 0 to {model.embedding_rows - 1}."
            )


def token_ids(name: str, ids: list[Any], model: TaskModel) -> list[int]:
    if not ids:
        raise InvalidInput(f"{name} is empty.")
    check_ids(name, ids, model)
    return list(ids)


def too_long(tokens: int | str, model: TaskModel, advice: str) -> InvalidInput:
    return InvalidInput(f"The text has {tokens} tokens, and the model's window is {model.window}. {advice}")


def fit(texts: list[list[int]], model: TaskModel, truncation: str | None) -> Framed:
    """One text or a pair, framed. They are cut only by a `truncation` strategy, as transformers names them."""
    vocabulary, lengths = model.vocabulary, [len(text) for text in texts]
    frame_size = vocabulary.frame_size(len(texts))
    tokens = sum(lengths) + frame_size
    room = (min(model.window, vocabulary.max_length) if truncation else model.window) - frame_size
    excess = sum(lengths) - room
    if excess > 0:
        if truncation is None:
            raise too_long(tokens, model, "Shorten it, or ask for truncation.")
        if len(texts) == 2 and truncation == "longest_first":
            shorter = int(lengths[0] > lengths[1])
            lengths[shorter] = min(lengths[shorter], room // 2)
            lengths[1 - shorter] = room - lengths[shorter]
        else:
            lengths[-1 if truncation == "only_second" else 0] -= excess
        if any(n < 1 for text, n in zip(texts, lengths, strict=True) if text):
            raise too_long(tokens, model, f"Truncating with {truncation} cannot make it fit.")
        texts = [
            text[-n:] if vocabulary.cuts_left else text[:n] for text, n in zip(texts, lengths, strict=True)
        ]
    return vocabulary.frame(*texts)


def window_starts(tokens: int, room: int, overlap: int) -> range:
    # Nearer the window, a short request could ask for any amount of work.
    if tokens > room and overlap > room * 3 // 4:
        raise InvalidInput(f"Windows hold {room} tokens of text, so they can share at most {room * 3 // 4}.")
    return range(0, tokens - overlap, room - overlap) if tokens > room else range(1)


def ranked_labels(
    labels: Sequence[str], scores: np.ndarray, logits: np.ndarray, top_k: int | None = None
) -> list[Label]:
    """Best first, by `logits`, which still differ where scores have rounded to 0 or 1."""
    order = np.argsort(-logits, kind="stable")[:top_k]
    ranked = zip(order.tolist(), scores[order].tolist(), strict=True)
    return [{"label": labels[index], "score": score} for index, score in ranked]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))

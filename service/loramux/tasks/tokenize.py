"""A text or a chat as the token ids that the model would be given. It runs no pass."""

from loramux.parameters import Chat, TokenizeParameters, Tokens
from loramux.tasks.budget import NUMBER_BYTES
from loramux.tasks.chat import render_chat
from loramux.tasks.inputs import check_characters
from loramux.tasks.work import Plan, TaskModel

UNLISTED = True


def serves(model: TaskModel) -> bool:
    return True


def plan(item: str | Chat, parameters: TokenizeParameters, model: TaskModel) -> Plan:
    vocabulary = model.vocabulary
    text = render_chat(item, model) if isinstance(item, Chat) else item
    check_characters(len(text), model)
    ids = vocabulary.encode(text).ids
    framed = isinstance(item, str) if parameters.add_special_tokens is None else parameters.add_special_tokens
    ids = vocabulary.frame(ids).ids if framed else ids
    model.budget.answer(len(ids) * NUMBER_BYTES)
    names = (
        [vocabulary.tokenizer.id_to_token(id) or "" for id in ids] if parameters.return_token_strs else None
    )
    result = Tokens(tokens=ids, count=len(ids), max_model_len=model.window, token_strs=names)
    return Plan([], lambda _: result)

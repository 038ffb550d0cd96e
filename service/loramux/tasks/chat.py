"""A chat to its prompt, and to the shape that the reply may have."""

import json
from typing import Any

from loramux.errors import InvalidInput
from loramux.parameters import Chat, Message, texts_of
from loramux.tasks.inputs import check_control_tokens, template_of
from loramux.tasks.work import TaskModel
from loramux.text.reply_format import CallFormat, Thinking, call_format_of, thinking_of
from loramux.text.reply_parser import ReplyShape
from loramux.text.templates import ChatTemplate

_CONTINUE_HERE = "CONTINUE_FINAL_MESSAGE_HERE "


def render_chat(chat: Chat, model: TaskModel) -> str:
    template, vocabulary = template_of(model), model.vocabulary
    if not chat.messages:
        raise InvalidInput("The chat has no messages.")
    check_control_tokens(texts_of(chat), model)
    form = call_format_of(vocabulary) if chat.uses_tools else None
    thinking = thinking_of(vocabulary)
    names = {call.id: call.name for message in chat.messages for call in message.tool_calls}
    messages = [_for_template(message, form, names) for message in chat.messages]
    if chat.continue_final_message:
        messages[-1]["content"] += _CONTINUE_HERE
    prompt = template(messages, chat.adds_generation_prompt, chat.tools, _variables(chat, template, thinking))
    if chat.continue_final_message:
        return _cut_to_continue(prompt)
    if missing := [name for name in chat.tool_names if name not in prompt]:
        raise InvalidInput(f"With these messages, the chat template leaves out the tool `{missing[0]}`.")
    if thinking and chat.reasoning_effort == "none" and prompt.rstrip().endswith(thinking.open):
        prompt += f"\n{thinking.close}\n\n"  # This template has no switch, and always starts the thinking.
    return prompt


def reply_shape(chat: Chat, prompt: str, has_schema: bool, model: TaskModel) -> ReplyShape | None:
    """None if the whole reply is content."""
    vocabulary = model.vocabulary
    form = call_format_of(vocabulary) if chat.tools else None
    if chat.continue_final_message and (form or has_schema):
        raise InvalidInput("`continue_final_message` cannot be combined with `tools` or a JSON schema.")
    if form and model.encoder_decoder:
        raise InvalidInput("An encoder-decoder cannot use tools.")
    thinking = None if model.encoder_decoder else thinking_of(vocabulary)
    starts_thinking = False
    if thinking and chat.continue_final_message:
        starts_thinking = thinking.open in chat.messages[-1].content.rpartition(thinking.close)[2]
        thinking = thinking if starts_thinking or not chat.messages[-1].content else None
    elif thinking:
        starts_thinking = prompt.rstrip().endswith(thinking.open)
        thinking = None if prompt.rstrip().endswith(thinking.close) else thinking
    if not (form or thinking):
        return None
    form = form if chat.callable_names else None
    markup = [*(thinking or ()), *((form.opening, form.middle, form.between or "") if form else ())]
    markers = {id for id in vocabulary.special_ids if any(vocabulary.piece(id).decode() in m for m in markup)}
    only_first = bool(form and (has_schema or form.trigger is None))
    return ReplyShape(thinking, starts_thinking, form, chat.callable_names, only_first, frozenset(markers))


def _variables(chat: Chat, template: ChatTemplate, thinking: Thinking | None) -> dict[str, Any]:
    effort = chat.reasoning_effort
    if effort is None:
        return chat.template_variables
    if effort != "none" and not thinking and "reasoning_effort" not in template.source:
        raise InvalidInput("This model's chat template has no thinking. Leave out `reasoning_effort`.")
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    return {"reasoning_effort": effort, **switches, **chat.template_variables}


def _for_template(message: Message, form: CallFormat | None, names: dict[str, str]) -> dict[str, Any]:
    """As transformers' chat templates take it. `names` are the tools' by the ids of earlier calls."""
    shown: dict[str, Any] = {"role": message.role, "content": message.content}
    if name := message.name or names.get(message.tool_call_id or ""):
        shown["name"] = name
    if message.tool_call_id:
        shown["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        shown["reasoning_content"] = shown["thinking"] = message.reasoning
    if form and message.tool_calls:
        calls = [{"name": call.name, "arguments": _parsed(call.arguments)} for call in message.tool_calls]
        if form.in_template:
            shown["tool_calls"] = [
                {"id": call.id, "type": "function", "function": function}
                for call, function in zip(message.tool_calls, calls, strict=True)
            ]
        else:
            written = (
                form.opening + call["name"] + form.middle + json.dumps(call["arguments"], ensure_ascii=False)
                for call in calls
            )
            shown["content"] += "\n".join(call + form.closing for call in written)
    return shown


def _parsed(arguments: str) -> Any:
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InvalidInput(f"A tool call's `arguments` must be a JSON object, not {arguments[:60]!r}.")
    return value


def _cut_to_continue(prompt: str) -> str:
    before, found, after = prompt.rpartition(_CONTINUE_HERE.strip())
    if not found:
        raise InvalidInput("The chat template leaves out the final message, so it cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()  # The template trims its messages.

"""The grammar of a reply: free thinking, then text or JSON, or tool calls whose arguments fit their schemas."""

import json
from typing import Any

from loramux.errors import InvalidInput
from loramux.parameters import Chat
from loramux.tasks.grammar import Grammar, check_rules, json_rule
from loramux.text.reply_format import CallFormat
from loramux.text.reply_parser import ReplyShape
from loramux.text.vocabulary import Vocabulary

_TERMINALS = r"""
TEXT: /(?s:.*)/
NOT_JSON: /[ \t\r\n]*([^{ \t\r\n](?s:.*))?/
SPACE: /[ \t\r\n]{1,4}/
"""
_LLAMA_CALL_TOKEN = "<|python_tag|>"  # Llama 3.1 may write it before a call, though its template does not.
_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "propertyNames"}


def reply_grammar(
    schema: dict[str, Any] | None, chat: Chat | None, shape: ReplyShape | None, vocabulary: Vocabulary
) -> Grammar | None:
    """None if there is neither a schema nor a tool."""
    if schema is None and not (chat and chat.tools):
        return None
    if not vocabulary.end_ids:
        raise InvalidInput("This model has no end token, so it cannot be held to a JSON schema or to tools.")
    writer = _Writer(shape or ReplyShape(), vocabulary)
    grammars = []
    if chat and shape and shape.calls:
        grammars.append(writer.calls(chat, shape.calls, or_text=not chat.must_call and schema is None))
    if schema is not None and not (chat and chat.must_call):
        check_rules([rule := json_rule(schema)])
        grammars.append(writer.reply(rule))
    return Grammar(grammars or [writer.reply("TEXT", free=True)], vocabulary)


class _Writer:
    """Writes Lark. Free text holds no special token, and a marker in it counts whether a token or spelled out."""

    def __init__(self, shape: ReplyShape, vocabulary: Vocabulary) -> None:
        self._shape, self._vocabulary = shape, vocabulary

    def reply(self, answer: str, free: bool = False) -> str:
        """`answer` is a rule's body, which other rules may follow. With `free`, it may be any text."""
        thinking = self._shape.thinking
        if thinking is None:
            return f"start: {answer}\n{_TERMINALS}"
        opened = "" if self._shape.starts_thinking else "opened "
        return "\n".join(
            [
                f"start: ({opened}closed SPACE?){'?' if opened else ''} answer",
                self._up_to("opened", "SPACE?" if free else "", thinking.open),
                self._up_to("closed", "TEXT", thinking.close),
                f"answer: {answer}",
                _TERMINALS,
            ]
        )

    def calls(self, chat: Chat, form: CallFormat, or_text: bool) -> str:
        arguments = _argument_rules(chat)
        call = " | ".join(f"{self._literal(name + form.middle)} {rule}" for name, rule in arguments.items())
        parallel = form.between and chat.parallel_tool_calls
        more = f"({self._literal(form.between)} call)*" if form.between and parallel else ""
        rules = [f"call: {call}", f"calls: call {more} {self._literal(form.closing)}"]
        if or_text and form.trigger:
            answer = f"TEXT | triggered {self._literal(form.opening.removeprefix(form.trigger))} calls"
            rules.append(self._up_to("triggered", "TEXT", form.trigger))
        else:
            tag = None if form.trigger else self._vocabulary.tokenizer.token_to_id(_LLAMA_CALL_TOKEN)
            start = f"<[{tag}]>? " if tag in self._vocabulary.special_ids else ""
            answer = f"{start}{self._literal(form.opening)} calls" + (" | NOT_JSON" if or_text else "")
        return self.reply("\n".join([answer, *rules]), free=or_text)

    def _up_to(self, name: str, before: str, marker: str) -> str:
        """The rule `name`, which ends at the first `marker`."""
        spelled = f"{before} {json.dumps(marker)}"
        if self._literal(marker) == json.dumps(marker):
            return f"{name}[lazy]: {spelled}"
        return f"{name}: {before} {self._literal(marker)} | {name}_text\n{name}_text[lazy]: {spelled}"

    def _literal(self, text: str) -> str:
        """llguidance matches a special token only by its id."""
        vocabulary, parts = self._vocabulary, []
        for id in vocabulary.encode(text).ids:
            name = vocabulary.tokenizer.id_to_token(id)
            if name and name in text and vocabulary.grammar_tokenizer.is_special_token(id):
                before, _, text = text.partition(name)
                parts += [json.dumps(before), f"<[{id}]>"]
        return " ".join(part for part in [*parts, json.dumps(text)] if part != '""')


def _argument_rules(chat: Chat) -> dict[str, str]:
    functions = [tool["function"] for tool in chat.tools if tool["function"]["name"] in chat.callable_names]
    try:
        rules = {each["name"]: json_rule(_arguments_schema(each.get("parameters"))) for each in functions}
        check_rules(list(rules.values()))
        return rules
    except InvalidInput as error:
        for each in functions:
            try:
                check_rules([json_rule(_arguments_schema(each.get("parameters")))])
            except InvalidInput as own:
                raise InvalidInput(f"Tool `{each['name']}`: {own}") from None
        raise InvalidInput(f"The tools together: {error}") from None


def _arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A function takes only the arguments that it names, unless its schema says otherwise."""
    schema: dict[str, Any] = {"type": "object", **(parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise InvalidInput("Its `parameters` must have the type `object`.")
    named, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(named, dict) and isinstance(required, list) and all(map(list(named).count, required))
    )
    if lists_all and _COMBINING_KEYWORDS.isdisjoint(schema):
        schema.setdefault("additionalProperties", False)
    return schema

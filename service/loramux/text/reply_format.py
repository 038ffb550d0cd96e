"""How a model marks its thinking and its tool calls, as its chat template and `response_template` show it."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from loramux.errors import InvalidInput
from loramux.text.templates import ChatTemplate
from loramux.text.vocabulary import Vocabulary

_MAX_MARKUP_CHARACTERS = 500
_NAMES, _IDS = ("first_probe", "second_probe"), ("a1b2c3d4e", "f5g6h7i8j")
_ARGUMENTS, _ANSWER, _RESULT = {"probe": "value"}, "ProbeAnswer", "ProbeResult"
_QUESTION = {"role": "user", "content": "Hello"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {"probe": {"type": "string", "description": "A text."}},
                "required": ["probe"],
            },
        },
    }
    for name in _NAMES
]
# Templates write an earlier call's id, and models leave it out of a new call.
_WRITTEN_ID = re.compile(
    r', "id": "(ID)"|"id": "(ID)", |\[CALL_ID\](ID)'.replace("ID)", "|".join(_IDS) + ")")
)


class Thinking(NamedTuple):
    open: str
    close: str


_USUAL_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class CallFormat:
    """Calls are written `opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing`.

    For Llama 3, `opening` is `{"name": "`, `middle` is `", "parameters": ` and `closing` is `}`.
    """

    opening: str
    middle: str
    between: str | None  # None if a turn holds only one call
    closing: str
    in_template: bool = True  # whether the template writes earlier calls itself

    @property
    def trigger(self) -> str | None:
        """The marker that starts calls anywhere in a reply. None if they are bare JSON, which only starts one."""
        found = re.match(r"<[^<>]*>?|\[[^\[\]{]+\]", self.opening)
        return found[0] if found else None


def thinking_of(vocabulary: Vocabulary) -> Thinking | None:
    for name in ("reasoning_content", "thinking"):
        if declared := _declared(vocabulary, name):
            return Thinking(declared["open"].strip(), declared["close"].strip())
    source = vocabulary.chat_template.source if vocabulary.chat_template else ""
    return next((each for each in _USUAL_THINKING if each.open in source or each.close in source), None)


def call_format_of(vocabulary: Vocabulary) -> CallFormat:
    """Raises `InvalidInput` if the model cannot be given tools."""
    if vocabulary.call_format is None:
        vocabulary.call_format = _find_call_format(vocabulary)
    return vocabulary.call_format


def _find_call_format(vocabulary: Vocabulary) -> CallFormat:
    template = vocabulary.chat_template
    assert template
    asking = template([_QUESTION], True, _TOOLS)
    if not all(name in asking for name in _NAMES):
        raise _no_tools("ignores `tools`")
    result = {"role": "tool", "tool_call_id": _IDS[0], "name": _NAMES[0], "content": _RESULT}
    if _RESULT not in template([_QUESTION, _calling(1), result], True, _TOOLS):
        raise _no_tools("ignores `tool` messages")

    turn = _Turn(template, asking, vocabulary)
    form = _read_call_format(turn) or _declared_call_format(vocabulary, turn)
    if (
        form is None
        or not form.opening.startswith(("<", "[", "{"))
        or len(repr(form)) > _MAX_MARKUP_CHARACTERS
    ):
        raise _no_tools("does not write a call as a name followed by JSON arguments")
    return form


class _Turn:
    """Cuts an assistant's turn out of a rendered conversation."""

    def __init__(self, template: ChatTemplate, asking: str, vocabulary: Vocabulary) -> None:
        self._template, self._thinking = template, thinking_of(vocabulary)
        plain = template([_QUESTION, {"role": "assistant", "content": _ANSWER}], False, _TOOLS)
        before, _, self._after = plain.partition(_ANSWER)
        asking = asking.rstrip().removesuffix(self._thinking.open if self._thinking else "")
        self._starts = before.rstrip(), asking.rstrip()
        self._ends = [vocabulary.piece(id).decode(errors="replace") for id in vocabulary.end_ids]

    def with_calls(self, count: int) -> str:
        text = self._template([_QUESTION, _calling(count)], False, _TOOLS)
        start = next((start for start in self._starts if text.startswith(start)), text)
        text = text.removeprefix(start).removesuffix(self._after)
        if self._thinking:
            text = text.rpartition(self._thinking.close)[2]
        for end in filter(str.strip, self._ends):
            text = text.partition(end)[0]
        return _WRITTEN_ID.sub("", text).strip()


def _read_call_format(turn: _Turn) -> CallFormat | None:
    arguments = json.dumps(_ARGUMENTS)
    opening, _, rest = turn.with_calls(1).partition(_NAMES[0])
    middle, found, closing = rest.partition(arguments)
    if not found or _NAMES[0] in middle + closing or "{" in middle:
        return None
    try:
        both = turn.with_calls(2)
    except InvalidInput:  # Llama 3's template refuses a second call.
        both = ""
    first, last = opening + _NAMES[0] + middle + arguments, _NAMES[1] + middle + arguments + closing
    fits = both.startswith(first) and both.endswith(last)
    return CallFormat(opening, middle, (both[len(first) : -len(last)] or None) if fits else None, closing)


def _declared_call_format(vocabulary: Vocabulary, turn: _Turn) -> CallFormat | None:
    """For a template that offers tools, and leaves earlier calls to the message's content."""
    declared = _declared(vocabulary, "tool_calls")
    if not declared or declared.get("content") != "json" or _NAMES[0] in turn.with_calls(1):
        return None
    opening, closing = declared["open"].strip() + '\n{"name": "', "}\n" + declared["close"].strip()
    between = f"{closing}\n{opening}" if declared.get("repeats") else None
    return CallFormat(opening, '", "arguments": ', between, closing, in_template=False)


def _declared(vocabulary: Vocabulary, name: str) -> dict[str, Any] | None:
    """A field of `response_template` whose delimiters are plain text. Patterns are never run."""
    match vocabulary.response_template:
        case {"fields": dict(fields)}:
            match fields.get(name):
                case {"open": str(start), "close": str(end)}:
                    fit = all(0 < len(text.strip()) < _MAX_MARKUP_CHARACTERS for text in (start, end))
                    return fields[name] if fit else None
    return None


def _calling(count: int) -> dict[str, Any]:
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for id, name in zip(_IDS[:count], _NAMES, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _no_tools(reason: str) -> InvalidInput:
    return InvalidInput(
        f"This model cannot use tools: its chat template {reason}. Leave out tools, or upload an adapter whose "
        "chat_template.jinja supports them."
    )

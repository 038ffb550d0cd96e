"""Splits a chat reply into thinking, content and tool calls as its text arrives.

The result does not depend on how the text is cut into pieces. A grammar has made sure that calls are well formed.
"""

import secrets
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loramux.jobs import ToolCall
from loramux.text.reply_format import CallFormat, Thinking

SPACE = " \t\r\n"


@dataclass(frozen=True)
class ReplyShape:
    """What one request's reply may hold."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt has opened the thinking
    calls: CallFormat | None = None
    names: Sequence[str] = ()  # of the tools that it may call
    calls_only_first: bool = False  # once other text has begun, no call follows
    marker_ids: frozenset[int] = frozenset()  # special tokens that are part of the markup


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._held = ""  # text that is not yet certain
        # The state. It takes what it can from `_held`, and returns whether to run again.
        self._read: Callable[[bool], bool] = self._start if shape.thinking else self._answer_start
        if shape.starts_thinking:
            self._read = self._thinking_start
        self._content = self._reasoning = ""
        self._calls: list[ToolCall] = []
        self._before_name: str | None = None
        self._depth, self._in_string, self._escaped = 0, False, False  # within a call's arguments
        self._count = 0
        self.calling = False  # the content is over

    @property
    def cut_off(self) -> bool:
        """Whether the text so far ends inside a call."""
        return self._depth > 0 or (self.calling and not self._count)

    def feed(self, text: str, last: bool = False) -> str:
        """Gives the content that has become certain. `take` gives the rest."""
        self._held += text
        while self._read(last):
            pass
        content, self._content = self._content, ""
        return content

    def take(self) -> tuple[str, tuple[ToolCall, ...]]:
        """The thinking and the pieces of calls since it was last called."""
        taken = self._reasoning, tuple(self._calls)
        self._reasoning, self._calls = "", []
        return taken

    def _start(self, last: bool) -> bool:
        assert self._shape.thinking
        opening, text = self._shape.thinking.open, self._held.lstrip(SPACE)
        if text.startswith(opening):
            self._held, self._read = text.removeprefix(opening), self._thinking_start
        elif last or not opening.startswith(text):
            self._read = self._answer_start
        else:
            return False
        return True

    def _thinking_start(self, last: bool) -> bool:
        return self._skip_space(self._thinking)

    def _thinking(self, last: bool) -> bool:
        assert self._shape.thinking
        text, found = self._take_until(self._shape.thinking.close, last)
        self._reasoning += text
        if found:
            self._held, self._read = self._held.removeprefix(self._shape.thinking.close), self._after_thinking
        return found

    def _after_thinking(self, last: bool) -> bool:
        return self._skip_space(self._answer_start)

    def _answer_start(self, last: bool) -> bool:
        shape, form, text = self._shape, self._shape.calls, self._held.lstrip(SPACE)
        if form is None or not shape.calls_only_first:
            self._read = self._text if form is None else self._text_before_calls
            return True
        heads = tuple(form.opening + name + form.middle for name in shape.names)
        if text.startswith(heads):
            self._held = text
            self._begin_calls(form)
        elif last or not any(head.startswith(text) for head in heads):
            self._read = self._text
        else:
            return False
        return True

    def _text(self, last: bool) -> bool:
        self._content, self._held = self._content + self._held, ""
        return False

    def _text_before_calls(self, last: bool) -> bool:
        form = self._shape.calls
        assert form and form.trigger
        text, found = self._take_until(form.trigger, last)
        self._content += text
        if found:
            self._begin_calls(form)
        return found

    def _begin_calls(self, form: CallFormat) -> None:
        self.calling, self._before_name, self._read = True, form.opening, self._name

    def _name(self, last: bool) -> bool:
        """After the last call, the closing text stays held."""
        form, before = self._shape.calls, self._before_name
        assert form
        if before is None or not self._held.startswith(before):
            return False
        name, found, rest = self._held.removeprefix(before).partition(form.middle + "{")
        if found:
            self._calls.append(ToolCall(_new_id(), name, "", self._count))
            self._count += 1
            self._held, self._before_name, self._read = "{" + rest, form.between, self._arguments
        return bool(found)

    def _arguments(self, last: bool) -> bool:
        end = len(self._held)
        for at, character in enumerate(self._held):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth:
                end, self._read = at + 1, self._name
                break
        if end:
            self._calls.append(ToolCall("", "", self._held[:end], self._count - 1))
        self._held = self._held[end:]
        return not self._depth

    def _skip_space(self, then: Callable[[bool], bool]) -> bool:
        self._held = self._held.lstrip(SPACE)
        if self._held:
            self._read = then
        return bool(self._held)

    def _take_until(self, marker: str, last: bool) -> tuple[str, bool]:
        """The text before `marker`, without the space before it, and whether `_held` now starts with it."""
        held = self._held
        if (at := held.find(marker)) >= 0:
            self._held = held[at:]
            return held[:at].rstrip(SPACE), True
        starts = range(max(len(held) - len(marker), 0), len(held) + 1)
        at = next(at for at in starts if marker.startswith(held[at:]))
        text = held if last else held[:at].rstrip(SPACE)
        self._held = held[len(text) :]
        return text, False


def _new_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

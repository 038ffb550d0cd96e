"""Chat templates: a base's, which its operator chose, and an adapter's, which a tenant wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loramux.errors import InvalidInput
from loramux.text import sandbox

_CPU_SECONDS = 2.0

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tool_source: str  # used when there are tools: the template named `tool_use`, or else `source`

    def __call__(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        given = {**(variables or {}), "add_generation_prompt": add_generation_prompt, "tools": tools or None}
        return self._render(self.tool_source if tools else self.source, messages, given)

    def _render(self, source: str, messages: Messages, variables: dict[str, Any]) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class TrustedTemplate(ChatTemplate):
    tokenizer: Any  # transformers'

    def _render(self, source: str, messages: Messages, variables: dict[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **variables
            )
        except Exception as error:  # A template fails in any of Python's ways on a value of the wrong type.
            raise InvalidInput(f"The model's chat template refused the messages: {error}") from None


@dataclass(frozen=True)
class SandboxedTemplate(ChatTemplate):
    """Jinja's sandbox stops a template from reaching Python, but not from looping or from filling memory."""

    special_tokens: dict[str, str]

    def _render(self, source: str, messages: Messages, variables: dict[str, Any]) -> str:
        variables = {**self.special_tokens, "documents": None, **variables, "messages": messages}
        try:
            return sandbox.run(_CPU_SECONDS, "render", source, variables)
        except sandbox.Failed as reason:
            raise InvalidInput(f"The adapter's chat template failed: {reason}") from None

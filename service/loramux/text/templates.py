"""Chat templates: a base's, which its operator chose, and an adapter's, which a tenant wrote."""

from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from loramux.errors import InvalidInput
from loramux.text import sandbox

_CPU_SECONDS = 2.0


@dataclass(frozen=True)
class TrustedTemplate:
    source: str
    tokenizer: Any  # transformers'

    def __call__(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise InvalidInput(f"The model's chat template refused the messages: {error}") from None


@dataclass(frozen=True)
class SandboxedTemplate:
    """Jinja's sandbox stops a template from reaching Python, but not from looping or from filling memory."""

    source: str
    special_tokens: dict[str, str]

    def __call__(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        variables = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        variables |= {"tools": None, "documents": None}
        try:
            return sandbox.run(_CPU_SECONDS, "render", self.source, self.special_tokens | variables)
        except sandbox.Failed as reason:
            raise InvalidInput(f"The adapter's chat template failed: {reason}") from None


ChatTemplate = TrustedTemplate | SandboxedTemplate

"""A conversation in OpenAI's JSON, as chat completions and /tokenize take it."""

from typing import Annotated, Any, Literal

from pydantic import Field

from loramux.api.generation import checked_object
from loramux.api.validation import Ignored, Items, StrictModel, given
from loramux.errors import InvalidInput
from loramux.jobs import ToolCall
from loramux.parameters import MAX_MESSAGES, MAX_TOOLS, Chat, Message

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]


class TextPart(StrictModel):
    type: Literal["text"]
    text: str
    cache_control: Ignored = None


class FunctionCall(StrictModel):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Ignored = None


class EarlierCall(StrictModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: Ignored = None

    def as_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else checked_object("arguments", arguments).decode()
        return ToolCall(self.id, self.function.name, text)


class ChatMessage(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[Items[TextPart], Field(max_length=MAX_MESSAGES)] | None = None
    """Parts are joined with newlines. Only an assistant's message may have none."""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Another name for `reasoning_content`."""
    tool_calls: Annotated[Items[EarlierCall], Field(max_length=MAX_MESSAGES)] | None = None
    tool_call_id: str | None = None
    type: Literal["text", "message"] | None = None
    annotations: Ignored = None
    parsed: Ignored = None
    provider_specific_fields: Ignored = None

    def as_message(self, index: int) -> Message:
        if self.content is None and self.role != "assistant":
            raise InvalidInput(f"`messages[{index}].content` is required.")
        return Message(
            "system" if self.role == "developer" else self.role,
            joined(self.content or ""),
            self.name,
            self.reasoning_content or self.reasoning,
            [call.as_call() for call in self.tool_calls or ()],
            self.tool_call_id,
        )


class Function(StrictModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON Schema, which the arguments are held to."""
    strict: Ignored = None

    def for_template(self) -> dict[str, Any]:
        return template_tool(self.name, self.description, self.parameters)


class Tool(StrictModel):
    type: Literal["function"]
    function: Function


class Conversation(StrictModel):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    reasoning_effort: Effort | None = None
    """Given to the chat template, along with `enable_thinking`, which is false only for `none`."""
    chat_template_kwargs: dict[str, Any] | None = None
    """More variables for the chat template."""
    add_generation_prompt: bool | None = None
    """Starts the assistant's turn after the messages. Default true."""
    continue_final_message: bool | None = None
    """Leaves the last message open, for the model to go on with."""

    def as_chat(self, **choice: Any) -> Chat:
        return make_chat(
            messages=[message.as_message(index) for index, message in enumerate(self.messages)],
            tools=[tool.function.for_template() for tool in self.tools or ()],
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            **choice,
        )


def make_chat(**fields: Any) -> Chat:
    """Bounds the free-form JSON in a chat. A field that is None has its default."""
    checked_object("tools", fields.get("tools"))
    checked_object("chat_template_kwargs", fields.get("template_variables"))
    return Chat(**given(**fields))


def template_tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> dict[str, Any]:
    return {"type": "function", "function": given(name=name, description=description, parameters=parameters)}


def tool_choice(mode: str | None, names: list[str] | None, parallel: bool | None) -> dict[str, Any]:
    """The fields of `Chat`. The mode "function" is exactly one call, of the one tool in `names`."""
    return {
        "allowed_tools": [] if mode == "none" else names,
        "must_call": mode in ("required", "function"),
        "parallel_tool_calls": parallel is not False and mode != "function",
    }


def joined(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)

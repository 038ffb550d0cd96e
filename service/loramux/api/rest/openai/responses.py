"""OpenAI's Responses API, without stored state: the request, as a chat."""

import dataclasses
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import Field

from loramux.api.conversation import Effort, Function, ToolMode, joined, make_chat, tool_choice
from loramux.api.generation import SamplingOptions, checked_schema, generation_parameters
from loramux.api.rest.inference import job_router
from loramux.api.rest.openai import shared
from loramux.api.rest.openai.response_events import Response, ResponseEvent, ResponseWriter
from loramux.api.tasks.base import JobRequest, Stream, Work
from loramux.api.validation import Ignored, Int32, Items, Only, StrictModel, given
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import ToolCall
from loramux.parameters import MAX_MESSAGES, MAX_TOOLS, Message, check_range

_NOT_STORED = "Nothing is stored. Send the earlier items in `input`."


class Part(StrictModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


Parts = Annotated[Items[Part], Field(max_length=MAX_MESSAGES)]


class Item(StrictModel):
    id: Ignored = None
    status: Ignored = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts
    phase: Ignored = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Ignored = None


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Parts


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Parts | None = None
    summary: Ignored = None
    encrypted_content: Ignored = None


InputItem = MessageItem | CallItem | CallOutputItem | ReasoningItem


class FunctionTool(Function):
    type: Literal["function"]


class NamedTool(StrictModel):
    type: Literal["function"]
    name: str


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedTool], Field(max_length=MAX_TOOLS)]


class TextFormat(shared.NamedSchema):
    type: Literal["text", "json_object", "json_schema"]

    def as_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema":
            return checked_schema("text.format.schema", self.definition)
        if self.definition is not None:
            raise InvalidInput("`text.format` has a schema, so its `type` must be `json_schema`.")
        return {"type": "object"} if self.type == "json_object" else None


class TextOptions(StrictModel):
    format: TextFormat | None = None
    verbosity: Annotated[Any, Only("medium")] = None


class ReasoningOptions(StrictModel):
    effort: Effort | None = None
    summary: Ignored = None


class ResponseRequest(JobRequest, SamplingOptions, shared.Bookkeeping):
    model: str
    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    tools: Annotated[Items[FunctionTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolMode | NamedTool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_output_tokens: Int32 | None = None
    """Default all that fits in the window."""
    stream: bool | None = None
    """Answers with server-sent events."""
    stream_options: shared.StreamOptions | None = None
    metadata: Annotated[dict[str, str], Field(max_length=16)] | None = None
    store: Ignored = None  # It is true by default at OpenAI. The response says that it is false.
    include: Items[Literal["reasoning.encrypted_content"]] | None = None
    previous_response_id: Annotated[Any, Only(advice=_NOT_STORED)] = None
    conversation: Annotated[Any, Only(advice=_NOT_STORED)] = None
    background: Annotated[Any, Only(False)] = None
    truncation: Annotated[Any, Only("disabled", advice="Use `truncate`.")] = None
    top_logprobs: Annotated[Any, Only(0, advice="/v1/chat/completions gives them.")] = None

    def work(self) -> Work:
        check_range("max_output_tokens", self.max_output_tokens, 1)
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            chosen = tool_choice("function", [choice.name], False)
        elif isinstance(choice, AllowedTools):
            chosen = tool_choice(choice.mode, [tool.name for tool in choice.tools], self.parallel_tool_calls)
        else:
            chosen = tool_choice(choice, None, self.parallel_tool_calls)
        chat = make_chat(
            messages=self._messages(),
            tools=[tool.for_template() for tool in self.tools or ()],
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning and self.reasoning.effort,
            **chosen,
        )
        values = given(
            max_new_tokens=self.max_output_tokens,
            json_schema=self.text and self.text.format and self.text.format.as_schema(),
        )
        usual = {"default_new_tokens": None, "samples_by_default": True}
        return Work([chat], generation_parameters(self.sampling_values() | values | usual))

    def respond(self, answer: Answer) -> Any:
        writer = ResponseWriter(answer.model, self._settings())
        writer.add(answer.results[0][0].tokens)
        return writer.end(answer)[-1]["response"]

    async def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        self._writer = writer = ResponseWriter(stream.model, self._settings())
        yield writer.begin()
        async for deltas in stream:
            yield writer.add([delta.token for delta in deltas])
        yield writer.end(stream.answer)

    def event_name(self, event: Any) -> str:
        return event["type"]

    def failure_event(self, body: dict[str, Any]) -> Any:
        return self._writer.failure(body)

    def _messages(self) -> list[Message]:
        """An assistant's thinking, text and calls are items of their own here, and one message in a chat."""
        messages = [Message("system", self.instructions)] if self.instructions else []
        for item in (
            [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        ):
            if isinstance(item, CallOutputItem):
                messages.append(Message("tool", joined(item.output), tool_call_id=item.call_id))
            elif isinstance(item, ReasoningItem):
                messages += [Message("assistant", "", reasoning=joined(item.content))] if item.content else []
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append(Message("user" if item.role == "user" else "system", joined(item.content)))
            else:
                same_turn = messages and messages[-1].role == "assistant"
                if not same_turn or (isinstance(item, MessageItem) and messages[-1].content):
                    messages.append(Message("assistant", ""))
                turn = messages[-1]
                if isinstance(item, MessageItem):
                    messages[-1] = dataclasses.replace(turn, content=joined(item.content))
                else:
                    call = ToolCall(item.call_id, item.name, item.arguments)
                    messages[-1] = dataclasses.replace(turn, tool_calls=[*turn.tool_calls, call])
        return messages

    def _settings(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        names = {"instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p"}
        usual = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        repeated = self.model_dump(include=names | usual.keys(), by_alias=True, exclude_none=True)
        return dict.fromkeys(names) | usual | repeated


ROUTER = job_router(
    "/v1/responses",
    ResponseRequest,
    task=shared.TASK,
    protocol="openai",
    name="create_response",
    summary="Answer a conversation, in the Responses API",
    response=Response,
    event=ResponseEvent,
)

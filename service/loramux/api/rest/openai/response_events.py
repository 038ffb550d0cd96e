"""A reply's tokens as the Responses API's events. The last event holds the whole response."""

import itertools
import os
import time
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from loramux.gateway.types import Answer
from loramux.jobs import Token

Event = dict[str, Any]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_EMPTY_ITEMS: dict[str, dict[str, Any]] = {
    "reasoning": {"summary": [], "content": []},
    "message": {"role": "assistant", "content": []},
    "function_call": {"arguments": ""},
}
# By the kind of item, the name of its `.delta` and `.done` events.
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


class ResponseWriter:
    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        self._heading = settings | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._numbers = itertools.count()
        self._finished: list[dict[str, Any]] = []
        self._item: dict[str, Any] | None = None  # being written, and so without its text
        self._pieces: list[str] = []

    def begin(self) -> list[Event]:
        response = self._heading | {"status": "in_progress", "output": []}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def add(self, tokens: list[Token]) -> list[Event]:
        events = []
        for token in tokens:
            events += self._write("reasoning", token.reasoning) + self._write("message", token.text)
            for call in token.tool_calls:
                if call.name:
                    events += self._open("function_call", call_id=call.id, name=call.name)
                events += self._write("function_call", call.arguments)
        return events

    def end(self, answer: Answer) -> list[Event]:
        generation = answer.results[0][0]
        status = "incomplete" if generation.finish_reason == "length" else "completed"
        has_answer = self._item is not None and self._item["type"] != "reasoning"
        events = self._open("message") if status == "completed" and not has_answer else []
        events += self._close(status)
        thought = [at for at, token in enumerate(generation.tokens, 1) if token.reasoning]
        usage = {  # Writing to the prefix cache is never counted apart, as it is in OpenAI's prices.
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": max(thought, default=0)},
            "total_tokens": answer.prompt_tokens + answer.generated_tokens,
        }
        response = self._heading | {"status": status, "output": self._finished, "usage": usage}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, self._event(status, response=response)]

    def failure(self, body: dict[str, Any]) -> Event:
        """OpenAI's clients raise on an event that has `error`."""
        own = {name: body["error"][name] for name in ("code", "message", "param")}
        return {"type": "error", "sequence_number": next(self._numbers), **own, **body}

    def _write(self, kind: str, text: str) -> list[Event]:
        if not text:
            return []
        events = [] if self._item and self._item["type"] == kind else self._open(kind)
        self._pieces.append(text)
        return [*events, self._text_event("delta", delta=text)]

    def _open(self, kind: str, **fields: str) -> list[Event]:
        events = self._close("completed")
        self._item = {"id": _new_id(_ID_PREFIXES[kind]), "type": kind, "status": "in_progress", **fields}
        self._item |= _EMPTY_ITEMS[kind]
        events.append(self._event("output_item.added", output_index=len(self._finished), item=self._item))
        if kind != "function_call":
            events.append(self._event("content_part.added", **self._place(), part=_part(kind, "")))
        return events

    def _close(self, status: str) -> list[Event]:
        if self._item is None:
            return []
        item, text = self._item | {"status": status}, "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            events = [self._text_event("done", name=item["name"], arguments=text)]
        else:
            item["content"] = [part := _part(item["type"], text)]
            events = [self._text_event("done", text=text)]
            events.append(self._event("content_part.done", **self._place(), part=part))
        events.append(self._event("output_item.done", output_index=len(self._finished), item=item))
        self._finished.append(item)
        self._item, self._pieces = None, []
        return events

    def _text_event(self, stage: str, **fields: Any) -> Event:
        assert self._item
        kind = self._item["type"]
        fields |= {"logprobs": []} if kind == "message" else {}
        return self._event(f"{_TEXT_EVENTS[kind]}.{stage}", **self._place(), **fields)

    def _place(self) -> dict[str, Any]:
        assert self._item
        place = {"item_id": self._item["id"], "output_index": len(self._finished)}
        return place if self._item["type"] == "function_call" else place | {"content_index": 0}

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(kind: str, text: str) -> dict[str, Any]:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


class _AsOpenAIs(BaseModel):
    """For the schema, which names the main fields only."""

    model_config = ConfigDict(extra="allow")


class OutputItem(_AsOpenAIs):
    id: str
    type: Literal["reasoning", "message", "function_call"]
    status: Literal["in_progress", "completed", "incomplete"]


class Response(_AsOpenAIs):
    id: str
    object: Literal["response"]
    model: str
    status: Literal["in_progress", "completed", "incomplete"]
    output: list[OutputItem]


class ResponseEvent(_AsOpenAIs):
    type: str
    sequence_number: int

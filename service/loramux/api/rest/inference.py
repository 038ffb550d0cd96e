"""Routes that an engine answers: JSON in, then JSON or server-sent events out."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import orjson
from fastapi import APIRouter, Response

from loramux.api.rest.errors import ERROR_TYPES, Protocol, error_body
from loramux.api.rest.routing import ApiRequest, GeneratorResponse, create_router
from loramux.api.statuses import presentable
from loramux.api.tasks.base import JobRequest, WireTask
from loramux.errors import Cancelled, DeadlineExceeded, InvalidInput
from loramux.gateway.types import Answer, InferenceRequest

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# For the schema. The handler reads these two itself, which costs less than declaring them to FastAPI.
_TEXT = {"schema": {"type": "string"}}
_TIMEOUT = {"name": "X-Request-Timeout", "in": "header", "description": "A deadline, in seconds.", **_TEXT}
_MODEL = {
    "name": "model",
    "in": "path",
    "required": True,
    "description": "A base (`bert`), an adapter (`intent`) or a version (`intent@3`).",
    **_TEXT,
}
JOB_PARAMETERS = [_MODEL, _TIMEOUT]
_ANSWER_HEADERS = {
    "X-Loramux-Model": {"description": "What answered, such as `intent@3`.", **_TEXT},
    "Server-Timing": {"description": "Milliseconds by stage.", **_TEXT},
}


def task_router(task: WireTask) -> APIRouter:
    return job_router(
        f"/v1/models/{{model}}/{task.name}",
        task.request,
        task=task.name,
        protocol="rest",
        name=task.name.replace("-", "_"),
        summary=task.summary,
        response=task.response,
        event=task.streaming and task.streaming.event,
    )


def job_router(
    path: str,
    kind: type[JobRequest],
    *,
    task: str,
    protocol: Protocol,
    name: str,
    summary: str,
    response: Any,
    event: Any = None,
) -> APIRouter:
    """A POST route for bodies of type `kind`. The model is the path's `{model}`, or else the body's `model`.

    `name`, `summary` and the types of the `response` and of a stream's `event` are for the schema.
    """

    async def handle(request: ApiRequest, body: JobRequest) -> Response:
        if "{model}" not in path:
            request.model = body.model  # type: ignore[attr-defined]
        return await run_job(request, body, protocol)

    handle.__annotations__["body"] = kind  # the type that FastAPI validates the body as
    responses: dict[int | str, dict[str, Any]] = {200: {"headers": _ANSWER_HEADERS}}
    if event is not None:
        responses["2XX"] = {"model": event | ERROR_TYPES[protocol]}
    router = create_router("infer", protocol, task)
    router.post(
        path,
        name=name,
        summary=summary,
        response_model=response,
        responses=responses,
        openapi_extra={"parameters": JOB_PARAMETERS if "{model}" in path else [_TIMEOUT]},
    )(handle)
    return router


async def run_job(request: ApiRequest, body: JobRequest, protocol: Protocol) -> Response:
    """Runs `request.task` on `request.model`."""
    if body.stream:
        async with _while_connected(request):
            return await _stream(request, body, protocol)
    answer = await infer(request, body, protocol)
    content = orjson.dumps(body.respond(answer))
    return Response(content, 200, answer_headers(request, answer), "application/json")


async def infer(request: ApiRequest, body: JobRequest, protocol: Protocol) -> Answer:
    work = _submit(request, body, protocol)
    async with _while_connected(request):
        return await request.gateway.inference.infer(request.caller, work)


def answer_headers(request: ApiRequest, answer: Answer) -> dict[str, str]:
    timing = (
        f"queue;dur={answer.queue_seconds * 1000:.1f}, compute;dur={answer.compute_seconds * 1000:.1f}, "
        f"total;dur={_milliseconds_since(request):.1f}"
    )
    return {"x-loramux-model": answer.model, "server-timing": timing}


def _submit(request: ApiRequest, body: JobRequest, protocol: Protocol) -> InferenceRequest:
    work = request.for_gateway(body.work(), protocol, _seconds_left(request))
    request.submitted = True
    return work


async def _stream(request: ApiRequest, body: JobRequest, protocol: Protocol) -> Response:
    """Returns at the first token, so that whatever fails before it has its HTTP status."""
    work, headers = _submit(request, body, protocol), dict(_STREAM_HEADERS)

    async def chunks() -> AsyncGenerator[bytes, None]:
        started = False
        try:
            async with request.gateway.inference.stream(request.caller, work) as stream:
                headers["x-loramux-model"] = stream.model
                headers["server-timing"] = f"first-token;dur={_milliseconds_since(request):.1f}"
                started = True
                yield b""
                async with contextlib.aclosing(body.events(stream)) as ready:
                    async for events in ready:
                        yield b"".join(_event(event, body.event_name(event)) for event in events)
        except Exception as error:
            if not started:
                raise
            failure = body.failure_event(error_body(presentable(error, request.id), protocol))
            yield _event(failure, body.event_name(failure))
        else:
            yield body.stream_ending

    await anext(generator := chunks())
    return GeneratorResponse(generator, headers)


def _event(content: Any, name: str | None) -> bytes:
    data = orjson.dumps(content)
    if not data.isascii():
        # httpx, and so InferenceClient, also ends a line at these three characters.
        for character in "\u0085\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % data


@contextlib.asynccontextmanager
async def _while_connected(request: ApiRequest) -> AsyncIterator[None]:
    """Cancels the block, and raises `Cancelled`, if the caller disconnects."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        block.reschedule(0)

    block = asyncio.timeout(None)
    try:
        async with block:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if block.expired():
            raise Cancelled("The caller left.") from None
        raise


def _seconds_left(request: ApiRequest) -> float | None:
    header = request.headers.get("x-request-timeout")
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InvalidInput("`X-Request-Timeout` must be a positive number of seconds, such as 2.5.")
    left = seconds - (time.perf_counter() - request.began_at)
    if left <= 0:
        raise DeadlineExceeded(f"The deadline of {seconds:g} s passed while the request was being read.")
    return left


def _milliseconds_since(request: ApiRequest) -> float:
    return (time.perf_counter() - request.began_at) * 1000

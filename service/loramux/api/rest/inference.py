"""Routes that an engine answers: JSON in, then JSON or server-sent events out."""

import contextlib
import math
import time
from typing import Any

import orjson

from loramux.api.rest.endpoints import Endpoint, count_refusal
from loramux.api.rest.exchange import Exchange
from loramux.api.rest.failures import Protocol, error_body
from loramux.api.statuses import presentable
from loramux.api.tasks.base import JobRequest, WireTask
from loramux.errors import DeadlineExceeded, InvalidInput
from loramux.gateway.types import Answer, InferenceRequest

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def task_endpoint(task: WireTask) -> Endpoint:
    return job_endpoint(
        f"/v1/models/{{model}}/{task.name}",
        task.request,
        task=task.name,
        protocol="rest",
        name=task.name.replace("-", "_"),
        summary=task.summary,
        responses={200: task.response},
        event=task.streaming and task.streaming.event,
    )


def job_endpoint(
    path: str, kind: type[JobRequest], *, task: str, protocol: Protocol, **details: Any
) -> Endpoint:
    """The model is the path's `{model}`, or else the body's `model`."""

    async def handle(exchange: Exchange) -> None:
        model = exchange.path.get("model", "")
        try:
            body = await exchange.json(kind)
            model = getattr(body, "model", model)
            inputs, parameters = body.work()
            timeout = _seconds_left(exchange)
        except Exception as error:
            count_refusal(exchange, exchange.caller, error, protocol, task, model)
            raise
        request = InferenceRequest(model, task, inputs, parameters, protocol, exchange.request_id, timeout)
        if body.stream:
            await _stream(exchange, body, request, protocol)
        else:
            await _answer(exchange, body, request)

    headers = {"X-Request-Timeout": "A deadline, in seconds."}
    return Endpoint(
        "POST",
        path,
        handle,
        scope="infer",
        protocol=protocol,
        task=task,
        body=kind,
        headers=headers,
        **details,
    )


async def _answer(exchange: Exchange, body: JobRequest, request: InferenceRequest) -> None:
    async with exchange.while_connected():
        answer = await exchange.gateway.infer(exchange.caller, request)
    headers = {"x-loramux-model": answer.model, "server-timing": _timing(exchange, answer)}
    await exchange.reply(body.respond(answer), headers=headers)


async def _stream(
    exchange: Exchange, body: JobRequest, request: InferenceRequest, protocol: Protocol
) -> None:
    ending = b"data: [DONE]\n\n" if protocol == "openai" else b""
    try:
        # The status goes out with the first token, so that whatever fails before it fails as HTTP does.
        async with exchange.while_connected(), exchange.gateway.stream(exchange.caller, request) as stream:
            timing = f"first-token;dur={_milliseconds_since(exchange):.1f}"
            await exchange.start(
                200, _STREAM_HEADERS | {"x-loramux-model": stream.model, "server-timing": timing}
            )
            async with contextlib.aclosing(body.events(stream)) as ready:
                async for events in ready:
                    await exchange.write(b"".join(map(_event, events)))
    except Exception as error:
        if not exchange.responding:
            raise
        ending = _event(error_body(presentable(error, exchange.request_id), protocol))
    await exchange.end(ending)


def _event(content: Any) -> bytes:
    data = orjson.dumps(content)
    if not data.isascii():
        # httpx, and so InferenceClient, also ends a line at these three characters.
        for character in "\u0085\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % data


def _seconds_left(exchange: Exchange) -> float | None:
    header = exchange.header(b"x-request-timeout")
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InvalidInput("`X-Request-Timeout` must be a positive number of seconds, such as 2.5.")
    left = seconds - (time.perf_counter() - exchange.began_at)
    if left <= 0:
        raise DeadlineExceeded(f"The deadline of {seconds:g} s passed while the request was being read.")
    return left


def _timing(exchange: Exchange, answer: Answer) -> str:
    return (
        f"queue;dur={answer.queue_seconds * 1000:.1f}, compute;dur={answer.compute_seconds * 1000:.1f}, "
        f"total;dur={_milliseconds_since(exchange):.1f}"
    )


def _milliseconds_since(exchange: Exchange) -> float:
    return (time.perf_counter() - exchange.began_at) * 1000

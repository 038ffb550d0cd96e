"""What every route does around its handler: check the key, read the body, and answer errors as JSON."""

import inspect
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import ConfigDict
from starlette import types as asgi
from starlette.requests import ClientDisconnect

from loramux.api.json_text import parse_json
from loramux.api.rest.errors import Protocol, error_response, error_schemas
from loramux.api.statuses import presentable
from loramux.api.tasks.base import NO_WORK, Work
from loramux.api.validation import Int32, StrictModel, explain
from loramux.errors import Cancelled, InvalidInput, PermissionDenied, TooLarge
from loramux.gateway.gateway import Gateway
from loramux.gateway.names import quoted
from loramux.gateway.tracing import TRACE_HEADERS
from loramux.gateway.types import Caller, InferenceRequest, Scope


class QueryFields(StrictModel):
    """A query string, where every value arrives as text."""

    model_config = ConfigDict(strict=False)


class PageFields(QueryFields):
    page_size: Int32 = 100
    """At most 1,000."""
    page_token: str = ""
    """The `next_page_token` of the page before."""


PageQuery = Annotated[PageFields, Query()]


class ApiRequest(Request):
    """What a handler is given as `request`."""

    caller: Caller  # set before the handler runs, on routes that need a key

    def __init__(self, scope: asgi.Scope, receive: asgi.Receive) -> None:
        super().__init__(scope, receive)
        self.gateway: Gateway = scope["app"].state.gateway
        self.id: str = scope["request_id"]
        self.began_at = time.perf_counter()
        self.model: str = self.path_params.get("model", "")  # as the caller wrote it, once that is known
        self.task: str | None = None  # set where an engine answers; "" until it is known
        self.submitted = False  # to the gateway, which counts the request from then on

    def for_gateway(self, work: Work, protocol: Protocol, timeout: float | None = None) -> InferenceRequest:
        context = {name: self.headers[name] for name in TRACE_HEADERS if name in self.headers}
        return InferenceRequest(self.model, self.task or "", *work, protocol, self.id, timeout, context)

    async def chunks(self, max_bytes: int, too_large: Callable[[], TooLarge]) -> AsyncIterator[bytes]:
        """The body as it arrives. One whose declared length is too large is refused unread."""
        if int(self.headers.get("content-length", 0)) > max_bytes:
            raise too_large()
        size = 0
        try:
            async for chunk in self.stream():
                size += len(chunk)
                if size > max_bytes:
                    raise too_large()
                yield chunk
        except ClientDisconnect:
            raise Cancelled("The caller left before sending the whole request.") from None

    async def read_body(self) -> bytes:
        limit = self.gateway.limits.max_body_bytes
        message = f"The request body is larger than the limit of {limit:,} bytes. Send less at once."
        return b"".join([chunk async for chunk in self.chunks(limit, lambda: TooLarge(message))])

    async def load_json(self) -> None:
        """Reads the body for FastAPI to validate, whatever its Content-Type says. An empty one counts as `{}`."""
        self._text = await self.read_body() or b"{}"
        self._value = parse_json(self._text)

    async def body(self) -> bytes:
        return self._text

    async def json(self) -> Any:
        return self._value


def create_router(scope: Scope | None, protocol: Protocol = "rest", task: str | None = None) -> APIRouter:
    """A router whose routes need a key with `scope`. None needs no key. With a `task`, refusals are counted.

    A handler takes `request: ApiRequest`, its JSON body as `body`, and its query string as `query`.
    """

    class Route(APIRoute):
        def __init__(self, *arguments: Any, openapi_extra: dict[str, Any] | None, **options: Any) -> None:
            security = {"security": [{"key": [scope]}] if scope else []}
            super().__init__(*arguments, openapi_extra=security | (openapi_extra or {}), **options)
            self.summary = self.summary or self.description.removesuffix(".")
            self.description = ""

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            validate_and_call = super().get_route_handler()
            takes = inspect.signature(self.endpoint).parameters

            async def handle(plain: Request) -> Response:
                if "body" in takes:  # Without a Content-Type, FastAPI takes the body for JSON.
                    plain.scope["headers"] = [
                        each for each in plain.scope["headers"] if each[0] != b"content-type"
                    ]
                request = ApiRequest(plain.scope, plain.receive)
                request.task = task
                try:
                    if scope is not None:
                        await _authorize(request, scope)
                        if protocol == "rest" and request.scope["query_string"]:
                            _check_query(request, "query" in takes)
                    if "body" in takes:
                        await request.load_json()
                    return await validate_and_call(request)
                except Exception as raised:
                    cause = raised
                    if isinstance(raised, RequestValidationError):
                        cause = _invalid_input(raised, request)
                    if task is not None and not request.submitted:
                        caller = getattr(request, "caller", None)
                        refused = request.for_gateway(NO_WORK, protocol)
                        request.gateway.inference.count_refusal(caller, refused, cause)
                    return error_response(presentable(cause, request.id), protocol)

            return handle

    return APIRouter(
        route_class=Route,
        tags=["openai" if protocol == "openai" else scope or "open"],
        responses=error_schemas(scope, protocol) if scope else None,
        generate_unique_id_function=lambda route: route.name,
        strict_content_type=False,
    )


async def _authorize(request: ApiRequest, scope: Scope) -> None:
    request.caller = request.gateway.inference.authenticate(request.headers.get("authorization"))
    request.caller.require(scope)
    # With keys off, any web page could otherwise post a form to the server on its visitor's machine.
    unguarded = request.caller.actor == "anonymous" and request.method != "GET"
    if unguarded and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise PermissionDenied("Pages of other sites may not call a server that runs without keys.")


def _check_query(request: ApiRequest, expected: bool) -> None:
    """Refuses what FastAPI would ignore: a repeated name, and a query on a route that takes none."""
    seen = set()
    for name, _ in request.query_params.multi_items():
        if name in seen and name != "group_by":  # the one list
            raise InvalidInput(f"The query gives {quoted(name)} more than once.")
        seen.add(name)
    if not expected:
        QueryFields.parse(dict(request.query_params))


def _invalid_input(error: RequestValidationError, request: Request) -> InvalidInput:
    """FastAPI starts each fault's location with the request's part: "path", "query" or "body"."""
    part = error.errors()[0]["loc"][0]
    faults = [fault | {"loc": fault["loc"][1:]} for fault in error.errors() if fault["loc"][0] == part]
    data = {"path": request.path_params, "query": dict(request.query_params), "body": error.body}.get(part)
    # These exceptions and their frames refer to each other, and would keep the body until the next collection.
    for each in (error, *(fault.get("ctx", {}).get("error") for fault in error.errors())):
        if isinstance(each, Exception):
            each.__traceback__ = None
    return InvalidInput(explain(faults, data))


class GeneratorResponse(StreamingResponse):
    """Closes its generator however the response ends, which Starlette leaves to the garbage collector."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str]) -> None:
        super().__init__(chunks, headers=headers)
        self._chunks = chunks

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        async with aclosing(self._chunks):
            await super().__call__(scope, receive, send)

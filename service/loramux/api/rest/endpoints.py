"""What a route is, and what every route does before and after its handler."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette import types as asgi

from loramux.api.rest.exchange import Exchange, Query
from loramux.api.rest.failures import Protocol, error_body, error_headers
from loramux.api.statuses import presentable, status_of
from loramux.errors import InvalidInput, LoramuxError, PermissionDenied
from loramux.gateway.core import Gateway
from loramux.gateway.types import Caller, Scope

Handler = Callable[[Exchange], Awaitable[None]]


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    handler: Handler
    name: str  # the schema's operationId
    summary: str
    scope: Scope | None  # None needs no key
    protocol: Protocol = "rest"
    task: str | None = None  # set where an engine answers; such requests are counted even when refused
    # The rest describes the route in the schema.
    responses: Mapping[int, Any] = field(default_factory=dict)  # a JSON type, `bytes` or None, by status
    body: Any = None
    form: Any = None  # a multipart body
    query: type[Query] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)  # descriptions, by name
    event: Any = None


class Endpoints(list[Endpoint]):
    """A module's routes, which all need one scope."""

    def __init__(self, scope: Scope | None, protocol: Protocol = "rest") -> None:
        self._shared: dict[str, Any] = {"scope": scope, "protocol": protocol}

    def route(self, method: str, path: str, **details: Any) -> Callable[[Handler], Handler]:
        """The handler's name and docstring are the operation's."""

        def add(handler: Handler) -> Handler:
            summary = (handler.__doc__ or "").removesuffix(".")
            self.append(Endpoint(method, path, handler, handler.__name__, summary, **self._shared, **details))
            return handler

        return add


class PathApp:
    """The ASGI application for one path. It checks the key before any of the body is read."""

    def __init__(self, gateway: Gateway, endpoints: Iterable[Endpoint]) -> None:
        self._gateway = gateway
        self._endpoints = {endpoint.method: endpoint for endpoint in endpoints}
        if "GET" in self._endpoints:
            self._endpoints["HEAD"] = self._endpoints["GET"]

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        exchange = Exchange(self._gateway, scope, receive, send)
        endpoint = self._endpoints.get(scope["method"])
        if endpoint is None:
            await self._refuse_method(exchange, scope["method"])
            return
        try:
            if endpoint.scope is not None:
                await self._admit(exchange, endpoint, endpoint.scope)
            await endpoint.handler(exchange)
        except Exception as raised:
            error = presentable(raised, exchange.request_id)
            # A response that has begun is left unfinished, so that the caller cannot take it for whole.
            if not exchange.responding:
                await reply_error(exchange, error, endpoint.protocol)

    async def _admit(self, exchange: Exchange, endpoint: Endpoint, scope: Scope) -> None:
        caller: Caller | None = None
        try:
            caller = exchange.caller = await self._gateway.authenticate(exchange.header(b"authorization"))
            caller.require(scope)
            # With keys off, any web page could otherwise post a form to the server on its visitor's machine.
            from_elsewhere = exchange.header(b"sec-fetch-site") in ("cross-site", "same-site")
            if from_elsewhere and caller.actor == "anonymous" and endpoint.method != "GET":
                raise PermissionDenied("Pages of other sites may not call a server that runs without keys.")
            if exchange.has_query and endpoint.query is None and endpoint.protocol == "rest":
                exchange.query(Query)
        except LoramuxError as error:
            if endpoint.task is not None:
                count_refusal(exchange, caller, error, endpoint.protocol, endpoint.task)
            raise

    async def _refuse_method(self, exchange: Exchange, method: str) -> None:
        allowed = ", ".join(self._endpoints)
        error = InvalidInput(f"This route takes {allowed}, not {method}.")
        protocol = next(iter(self._endpoints.values())).protocol
        await exchange.reply(error_body(error, protocol), 405, {"allow": allowed})


async def reply_error(exchange: Exchange, error: LoramuxError, protocol: Protocol) -> None:
    await exchange.reply(error_body(error, protocol), status_of(error).http, error_headers(error, protocol))


def count_refusal(
    exchange: Exchange,
    caller: Caller | None,
    error: Exception,
    protocol: Protocol,
    task: str,
    model: str = "",
) -> None:
    model = exchange.path.get("model", model)
    exchange.gateway.count_refusal(
        caller, error, protocol=protocol, task=task, model=model, request_id=exchange.request_id
    )

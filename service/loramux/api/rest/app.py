"""Gathers the routes into one ASGI application."""

from collections import defaultdict
from typing import Any

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from loramux.api.rest import adapters, health, openai, tenants
from loramux.api.rest.console import console_endpoints
from loramux.api.rest.endpoints import Endpoint, Endpoints, PathApp, reply_error
from loramux.api.rest.exchange import Exchange
from loramux.api.rest.inference import task_endpoint
from loramux.api.rest.schema import describe
from loramux.api.tasks import find_tasks
from loramux.errors import NotFound
from loramux.gateway.core import Gateway
from loramux.gateway.names import quoted


def create_app(gateway: Gateway) -> ASGIApp:
    tasks = find_tasks()
    task_names = [task.name for task in tasks]
    about = Endpoints(scope=None)

    @about.route("GET", "/openapi.json", responses={200: dict[str, Any]})
    async def get_schema(exchange: Exchange) -> None:
        """Give this schema."""
        await exchange.reply(schema)

    async def refuse_path(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        error = NotFound(
            f"There is no route {quoted(scope['path'])}. Tasks are at /v1/models/MODEL/TASK, where TASK is "
            f"one of {', '.join(task_names)}. /openapi.json lists every route."
        )
        await reply_error(Exchange(gateway, scope, receive, send), error, "rest")

    # Paths are tried in order, so the busy ones come first.
    endpoints = [*map(task_endpoint, tasks), *openai.ENDPOINTS, *health.ENDPOINTS]
    endpoints += [*adapters.ENDPOINTS, *tenants.ENDPOINTS, *about]
    schema = describe(endpoints)
    by_path: defaultdict[str, list[Endpoint]] = defaultdict(list)
    for endpoint in [*endpoints, *console_endpoints()]:
        by_path[endpoint.path].append(endpoint)
    routes = [Route(path, PathApp(gateway, sharing)) for path, sharing in by_path.items()]
    return Router(routes, redirect_slashes=False, default=refuse_path)

"""The FastAPI application. To add routes, make a router with `create_router` or `job_router`, and list it here."""

from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loramux.api.request_ids import choose_request_id
from loramux.api.rest import (
    account,
    adapters,
    console,
    docs,
    health,
    model_urls,
    open_inference,
    openai,
    rerank,
    tenants,
    tokenizing,
)
from loramux.api.rest.errors import error_response
from loramux.api.rest.inference import task_router
from loramux.api.tasks import TASKS
from loramux.errors import InvalidInput, NotFound
from loramux.gateway.gateway import Gateway
from loramux.gateway.names import quoted

# Paths are tried in order, so the busy ones come first.
_ROUTERS = [
    *map(task_router, TASKS.values()),
    *(
        router
        for module in (openai, rerank, open_inference, model_urls, tokenizing)
        for router in module.ROUTERS
    ),
    *(module.ROUTER for module in (health, adapters, tenants, account, console, docs)),
]
_ROUTES = [route for router in _ROUTERS for route in router.routes if isinstance(route, APIRoute)]


def create_app(gateway: Gateway) -> ASGIApp:
    app = FastAPIOffline(
        title="loramux",
        version=version("loramux"),
        description="Many tenants' LoRA adapters on shared, quantized base models.",
        routes=list(_ROUTES),
        exception_handlers={404: _refuse_path, 405: _refuse_method},
        redirect_slashes=False,
        separate_input_output_schemas=False,
        docs_url=None,
        redoc_url=None,
        static_url=docs.ASSETS,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.gateway = gateway
    _complete_schema(app.openapi())

    async def with_common_headers(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        request_id = choose_request_id(headers.get(b"x-request-id", b"").decode("latin-1"))
        added = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                if b"expect" in headers and message["status"] >= 400:
                    added.append((b"connection", b"close"))  # The body that it announced may now never come.
                message["headers"] = [*message["headers"], *added]
            await send(message)

        method = "GET" if scope["method"] == "HEAD" else scope["method"]  # uvicorn leaves out the body.
        await app({**scope, "method": method, "request_id": request_id}, receive, send_with_headers)

    return with_common_headers


def _complete_schema(schema: dict[str, Any]) -> None:
    """Edits FastAPI's cached schema, for what routes cannot declare."""
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["components"]["schemas"] |= open_inference.SCHEMAS
    for name in ("HTTPValidationError", "ValidationError"):
        del schema["components"]["schemas"][name]
    for responses in (
        operation["responses"] for path in schema["paths"].values() for operation in path.values()
    ):
        responses.pop("422", None)  # Bad input gets 400.
        if stream := responses.pop("2XX", None):  # from `job_router`
            event = stream["content"]["application/json"]["schema"]
            responses["200"]["content"]["text/event-stream"] = {"x-event-data": event}


async def _refuse_path(request: Request, _: Exception) -> Response:
    message = (
        f"There is no route {quoted(request.scope['path'])}. Tasks are at /v1/models/MODEL/TASK, where TASK is "
        f"one of {', '.join(TASKS)}. /docs lists every route."
    )
    return error_response(NotFound(message), "rest")


async def _refuse_method(request: Request, _: Exception) -> Response:
    routes = [route for route in _ROUTES if route.path_regex.match(request.scope["path"])]
    methods = {method for route in routes for method in route.methods or ()} or {"GET"}
    allowed = ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
    protocol: Any = "openai" if any("openai" in route.tags for route in routes) else "rest"
    response = error_response(InvalidInput(f"This route takes only {allowed}."), protocol)
    response.status_code, response.headers["allow"] = 405, allowed
    return response

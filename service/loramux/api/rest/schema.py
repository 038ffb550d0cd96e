"""The OpenAPI description of a list of endpoints."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from loramux.api.rest.endpoints import Endpoint
from loramux.api.rest.failures import Error, OpenAIError

_Schemas = dict[Any, dict[str, Any]]  # by Python type

_PATH_PARAMETERS = {
    "model": {
        "type": "string",
        "description": "A base (`bert`), an adapter (`intent`) or a version (`intent@3`).",
    },
    "version": {"type": "integer", "minimum": 1},
}
_ERRORS = {
    400: "Bad input, an unusable adapter, or a task that the model lacks.",
    401: "The key is missing or wrong.",
    403: "The key lacks the scope.",
    404: "There is no such thing, or it is another tenant's.",
    409: "The name is taken, the version is in use, its base has changed, or a quota is full.",
    412: "`If-Match` is stale.",
    413: "Past a size limit.",
    429: "Past the tenant's rate or concurrency, or the queue is full. See `Retry-After`.",
    503: "There is no replica, the store is down, or the server is shutting down. See `Retry-After`.",
    504: "The deadline passed.",
}
_ANSWER_HEADERS = {
    "X-Loramux-Model": {"description": "What answered, such as `intent@3`.", "schema": {"type": "string"}},
    "Server-Timing": {"description": "Milliseconds by stage.", "schema": {"type": "string"}},
}


def describe(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    schemas, components = _json_schemas(endpoints)
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, schemas)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "loramux",
            "version": version("loramux"),
            "description": "Many tenants' LoRA adapters on shared, quantized base models.",
        },
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json_schemas(endpoints: Sequence[Endpoint]) -> tuple[_Schemas, dict[str, Any]]:
    """A schema for each type that the endpoints name, and the named schemas that those refer to."""
    kinds: list[Any] = [Error, OpenAIError]
    for endpoint in endpoints:
        kinds += [endpoint.body, endpoint.form, endpoint.event, *endpoint.responses.values()]
    schemas, definitions = TypeAdapter.json_schemas(
        [
            (kind, "validation", TypeAdapter(kind))
            for kind in dict.fromkeys(kinds)
            if kind not in (None, bytes)
        ],
        ref_template="#/components/schemas/{model}",
    )
    return {kind: schema for (kind, _), schema in schemas.items()}, definitions["$defs"]


def _operation(endpoint: Endpoint, schemas: _Schemas) -> dict[str, Any]:
    operation = {
        "operationId": endpoint.name,
        "summary": endpoint.summary,
        "tags": ["openai" if endpoint.protocol == "openai" else endpoint.scope or "open"],
        "security": [{"key": [endpoint.scope]}] if endpoint.scope else [],
        "parameters": _parameters(endpoint),
        "responses": _successes(endpoint, schemas) | _failures(endpoint, schemas),
    }
    for media_type, kind in (("application/json", endpoint.body), ("multipart/form-data", endpoint.form)):
        if kind is not None:
            required = any(field.is_required() for field in kind.model_fields.values())
            operation["requestBody"] = {
                "required": required,
                "content": {media_type: {"schema": schemas[kind]}},
            }
    return operation


def _parameters(endpoint: Endpoint) -> list[dict[str, Any]]:
    parameters = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": _PATH_PARAMETERS.get(name, {"type": "string"}),
        }
        for name in re.findall(r"{(\w+)}", endpoint.path)
    ]
    if endpoint.query is not None:
        query = endpoint.query.model_json_schema()
        for name, field in query["properties"].items():
            schema = field.get("anyOf", [field])[0]  # a query has no null: leave the parameter out instead
            required = name in query.get("required", ())
            description = field.get("description", "")
            parameters.append(
                {
                    "name": name,
                    "in": "query",
                    "required": required,
                    "description": description,
                    "schema": schema,
                }
            )
    for name, description in endpoint.headers.items():
        parameters.append(
            {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}
        )
    return parameters


def _successes(endpoint: Endpoint, schemas: _Schemas) -> dict[str, Any]:
    responses = {}
    for status, kind in endpoint.responses.items():
        response: dict[str, Any] = {"description": HTTPStatus(status).phrase}
        if kind is bytes:
            response["content"] = {"application/zip": {"schema": {"type": "string", "format": "binary"}}}
        elif kind is not None:
            response["content"] = {"application/json": {"schema": schemas[kind]}}
        if endpoint.task is not None:
            response["headers"] = _ANSWER_HEADERS
        if endpoint.event is not None:
            event = {"anyOf": [schemas[endpoint.event], _error_schema(endpoint, schemas)]}
            response["content"]["text/event-stream"] = {"x-event-data": event}
        responses[str(status)] = response
    return responses


def _failures(endpoint: Endpoint, schemas: _Schemas) -> dict[str, Any]:
    if endpoint.scope is None:
        return {}
    possible = {
        404: "{" in endpoint.path or endpoint.task,
        409: endpoint.method != "GET",
        412: "If-Match" in endpoint.headers,
        413: endpoint.method in ("POST", "PUT", "PATCH"),
        429: endpoint.task or endpoint.form,
        504: endpoint.task or endpoint.form,
    }
    content = {"application/json": {"schema": _error_schema(endpoint, schemas)}}
    return {
        str(status): {"description": description, "content": content}
        for status, description in _ERRORS.items()
        if possible.get(status, True)
    }


def _error_schema(endpoint: Endpoint, schemas: _Schemas) -> dict[str, Any]:
    return schemas[OpenAIError if endpoint.protocol == "openai" else Error]

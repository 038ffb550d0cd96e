"""Errors as JSON, in the Hugging Face envelope and in OpenAI's."""

import math
from typing import Any, Literal

from fastapi.responses import JSONResponse
from pydantic import BaseModel

from loramux.api.statuses import RETRY_AFTER_SECONDS, message_of, status_of
from loramux.errors import LoramuxError, RateLimited
from loramux.gateway.types import Scope

Protocol = Literal["rest", "openai"]

_BUSY = (429, 503)
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_DESCRIPTIONS = {
    400: "Bad input, an unusable adapter, or a task that the model lacks.",
    401: "The key is missing, wrong or expired.",
    403: "The key lacks the scope.",
    404: "There is no such thing, or it is another tenant's.",
    409: "The name is taken, the version is in use, its base has changed, a quota is full, or it needs `force`.",
    412: "`If-Match` is stale.",
    413: "Past a size limit.",
    429: "Past one of the tenant's limits, or the queue is full. See `Retry-After`.",
    503: "There is no replica, the store is down, or the server is shutting down. See `Retry-After`.",
    504: "The deadline passed.",
}
_NEVER_SENT = {
    "infer": (412,),
    "manage": (),
    "admin": (412, 429, 504),
    "any": (409, 412, 413, 429, 504),
}  # by scope


class Error(BaseModel):
    error: str
    error_type: Literal["validation", "overloaded", "generation"]
    code: str


class OpenAIErrorDetail(BaseModel):
    message: str
    type: str
    param: None
    code: str


class OpenAIError(BaseModel):
    error: OpenAIErrorDetail


ERROR_TYPES = {"rest": Error, "openai": OpenAIError}


def error_schemas(scope: Scope, protocol: Protocol) -> dict[int | str, dict[str, Any]]:
    return {
        status: {"description": description, "model": ERROR_TYPES[protocol]}
        for status, description in _DESCRIPTIONS.items()
        if status not in _NEVER_SENT[scope]
    }


def error_body(error: LoramuxError, protocol: Protocol) -> dict[str, Any]:
    status = status_of(error).http
    if protocol == "openai":
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message_of(error), "type": kind, "param": None, "code": error.code}}
    # These three kinds are the ones that InferenceClient has exceptions for.
    kind = "overloaded" if status in _BUSY else "validation" if status < 500 else "generation"
    return {"error": message_of(error), "error_type": kind, "code": error.code}


def error_response(error: LoramuxError, protocol: Protocol) -> JSONResponse:
    status = status_of(error).http
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if status in _BUSY:
        seconds = math.ceil(error.retry_seconds) if isinstance(error, RateLimited) else 0
        headers["retry-after"] = str(max(seconds, RETRY_AFTER_SECONDS))
    elif protocol == "openai":
        headers["x-should-retry"] = "false"  # Its clients would otherwise repeat a 409, a 500 and a 504.
    return JSONResponse(error_body(error, protocol), status, headers)

"""Errors as JSON, in the Hugging Face envelope and in OpenAI's."""

from typing import Any, Literal

from pydantic import BaseModel

from loramux.api.statuses import RETRY_AFTER_SECONDS, message_of, status_of
from loramux.errors import LoramuxError

Protocol = Literal["rest", "openai"]

_BUSY = (429, 503)
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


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


def error_body(error: LoramuxError, protocol: Protocol) -> dict[str, Any]:
    status = status_of(error).http
    if protocol == "openai":
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message_of(error), "type": kind, "param": None, "code": error.code}}
    # These three kinds are the ones that InferenceClient has exceptions for.
    kind = "overloaded" if status in _BUSY else "validation" if status < 500 else "generation"
    return {"error": message_of(error), "error_type": kind, "code": error.code}


def error_headers(error: LoramuxError, protocol: Protocol) -> dict[str, str]:
    status = status_of(error).http
    if status in _BUSY:
        return {"retry-after": str(RETRY_AFTER_SECONDS)}
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if protocol == "openai":
        headers["x-should-retry"] = "false"  # its clients would otherwise repeat a 409, a 500 and a 504
    return headers

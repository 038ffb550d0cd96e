"""What each of `loramux.errors` is called on each protocol."""

import logging
from typing import NamedTuple

from grpc import StatusCode

from loramux import errors

logger = logging.getLogger(__name__)

MAX_MESSAGE_CHARACTERS = 2000
RETRY_AFTER_SECONDS = 1


class Status(NamedTuple):
    http: int
    grpc: StatusCode


_INTERNAL = Status(500, StatusCode.INTERNAL)
_STATUSES = {
    errors.InvalidInput.code: Status(400, StatusCode.INVALID_ARGUMENT),
    errors.InvalidAdapter.code: Status(400, StatusCode.INVALID_ARGUMENT),
    errors.UnsupportedTask.code: Status(400, StatusCode.INVALID_ARGUMENT),
    errors.Unauthenticated.code: Status(401, StatusCode.UNAUTHENTICATED),
    errors.PermissionDenied.code: Status(403, StatusCode.PERMISSION_DENIED),
    errors.NotFound.code: Status(404, StatusCode.NOT_FOUND),
    errors.AlreadyExists.code: Status(409, StatusCode.ALREADY_EXISTS),
    errors.VersionInUse.code: Status(409, StatusCode.FAILED_PRECONDITION),
    errors.BaseChanged.code: Status(409, StatusCode.FAILED_PRECONDITION),
    errors.NeedsForce.code: Status(409, StatusCode.FAILED_PRECONDITION),
    errors.QuotaFull.code: Status(409, StatusCode.FAILED_PRECONDITION),
    errors.StaleRevision.code: Status(412, StatusCode.ABORTED),
    errors.TooLarge.code: Status(413, StatusCode.INVALID_ARGUMENT),
    errors.RateLimited.code: Status(429, StatusCode.RESOURCE_EXHAUSTED),
    errors.Overloaded.code: Status(429, StatusCode.RESOURCE_EXHAUSTED),
    errors.Cancelled.code: Status(499, StatusCode.CANCELLED),
    errors.Unavailable.code: Status(503, StatusCode.UNAVAILABLE),
    errors.DeadlineExceeded.code: Status(504, StatusCode.DEADLINE_EXCEEDED),
}


def status_of(error: errors.LoramuxError) -> Status:
    return _STATUSES.get(error.code, _INTERNAL)


def message_of(error: errors.LoramuxError) -> str:
    """Messages may quote the caller, so they are cut short and made fit for UTF-8."""
    message = str(error)
    if len(message) > MAX_MESSAGE_CHARACTERS:
        message = message[:MAX_MESSAGE_CHARACTERS] + "..."
    return message.encode(errors="backslashreplace").decode()


def presentable(error: Exception, request_id: str) -> errors.LoramuxError:
    """Logs an unexpected exception and hides it from the caller."""
    if isinstance(error, errors.LoramuxError):
        # Its frames hold the request's body in a cycle, which would keep it until the next collection.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return error
    logger.error("Request %s failed unexpectedly", request_id, exc_info=error)
    return errors.LoramuxError(f"The server failed unexpectedly. Its log has the cause under {request_id}.")

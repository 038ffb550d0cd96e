"""The one set of errors. Each protocol maps it once; `code` also labels metrics."""

from typing import ClassVar


class LoramuxError(Exception):
    """A failure whose message is fit to show the caller: what was wrong, and what to do."""

    code: ClassVar[str] = "internal"


class InvalidInput(LoramuxError):
    code = "invalid_input"


class InvalidAdapter(LoramuxError):
    code = "invalid_adapter"


class InvalidModelFile(InvalidAdapter):
    """A settings file, of an adapter or of a base, that is damaged or asks for what is not supported."""


class UnsupportedTask(LoramuxError):
    code = "unsupported_task"


class Unauthenticated(LoramuxError):
    code = "unauthenticated"


class PermissionDenied(LoramuxError):
    code = "permission_denied"


class NotFound(LoramuxError):
    code = "not_found"


class AlreadyExists(LoramuxError):
    code = "already_exists"


class VersionInUse(LoramuxError):
    code = "version_in_use"


class BaseChanged(LoramuxError):
    code = "base_changed"


class NeedsForce(LoramuxError):
    code = "needs_force"


class QuotaFull(LoramuxError):
    code = "quota_full"


class StaleRevision(LoramuxError):
    code = "stale_revision"


class TooLarge(LoramuxError):
    code = "too_large"


class RateLimited(LoramuxError):
    code = "rate_limited"

    def __init__(self, message: str = "", retry_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class Overloaded(LoramuxError):
    code = "overloaded"


class Unavailable(LoramuxError):
    code = "unavailable"


class DeadlineExceeded(LoramuxError):
    code = "deadline_exceeded"


class Cancelled(LoramuxError):
    """The caller left. Counted, never sent."""

    code = "cancelled"


class StartupError(LoramuxError):
    """The server cannot start. The message is one line for the operator."""

    code = "startup"

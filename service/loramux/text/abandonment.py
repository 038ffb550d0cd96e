"""Lets long work on a text thread learn that its request has ended."""

from collections.abc import Callable
from contextvars import ContextVar

from loramux.errors import Cancelled

has_ended: ContextVar[Callable[[], bool]] = ContextVar("has_ended", default=lambda: False)


def is_abandoned() -> bool:
    return has_ended.get()()


def stop_if_abandoned() -> None:
    if is_abandoned():
        raise Cancelled("The request ended.")

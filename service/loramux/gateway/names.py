"""Names that callers choose."""

import re

from loramux.config import NAME_PATTERN
from loramux.errors import InvalidInput

_NAME = re.compile(NAME_PATTERN)


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def check_name(what: str, text: str) -> None:
    if not is_name(text):
        raise InvalidInput(
            f"{what} must be 1 to 63 letters, digits, dots, dashes or underscores, starting with a letter "
            f"or digit, and {quoted(text)} is not."
        )


def quoted(text: str) -> str:
    """A caller's text made fit for a message: short, and with nothing that cannot be encoded."""
    shown = "".join(character if character.isprintable() else "?" for character in text[:80])
    return f"`{shown}{'…' if len(text) > 80 else ''}`"

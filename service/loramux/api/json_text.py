"""Reads JSON from callers, at a bounded cost, with errors that say where the fault is."""

import codecs
from collections.abc import Iterable
from typing import Any

import orjson

from loramux.errors import InvalidInput, TooLarge
from loramux.gateway.names import quoted

MAX_DEPTH = 64
MAX_VALUES = 250_000  # strings, arrays and objects; parsed, an empty one takes 20 times its bytes
_MAX_ITEMS = 1_000_000  # of any kind, so numbers too

Location = tuple[str | int, ...]


def parse_json(data: bytes, what: str = "The request body") -> Any:
    if len(data) > MAX_VALUES and _has_too_many_values(data):
        raise TooLarge(
            f"{what} holds more than {MAX_VALUES:,} strings, arrays and objects, or more than "
            f"{_MAX_ITEMS:,} numbers. Send less at once."
        )
    try:
        return orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        nearby = error.doc[max(error.pos - 40, 0) : error.pos + 20]
        where = f", near {quoted(nearby)}" if nearby else ""
        raise InvalidInput(f"{what} is not valid JSON: {error}{where}.") from None


def check_depth(name: str, value: Any, levels: int = MAX_DEPTH) -> None:
    """For free-form JSON that travels on to an engine, where deep nesting would exhaust the stack."""
    if isinstance(value, dict | list):
        if levels == 0:
            raise InvalidInput(f"`{name}` is nested more than {MAX_DEPTH} levels deep.")
        for child in value.values() if isinstance(value, dict) else value:
            check_depth(name, child, levels - 1)


def describe_location(location: Iterable[str | int]) -> str:
    """("inputs", 2, "text") is "`inputs[2].text`"."""
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in location)
    return f"`{path.removeprefix('.')}`" if path else "The request body"


def _has_too_many_values(data: bytes) -> bool:
    """Counts without parsing. Once escapes are gone, quotes alternately open and close strings."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    if strings > MAX_VALUES:
        return True
    structure = b"".join(unescaped.split(b'"')[::2])
    containers = structure.count(b"[") + structure.count(b"{")
    return strings + containers > MAX_VALUES or structure.count(b",") > _MAX_ITEMS

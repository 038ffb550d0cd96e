"""The settings of a method or a head. Each is honoured, known to be harmless, or refused by name."""

from collections.abc import Collection, Mapping
from typing import Any

from loramux.adapters.dense import ACTIVATIONS
from loramux.errors import InvalidAdapter
from loramux.model_files.keys import invalid, unsupported

_REQUIRED: Any = object()


class Settings:
    def __init__(self, values: object, file: str) -> None:
        if not isinstance(values, dict):
            raise invalid("config", values, file)
        self.values, self.file = values, file

    def check(self, known: Collection[str], refused: Mapping[str, str]) -> None:
        """`refused` says what each of its settings turns on. Any setting may be off."""
        for name, value in self.values.items():
            if value and name in refused:
                raise self.refusal(name, refused[name])
            if value and name not in known:
                raise unsupported(name, self.file, "If you know that it does not, remove it.")

    def refusal(self, name: str, what: str) -> InvalidAdapter:
        return InvalidAdapter(f"`{name}` in {self.file} asks for {what}, which this server does not serve.")

    def get(self, name: str, *kinds: type, default: Any = _REQUIRED) -> Any:
        value = self.values.get(name, default)
        if value is _REQUIRED:
            raise InvalidAdapter(f"`{name}` is missing from {self.file}.")
        if type(value) not in kinds:
            raise self.invalid(name)
        return value

    def flag(self, name: str, default: Any = False) -> bool:
        """Null is off, whatever the default."""
        return bool(self.get(name, bool, type(None), default=default))

    def number(self, name: str, default: float) -> float:
        value = self.get(name, int, float, default=default)
        if not abs(value) < 1e30:
            raise self.invalid(name)
        return float(value)

    def activation(self, name: str, default: Any = _REQUIRED) -> str:
        """By transformers' name for it."""
        value = self.get(name, str, default=default).lower().replace("leakyrelu", "leaky_relu")
        if value not in ACTIVATIONS:
            raise self.refusal(name, f"the activation {value[:40]!r}")
        return value

    def blocks(self, count: int) -> list[int]:
        """Those of the base's that are adapted."""
        left_out = self.get("leave_out", list, type(None), default=None) or []
        if not all(type(block) is int for block in left_out):
            raise self.invalid("leave_out")
        return sorted(set(range(count)).difference(left_out))

    def invalid(self, name: str) -> InvalidAdapter:
        return invalid(name, self.values.get(name), self.file)

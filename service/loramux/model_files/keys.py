"""What is done about each key of a settings file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from loramux.errors import InvalidModelFile


@dataclass(frozen=True)
class Keys:
    """A key that is in none of the three is one that the libraries do not read either."""

    honoured: Collection[str] = ()
    harmless: Collection[str] = ()
    refused: Mapping[str, Any] = field(default_factory=dict)  # with the value at which each does nothing

    @property
    def known(self) -> set[str]:
        return {*self.honoured, *self.harmless, *self.refused}

    def check(self, settings: Mapping[str, Any], file: str) -> None:
        refuse(self.refused, settings, file)


def refuse(neutral: Mapping[str, Any], settings: Mapping[str, Any], file: str, advice: str = "") -> None:
    for name in neutral.keys() & settings.keys():
        if settings[name] not in (None, [], {}, neutral[name]):
            raise unsupported(name, file, advice)


def unsupported(name: str, file: str, advice: str = "") -> InvalidModelFile:
    return InvalidModelFile(
        f"`{name[:80]}` in {file} would change the answers, and is not supported. {advice}".rstrip()
    )


def invalid(name: str, value: object, file: str) -> InvalidModelFile:
    return InvalidModelFile(f"`{name}` in {file} cannot be {str(value)[:80]!r}.")

"""The base of every JSON request type: strict about types, and refusing by name what it does not know."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Self, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, create_model, model_validator
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from loramux.api.json_text import Location, describe_location
from loramux.errors import InvalidInput

T = TypeVar("T")
_NUMBER = re.compile("0|[1-9][0-9]{0,8}")

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Items = Annotated[list[T], Field(fail_fast=True)]  # a long list of wrong items costs one error
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1)]
Moment = Annotated[datetime, Strict(False), Field(description="ISO 8601. With no zone, it is UTC.")]
Ignored = Annotated[Any, Field(description="Accepted and ignored: it cannot change the answer.")]


class _UnknownField(ValueError):
    def __init__(self, name: str, known: list[str]) -> None:
        close = difflib.get_close_matches(name[:64], known, n=1, cutoff=0.75)
        super().__init__("is not supported. " + (f"Did you mean `{close[0]}`?" if close else "Leave it out."))
        self.name = name


class StrictModel(BaseModel):
    model_config = ConfigDict(
        strict=True,
        use_attribute_docstrings=True,
        json_schema_extra={"additionalProperties": {"type": "null"}},
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = _field_names(cls)
            for name, value in data.items():
                if value is not None and name not in known:
                    raise _UnknownField(name, sorted(known))
        return data

    @classmethod
    def parse(cls, data: Any) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidInput(explain(error.errors(include_url=False), data)) from None

    def values_for(self, target: Any) -> dict[str, Any]:
        """The given fields that the dataclass `target` has too."""
        names = target.__dataclass_fields__
        return {name: value for name, value in vars(self).items() if value is not None and name in names}

    def joined_with(self, name: str) -> Self:
        """For options that may stand here or inside the field `name`: a copy that has them all here."""
        inner = getattr(self, name)
        values = given(**dict(inner)) if inner else {}
        for option, value in values.items():
            if getattr(self, option) not in (None, value):
                raise InvalidInput(f"`{option}` has one value inside `{name}` and another beside it.")
        return self.model_copy(update=values)


@functools.cache
def _field_names(kind: type[StrictModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


_JSON_TYPES: dict[Any, Any] = {int: Int32, int | None: Int32, list[str]: Items[str]}


def json_model(name: str, source: Any, types: Mapping[str, Any]) -> type[StrictModel]:
    """A model with the fields of the dataclass `source`. `types` replaces their types, or adds fields.

    A field with a default may be null or absent, and `values_for` then leaves it to the dataclass.
    """
    fields: dict[str, Any] = {extra: (kind, None) for extra, kind in types.items()}
    for field in dataclasses.fields(source):
        kind = types.get(field.name) or _JSON_TYPES.get(field.type, field.type)
        described = Field(description=field.metadata.get("description"))
        if field.default is field.default_factory is dataclasses.MISSING:
            fields[field.name] = Annotated[kind, described]
        else:
            fields[field.name] = (Annotated[kind | None, described], None)
    return create_model(name, __base__=StrictModel, **fields)


class Only:
    """Annotates an unsupported parameter that clients send with a value that changes nothing."""

    def __init__(self, *harmless: Any, advice: str = "Leave it out.") -> None:
        self._harmless = harmless
        self._advice = advice

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return {"enum": [*self._harmless, None], "description": "Supported only where it changes nothing."}

    def _check(self, value: Any) -> Any:
        if value is not None and value not in self._harmless:
            allowed = " or ".join(orjson.dumps(harmless).decode() for harmless in self._harmless)
            raise ValueError(f"is not supported{f', except as {allowed}' if allowed else ''}. {self._advice}")
        return value


def numbered(name: str, values: Mapping[str, T]) -> dict[int, T]:
    """A JSON object whose keys stand for numbers, such as token ids or versions."""
    for key in values:
        if not _NUMBER.fullmatch(key):
            raise InvalidInput(f"The keys of `{name}` must be whole numbers, and {key[:64]!r} is not.")
    return {int(key): value for key, value in values.items()}


def given(**values: Any) -> dict[str, Any]:
    """The values that are not None, so that defaults are stated once, in `loramux.parameters`."""
    return {name: value for name, value in values.items() if value is not None}


def explain(faults: list[ErrorDetails], data: Any) -> str:
    """A union reports a fault for each member: the caller meant the one that got furthest."""
    located = [(_locate(fault, data), fault) for fault in faults]
    location = max((location for location, _ in located), key=_progress)
    found = [fault for other, fault in located if other == location]
    specific = [fault for fault in found if not fault["type"].endswith("_type")]
    reasons = dict.fromkeys(_reason(fault) for fault in specific[:1] or found)
    reason = " or ".join(reasons).replace(" or must be ", " or ").removesuffix(".")
    return f"{describe_location(location)} {reason}{'' if reason.endswith('?') else '.'}"


def _progress(location: Location) -> tuple[int, list[int]]:
    return len(location), [step for step in location if isinstance(step, int)]


def _locate(fault: ErrorDetails, data: Any) -> Location:
    """The fault's path in `data`, without the names that pydantic gives to a union's members."""
    location: list[str | int] = []
    for step in fault["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            location.append(step)
            data = data[step]  # type: ignore[index]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, _UnknownField):
        location.append(cause.name)
    elif fault["type"] == "missing":
        location.append(fault["loc"][-1])
    return tuple(location)


def _reason(fault: ErrorDetails) -> str:
    match fault["type"]:
        case "missing":
            return "is required"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "must be an object"
        case "value_error":
            return str(fault["ctx"]["error"])
    _, should, rest = fault["msg"].partition(" should ")
    rest = rest.replace("a valid integer", "an integer").replace("a valid ", "a ")
    return f"must {rest.replace(' after validation', '')}" if should else f"is wrong: {fault['msg']}"

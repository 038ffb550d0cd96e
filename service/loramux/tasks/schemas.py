"""A JSON Schema in the terms that llguidance enforces. Whatever fits the result fits the caller's schema too."""

import itertools
import re
from typing import Any
from urllib.parse import unquote

from loramux.errors import InvalidInput

MAX_OPTIONAL_PROPERTIES = 499  # in one object. llguidance takes time in their square, and follows no more.
_MAX_SET_MEMBERS = 8  # A set of listed values is written out as all its subsets.
_MAX_CHOICES = 128  # in a `oneOf` whose choices are compared in pairs

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4, _IPV6 = rf"{_OCTET}(\.{_OCTET}){{3}}", "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}"
_IPV4_INTERFACE, _IPV6_INTERFACE = f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_IPV4_NETWORK = rf"{_IPV4}/32|({_OCTET}\.){{3}}0/24|({_OCTET}\.){{2}}0\.0/16|{_OCTET}\.0\.0\.0/8"
_IPV6_NETWORK = f"{_IPV6}/128|" + "|".join(f"([0-9a-f]{{1,4}}:){{{n}}}:/{16 * n}" for n in range(1, 7))
# Formats that pydantic writes and llguidance lacks.
_PATTERNS = {
    **{
        f"uuid{n}": f"[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}"
        for n in range(1, 9)
    },
    **{
        name: f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"
        for name, letter in (("base64", "[A-Za-z0-9+/]"), ("base64url", "[A-Za-z0-9_-]"))
    },
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}
_SAME_FORMATS = {"multi-host-uri": "uri", "name-email": "email"}
_ANY_TEXT_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
# Some releases of pydantic begin a Decimal's pattern with this look-ahead, which llguidance lacks.
_HAS_A_DIGIT = "^(?!^[-+.]*$)"

_HOLD_ONE = ("items", "additionalProperties", "additionalItems")
_HOLD_LISTS = ("items", "prefixItems", "anyOf", "allOf", "oneOf")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        return _Rewriter(schema).rewrite(schema)
    except (AttributeError, TypeError, KeyError):
        raise cannot_enforce("one of its keywords has a value of the wrong type.") from None


def cannot_enforce(reason: str) -> InvalidInput:
    return InvalidInput(f"The JSON schema cannot be enforced: {reason}")


class _Rewriter:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def rewrite(self, original: Any) -> Any:
        if not isinstance(original, dict):
            return original
        schema = dict(original)
        for key, value in original.items():
            if key in _HOLD_LISTS and isinstance(value, list):
                schema[key] = [self.rewrite(each) for each in value]
            elif key in _HOLD_ONE:
                schema[key] = self.rewrite(value)
            elif key in _HOLD_BY_NAME:
                schema[key] = {name: self.rewrite(each) for name, each in value.items()}
        optional = schema.get("properties", {}).keys() - set(schema.get("required", ()))
        if len(optional) > MAX_OPTIONAL_PROPERTIES:
            raise cannot_enforce(
                f"an object has {len(optional)} optional properties, and the limit is {MAX_OPTIONAL_PROPERTIES}."
            )
        _rewrite_format(schema)
        if schema.pop("uniqueItems", False):
            self._rewrite_set(schema)
        if "propertyNames" in schema:
            self._rewrite_names(schema)
        if "oneOf" in schema and "anyOf" not in schema:
            self._rewrite_one_of(schema)
        return schema

    def _followed(self, schema: Any) -> dict[str, Any]:
        """What a `$ref` points at, with the keywords beside it. Empty if that cannot be told."""
        for _ in range(16):
            if not isinstance(schema, dict) or not schema.get("$ref", "").startswith("#/"):
                break
            target: Any = self._root
            for step in unquote(schema["$ref"]).split("/")[1:]:
                target = (
                    target.get(step.replace("~1", "/").replace("~0", "~"))
                    if isinstance(target, dict)
                    else None
                )
            beside = {key: value for key, value in schema.items() if key != "$ref"}
            schema = target | beside if isinstance(target, dict) else None
        return schema if isinstance(schema, dict) else {}

    def _values(self, schema: Any) -> list[Any] | None:
        schema = self._followed(schema)
        return [schema["const"]] if "const" in schema else schema.get("enum")

    def _rewrite_set(self, schema: dict[str, Any]) -> None:
        if schema.get("maxItems", 2) <= 1:
            return
        values = self._values(schema.get("items"))
        if values is None or len(values) > _MAX_SET_MEMBERS or "enum" in schema:
            raise cannot_enforce(
                f"`uniqueItems` is supported only for an `enum` of up to {_MAX_SET_MEMBERS} values. Use a list "
                "instead of a set, and drop the repeats afterwards."
            )
        values = [value for at, value in enumerate(values) if value not in values[:at]]
        sizes = range(len(values) + 1)
        schema["enum"] = [list(subset) for size in sizes for subset in itertools.combinations(values, size)]

    def _rewrite_names(self, schema: dict[str, Any]) -> None:
        """`propertyNames`, as pydantic writes it for a dict whose keys are not just any text."""
        names = self._followed(schema["propertyNames"])
        rules = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
        if not names or not schema.keys().isdisjoint(("properties", "patternProperties")):
            return
        each, values = schema.get("additionalProperties", {}), self._values(names)
        _rewrite_format(rules)
        if values is not None and len(rules) == 1:
            keys = [value for value in values if isinstance(value, str)]
            schema |= self.rewrite({"properties": dict.fromkeys(keys, True)}) | {
                "properties": dict.fromkeys(keys, each)
            }
        elif rules.keys() <= {"minLength", "maxLength"}:
            schema["patternProperties"] = {
                f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$": each
            }
        elif rules.keys() == {"pattern"} or rules == {"format": "uuid"}:
            schema["patternProperties"] = {rules.get("pattern", _UUID): each}
        else:
            return
        schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _rewrite_one_of(self, schema: dict[str, Any]) -> None:
        """Where no value can fit two of the choices, `oneOf` is the same as `anyOf`."""
        choices = [self._followed(choice) for choice in schema["oneOf"]]
        if len(choices) > _MAX_CHOICES:
            return
        tag = schema.get("discriminator", {}).get("propertyName")
        kinds = [(self._types(choice), self._tags(choice, tag)) for choice in choices]
        if all(_differ(*first, *second) for first, second in itertools.combinations(kinds, 2)):
            # pydantic leaves a tag that has a default out of `required`, and cannot read the value without it.
            schema["anyOf"] = [
                {"allOf": [each, {"required": [tag]}]} if tag else each for each in schema.pop("oneOf")
            ]

    def _types(self, schema: dict[str, Any]) -> set[str] | None:
        if (values := self._values(schema)) is not None:
            return {_JSON_TYPES.get(type(value), "null") for value in values}
        named = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type")
        return {name.replace("integer", "number") for name in named} if named else None

    def _tags(self, schema: dict[str, Any], tag: str | None) -> dict[str, set[str]]:
        """For each property that an object must have, the texts that it may be."""
        tags: dict[Any, set[str]] = {}
        for name in [*schema.get("required", ())[:_MAX_CHOICES], tag]:
            values = self._values(schema.get("properties", {}).get(name))
            if values and len(values) <= _MAX_CHOICES and all(isinstance(value, str) for value in values):
                tags[name] = set(values)
        return tags


def _differ(
    types: set[str] | None,
    tags: dict[str, set[str]],
    others: set[str] | None,
    other_tags: dict[str, set[str]],
) -> bool:
    if not types or not others:
        return False
    tagged = any(tags[name].isdisjoint(other_tags[name]) for name in tags.keys() & other_tags.keys())
    return types & others <= ({"object"} if tagged else set())


def _rewrite_format(schema: dict[str, Any]) -> None:
    name, pattern = schema.get("format"), schema.get("pattern")
    if name in _SAME_FORMATS:
        schema["format"] = _SAME_FORMATS[name]
    elif name in _ANY_TEXT_FORMATS:
        del schema["format"]
    elif name in _PATTERNS and pattern is None:
        schema["pattern"] = f"^({_PATTERNS[schema.pop('format')]})$"
    if (
        pattern
        and pattern.startswith(_HAS_A_DIGIT)
        and not re.search(r"\(\?[=!<]", pattern[len(_HAS_A_DIGIT) :])
    ):
        schema["pattern"] = "^" + pattern.removeprefix(_HAS_A_DIGIT)
        schema["allOf"] = [*schema.get("allOf", ()), {"pattern": "^[-+]?[0-9][0-9.]*$"}]

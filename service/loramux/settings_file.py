"""Reads the settings file. Errors name a line and never quote a value, which may be a secret.

Values stay text, as those of variables are, and each setting's type converts them. YAML's own guesses would
read `010` as 8, a commit as a number, and a base named `no` as false.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from loramux import placeholders
from loramux.charsets import encoding_of
from loramux.errors import StartupError

_TAG = "tag:yaml.org,2002:"
_EXPONENT_FORM = re.compile(r"\d+(\.\d+)?[eE][-+]\d+")  # as programs write a large number
_SPACE_BEFORE_NOTHING = re.compile(r"^[^\S\n]+(?=#|$)", re.MULTILINE)
_ODD_SPACE = re.compile(r"^ *[^\S\n\t ]|:[^\S\n\t ]", re.MULTILINE)


class _Fault(Exception):
    """Its message follows the file's name."""


def read_settings_file(path: Path) -> dict[str, Any]:
    try:
        return _parse(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise StartupError(f"{path} has an alias that refers to itself.") from None
    except _Fault as fault:
        raise StartupError(f"{path} {fault}.") from None


def _parse(data: bytes) -> dict[str, Any]:
    try:
        decoded = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        raise _Fault("is not text. Save it as UTF-8") from None
    text = placeholders.make_plain(_SPACE_BEFORE_NOTHING.sub("", re.sub("\r\n?", "\n", decoded)))
    if odd := _ODD_SPACE.search(re.sub("#.*", lambda comment: "#" * len(comment[0]), text)):
        line = text.count("\n", 0, odd.start()) + 1
        raise _Fault(f"has a no-break or other special space at line {line}. Type a plain one")
    try:
        # The C parser takes a tab wherever YAML allows one, and its messages quote nothing.
        documents = [each for each in yaml.compose_all(text, yaml.CSafeLoader) if each.value]
    except yaml.MarkedYAMLError as error:
        raise _Fault(_syntax_fault(error, text)) from None
    except yaml.YAMLError:
        raise _Fault("holds a control character, or is not text. Save it as UTF-8") from None
    if len(documents) > 1:
        raise _Fault(f"starts a second document at line {_line(documents[1])}. Remove the `---` above it")
    values = _value(documents[0], "") if documents else {}
    if not isinstance(values, dict):
        raise _Fault("must hold a mapping of settings, written as `name: value`")
    return values


def _syntax_fault(error: yaml.MarkedYAMLError, text: str) -> str:
    assert error.problem_mark is not None
    line = error.problem_mark.line + 1
    written = "".join(text.split("\n")[line - 1 : line])
    if written.startswith("```"):
        return f"has Markdown's ``` at line {line}. Remove that line"
    if re.match(r" *\t", written):
        return f"is indented with a tab at line {line}. YAML allows only spaces there"
    began = error.context_mark.line + 1 if error.context_mark else line
    context = f", {error.context} that starts at line {began}" if began != line else ""
    return f"is not valid YAML at line {line}: {error.problem}{context}"


def _value(node: yaml.Node, setting: str) -> Any:
    if not node.tag.startswith(_TAG):  # as in `!ENV NAME` or `!secret name`
        return placeholders.PLAIN
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, f"{setting}." if setting else "")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, setting) for item in node.value]
    if node.tag == f"{_TAG}null":
        # A template whose variable was unset leaves a blank, which must not turn keys off.
        return "" if setting == "admin_key" and not node.value else None
    if node.value.startswith(tuple("\u2018\u2019\u201c\u201d\u201e")):
        raise _Fault(f"has curly quotes at line {_line(node)}. Type straight ones")
    return float(node.value) if _EXPONENT_FORM.fullmatch(node.value) else node.value


def _mapping(node: yaml.MappingNode, prefix: str) -> dict[str, Any]:
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, child in node.value:
        name, line = key.value, _line(key)
        if not isinstance(name, str):
            raise _Fault(f"has a list or a mapping where a name belongs, at line {line}")
        if child.value == "" and re.search("[:=]", name):
            raise _Fault(f"needs a colon and a space after the name at line {line}")
        if name in lines:
            raise _Fault(f"gives `{prefix}{name}` twice, at lines {lines[name]} and {line}. Keep one")
        lines[name] = line
        if key.tag != f"{_TAG}merge":
            own[name] = _value(child, prefix + name)
            continue
        for source in child.value if isinstance(child, yaml.SequenceNode) else [child]:
            if not isinstance(source, yaml.MappingNode):
                raise _Fault(f"needs a mapping after `<<` at line {line}")
            inherited = _mapping(source, prefix) | inherited
    return inherited | own


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1

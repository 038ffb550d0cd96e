"""Text that stands for a value which some other program was meant to fill in."""

import re

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_CAPITALS = r"[A-Z][A-Z0-9_]*"
_EDGE = r"""\s"',/\\:@=._?&{}\[\]-"""

_ANYWHERE = (
    r"\$\{ *[A-Za-z_][^{}\n]*\}",  # ${NAME}, ${NAME:-default}
    r"\$\( *[A-Za-z_<][^()\n]*\)",  # $(NAME), $(command)
    r"\$?\{\{[^{}\n]+\}\}",  # Jinja, Helm, GitHub Actions
    r"<%.+?%>",
    rf"%\({_NAME}\)s",
)
# A random password may hold one of these, so they count only as a whole value or a part of a URL or path.
_BETWEEN_EDGES = (
    rf"\${_NAME}",
    rf"%{_NAME}%",
    rf"\{{{_NAME}\}}",
    rf"@{_CAPITALS}@",
    rf"__{_CAPITALS}__",
    r"<[A-Za-z][^<>\n]*>",
    r"`[^`\n]+`",
)
_PLACEHOLDER = re.compile(
    f"{'|'.join(_ANYWHERE)}|(?<![^{_EDGE}])(?:{'|'.join(_BETWEEN_EDGES)})(?![^{_EDGE}])"
)
_SECRET_REFERENCE = re.compile(r"env:|os\.environ[/\[]|vault:|op://|ref\+\w+://|ENC\[")

PLAIN = "$(PLACEHOLDER)"  # one that YAML reads as text wherever it stands


def has_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.search(value) or _SECRET_REFERENCE.match(value))


def make_plain(yaml_text: str) -> str:
    """YAML takes `{{ name }}` for a mapping and `%NAME%` for an error, and so would not say whose value it is."""
    return _PLACEHOLDER.sub(PLAIN, yaml_text)

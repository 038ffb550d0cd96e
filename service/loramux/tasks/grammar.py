"""Generation held to a grammar in llguidance's Lark syntax."""

import copy
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from loramux.errors import InvalidInput
from loramux.tasks.schemas import cannot_enforce, enforceable
from loramux.text import sandbox
from loramux.text.vocabulary import Vocabulary

# Unbounded white space lets a weak model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT = {"lenient": False, "coerce_one_of": False}  # whatever a schema's `x-guidance` says
_COMPILE_SECONDS = 1.0
# llguidance's complaints that name its own options or parts, in the caller's terms.
_REASONS = {
    "oneOf constraints": "a value could fit more than one choice of a `oneOf`. Use `anyOf`, or make them differ in "
    "type or in a required `const` property.",
    r'Unimplemented keys: \["(\w+)': r"the keyword `\1` is not supported here.",
    r"Unknown format: (\S+)": r"the `format` \1 is not supported. Use a `pattern`.",
    "look-around|backreferences": "a `pattern` may not look ahead, behind or back.",
    "too large|too big|Current row has|fuel|[Tt]oo many": "it is too complex. Give it fewer choices.",
}


def json_rule(schema: dict[str, Any]) -> str:
    """The body of a rule for JSON that fits the schema. Give it to `check_rules` before using it."""
    own = schema.get("x-guidance")
    options = _LAYOUT | (own if isinstance(own, dict) else {}) | _STRICT
    return "%json " + json.dumps(enforceable(schema) | {"x-guidance": options})


def check_rules(rules: Sequence[str]) -> None:
    """A schema of a few bytes can take minutes to compile, and only in the sandbox can that be stopped."""
    try:
        complaint = sandbox.run(_COMPILE_SECONDS, "try_grammar", "start: " + " | ".join(rules))
    except sandbox.Failed as reason:
        raise cannot_enforce(f"it is too complex. When it was compiled, {reason}.") from None
    if complaint:
        raise _refusal(complaint)


class Grammar:
    """Allows what any of `grammars` allows. Within one, llguidance's lexer cannot tell a call from other JSON."""

    def __init__(self, grammars: Sequence[str], vocabulary: Vocabulary) -> None:
        from llguidance import LLMatcher  # Only constrained generation needs it.

        self._matchers = [LLMatcher(vocabulary.grammar_tokenizer, each, log_level=0) for each in grammars]
        self._mask: np.ndarray | None = None
        self.allowed()

    def fork(self) -> "Grammar":
        twin = copy.copy(self)
        twin._matchers = [matcher.deep_copy() for matcher in self._matchers]
        return twin

    def allowed(self) -> np.ndarray:
        """As `Line.allowed`. The first call after a token takes up to tens of milliseconds."""
        if self._mask is None:
            masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
            for matcher in self._matchers:
                if matcher.is_error():
                    raise _refusal(matcher.get_error())
            self._mask = np.bitwise_or.reduce(masks)
        return self._mask

    def accept(self, token_id: int) -> None:
        self._matchers = [each for each in self._matchers if each.consume_token(token_id)] or self._matchers
        self._mask = None

    def try_draft(self, token_id: int) -> bool:
        """Accepts the token if it is allowed. Never while `keep_first` could still change what follows."""
        mask, (byte, bit) = self.allowed(), divmod(token_id, 8)
        if len(self._matchers) > 1 or byte >= len(mask) or not mask[byte] >> bit & 1:
            return False
        self.accept(token_id)
        try:
            self.allowed()
        except InvalidInput:  # That is an error only if the model writes the token.
            return False
        return True

    def keep_first(self) -> None:
        """From here on, only the first grammar that still fits applies."""
        del self._matchers[1:]


def _refusal(complaint: str) -> InvalidInput:
    for pattern, reason in _REASONS.items():
        if found := re.search(pattern, complaint):
            return cannot_enforce(found.expand(reason))
    return cannot_enforce(re.sub(r"^at \d+\(\d+\): ", "", complaint.splitlines()[0])[:300])

"""Generation held to a JSON schema, by llguidance."""

import copy
import json
import re
from typing import Any

import numpy as np

from loramux.errors import InvalidInput
from loramux.tasks.schemas import cannot_enforce, enforceable
from loramux.tasks.work import TaskModel
from loramux.text import sandbox

# Unbounded white space lets a weak model pad for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT: Any = {"lenient": False, "coerce_one_of": False}  # whatever a schema's `x-guidance` says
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


class JsonGrammar:
    def __init__(self, schema: dict[str, Any], model: TaskModel) -> None:
        from llguidance import LLMatcher  # Only constrained generation needs it.

        if not model.vocabulary.end_ids:
            raise InvalidInput("This model has no end token, so it cannot be held to a JSON schema.")
        try:
            grammar = LLMatcher.grammar_from_json_schema(
                json.dumps(enforceable(schema)),
                _LAYOUT,
                overrides=_STRICT,
            )
            # A schema of a few bytes can take minutes to compile, and here that could not be stopped.
            complaint = sandbox.run(_COMPILE_SECONDS, "try_grammar", grammar)
        except (ValueError, TypeError) as error:
            complaint = str(error)
        except sandbox.Failed as reason:
            raise cannot_enforce(f"it is too complex. When it was compiled, {reason}.") from None
        if complaint:
            raise _refusal(complaint)
        self._matcher = LLMatcher(model.vocabulary.grammar_tokenizer, grammar, log_level=0)
        self._mask: np.ndarray | None = None
        self.allowed()

    def fork(self) -> "JsonGrammar":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def allowed(self) -> np.ndarray:
        """As `Line.allowed`. The first call after a token takes up to tens of milliseconds."""
        if self._mask is None:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if self._matcher.is_error():
                raise _refusal(self._matcher.get_error())
            self._mask = mask
        return self._mask

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._mask = None


def _refusal(complaint: str) -> InvalidInput:
    for pattern, reason in _REASONS.items():
        if found := re.search(pattern, complaint):
            return cannot_enforce(found.expand(reason))
    return cannot_enforce(complaint.splitlines()[0][:300])

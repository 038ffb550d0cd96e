"""Generation held to a JSON schema, by llguidance."""

import copy
from typing import Any

import numpy as np

from loramux.errors import InvalidInput
from loramux.tasks.work import Model

# Unbounded white space lets a weak model pad for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonGrammar:
    def __init__(self, schema: dict[str, Any], model: Model) -> None:
        from llguidance import LLMatcher  # Only constrained generation needs it.

        if not model.vocabulary.end_ids:
            raise InvalidInput("This model has no end token, so it cannot be held to a JSON schema.")
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT)
            self._matcher = LLMatcher(model.vocabulary.grammar_tokenizer, grammar, log_level=0)
        except (ValueError, TypeError) as error:
            raise InvalidInput(f"The JSON schema cannot be enforced: {str(error)[:300]}") from None
        self._advance()

    def fork(self) -> "JsonGrammar":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def allowed(self) -> np.ndarray:
        """As `Line.allowed`."""
        return self._mask

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._advance()

    def _advance(self) -> None:
        self._mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0][:300]
            raise InvalidInput(f"The JSON schema cannot be enforced: {reason}")

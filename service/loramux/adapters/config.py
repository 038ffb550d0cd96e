"""adapter_config.json, whose every setting is either understood, known to be harmless, or refused."""

import math
import time
from collections.abc import Collection
from typing import Any

import regex

from loramux.errors import InvalidAdapter

# These describe the file or its training. The tensors say which layers were trained.
_HARMLESS = frozenset(
    {
        "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "exclude_modules",
        "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "modules_to_save",
        "peft_type", "peft_version", "revision", "runtime_config", "target_modules", "task_type",
        "trainable_token_indices",
    }
)  # fmt: skip
_MAX_PATTERN_CHARACTERS = 500
_PATTERN_SECONDS = 2.0  # of this thread's time, for all of an adapter's patterns together


class AdapterConfig:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._pattern_seconds = _PATTERN_SECONDS
        self._patterns: dict[str, regex.Pattern[str]] = {}

    def refuse_unknown(self, understood: Collection[str]) -> None:
        for name, value in self.settings.items():
            if value and name not in _HARMLESS and name not in understood:
                raise InvalidAdapter(
                    f"The setting `{name}` in adapter_config.json is not supported, and may change the "
                    "answers. If you know that it does not, remove it."
                )

    def get(self, name: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        """Null is the same as absent."""
        value = self.settings.get(name)
        if value is None:
            return default
        if not isinstance(value, kind):
            raise InvalidAdapter(f"`{name}` in adapter_config.json cannot be {str(value)[:80]!r}.")
        return value

    def names(self, name: str) -> list[str]:
        return [item for item in self.get(name, (list, str), []) if isinstance(item, str)]

    def number(self, name: str, default: float) -> float:
        return _number(name, self.get(name, (int, float), default))

    def number_for(self, layer: str, patterns: str, name: str, default: float) -> float:
        """As PEFT has it: the value of the first pattern that matches the end of the layer's name."""
        for pattern, value in self.get(patterns, dict, {}).items():
            if self.matches(f"(.*\\.)?({pattern})", layer):
                return _number(patterns, value)
        return self.number(name, default)

    def matches(self, pattern: str, layer: str) -> bool:
        """A tenant's regular expression, so its size and its time are bounded."""
        started = time.thread_time()
        try:
            if pattern not in self._patterns:
                # Counted repeats are unrolled when compiled, and nested ones multiply.
                repeats = math.prod(int(count) + 1 for count in regex.findall(r"\{,?(\d+)", pattern[:1000]))
                if len(pattern) > _MAX_PATTERN_CHARACTERS or repeats > 1000:
                    raise TimeoutError
                self._patterns[pattern] = regex.compile(pattern, cache_pattern=False)
            if self._pattern_seconds <= 0:
                raise TimeoutError
            return bool(
                self._patterns[pattern].fullmatch(layer, timeout=self._pattern_seconds, concurrent=True)
            )
        except (regex.error, RecursionError, ValueError) as error:
            raise InvalidAdapter(
                f"The pattern {pattern[:80]!r} in adapter_config.json is invalid: {error}"
            ) from None
        except TimeoutError:
            raise InvalidAdapter(
                f"The pattern {pattern[:80]!r} in adapter_config.json takes too long to match."
            ) from None
        finally:
            self._pattern_seconds -= time.thread_time() - started


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise InvalidAdapter(
            f"`{name}` in adapter_config.json must be a finite number, not {str(value)[:80]!r}."
        )
    return float(value)

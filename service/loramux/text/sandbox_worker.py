"""The sandbox's child process. It answers a JSON line at a time, in bounded memory.

Run as a script. It imports nothing of the package, so that it starts quickly and stays small.
"""

import datetime
import functools
import json
import re
import resource
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_BYTES = 512 << 20
MAX_CHARACTERS = 4 << 20


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(64)
def _template(source: str) -> Template:
    # The settings and helpers that transformers gives a template.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda f: datetime.datetime.now().strftime(f)
    )
    # `generation` blocks only mark the text to train on.
    return environment.from_string(
        re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    )


def render(source: str, variables: dict[str, Any]) -> str:
    return _template(source).render(variables)


def try_grammar(grammar: str) -> str:
    """Compiles it for a vocabulary of single bytes, and gives llguidance's complaint, if any."""
    import llguidance

    return llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0).get_error()[:1000]


@functools.cache
def _byte_tokenizer() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")


FUNCTIONS: dict[str, Callable[..., str]] = {"render": render, "try_grammar": try_grammar}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            answer = {"text": FUNCTIONS[function](*arguments)}
            if len(answer["text"]) > MAX_CHARACTERS:
                answer = {"error": f"it wrote more than {MAX_CHARACTERS} characters"}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

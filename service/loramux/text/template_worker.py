"""Renders tenants' chat templates, a JSON line at a time, in a process of bounded memory.

Run as a script. It imports nothing of the package, so that it starts quickly and stays small.
"""

import datetime
import json
import re
import resource
import sys
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_BYTES = 512 << 20
MAX_CHARACTERS = 4 << 20


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # The settings and helpers that transformers gives a template.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda f: datetime.datetime.now().strftime(f)
    )
    templates: dict[str, Any] = {}
    print("ready", flush=True)
    for line in sys.stdin:
        source, variables = json.loads(line)
        try:
            if source not in templates:
                if len(templates) >= 64:
                    templates.clear()
                # `generation` blocks only mark the text to train on.
                plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
                templates[source] = environment.from_string(plain)
            answer = {"text": templates[source].render(variables)}
            if len(answer["text"]) > MAX_CHARACTERS:
                answer = {"error": f"it wrote more than {MAX_CHARACTERS} characters"}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

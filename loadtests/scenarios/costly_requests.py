"""One tenant sends requests that are small or few but costly, and another sends ordinary ones."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

from loadtests import arrivals
from loadtests.bench import Bench
from loadtests.http_client import HttpError, encode_post
from loadtests.results import Results, Row, Target, compare
from loadtests.scenarios.base import Scenario
from loadtests.scenarios.fairness import FLOODS, SETTLE_SECONDS
from loadtests.stats import Sample
from loadtests.systems.loramux import Tenant

IN_FLIGHT = 16
RETRY_SECONDS = 0.1  # after an error, so that this is not a flood of refusals too
LOOPING_TEMPLATE = (
    b"{% if messages[0].content != 'Hello' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    b"{% endfor %}{% endfor %}{% endif %}Hello"
)
LONGEST_TEXT = ("The quick brown fox jumps over the lazy dog. " * 23_000)[:1_000_000]


class Costly(NamedTuple):
    task: str  # of the quiet tenant, on the same base
    path: str
    body: dict[str, Any]
    headers: dict[str, str] = {}  # noqa: RUF012


def _writing(**parameters: Any) -> Costly:
    body = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 16} | parameters}
    return Costly("generation", "/v1/models/decoder/text-generation", body)


def _held_to(schema: dict[str, Any], **parameters: Any) -> Costly:
    return _writing(grammar={"type": "json", "value": schema}, **parameters)


def _optional_properties(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{n}": {"enum": ["a", "b"]} for n in range(count)}}


_CHAT = {"model": "looping", "messages": [{"role": "user", "content": "Hi"}]}
_STRINGS = [
    {"properties": {"a": {"type": "string", "maxLength": 5 + n}}, "required": ["a"]} for n in range(500)
]
COSTLY = {
    "looping templates": Costly("generation", "/v1/chat/completions", _CHAT),
    "looping templates, with a deadline of 0.3 s": Costly(
        "generation", "/v1/chat/completions", _CHAT, {"X-Request-Timeout": "0.3"}
    ),
    "schemas past the limit": _held_to(_optional_properties(5000)),
    "the largest schemas": _held_to({"type": "array", "prefixItems": [_optional_properties(499)] * 8}),
    "schemas that are slow to compile": _held_to({"type": "integer", "multipleOf": 9_999_991}),
    "schemas that are slow at each token": _held_to(
        {"type": "object", "anyOf": _STRINGS}, num_return_sequences=4
    ),
    "the longest logit_bias": _writing(logit_bias={str(id): 1 for id in range(1024)}, num_return_sequences=8),
    "the longest texts": Costly(
        "classification",
        "/v1/models/bert/feature-extraction",
        {"inputs": [LONGEST_TEXT] * 7, "truncate": True},
    ),
    "the largest answers": Costly(
        "classification", "/v1/models/bert/attention", {"inputs": ["a " * 254] * 25}
    ),
}


async def _send_costly(tenant: Tenant, costly: Costly, seconds: float) -> None:
    request = encode_post(costly.path, costly.body, tenant.headers | costly.headers)

    async def send(_: Sample) -> None:
        try:
            await tenant.server.http.send(request)
        except (HttpError, arrivals.Refused):
            await asyncio.sleep(RETRY_SECONDS)

    await arrivals.closed_loop(send, IN_FLIGHT, seconds)


async def measure(bench: Bench, tenant: Tenant) -> None:
    quiet_tenant, seconds = tenant.server.tenant("quiet"), bench.options.seconds
    tenant.upload(
        "looping",
        "decoder",
        lambda: bench.materials.writers.files(0) | {"chat_template.jinja": LOOPING_TEMPLATE},
    )
    for task, case in FLOODS.items():
        flood = await bench.ready(tenant, case)
        quiet = await bench.ready(quiet_tenant, replace(case, in_flight=1))
        bench.record(f"costly/{task}/idle", tenant, [await quiet.run(seconds / 2)], quiet.case)
        for name in ["flood", *(name for name, costly in COSTLY.items() if costly.task == task)]:
            load = asyncio.create_task(
                _send_costly(tenant, COSTLY[name], arrivals.PATIENCE_SECONDS)
                if name in COSTLY
                else arrivals.closed_loop(flood.send, case.in_flight, arrivals.PATIENCE_SECONDS)
            )
            await asyncio.sleep(SETTLE_SECONDS)
            run = await quiet.run(seconds)
            load.cancel()  # Its callers leave, which must end their work before the next kind begins.
            with contextlib.suppress(asyncio.CancelledError):
                await load
            quiet.judge()
            bench.record(f"costly/{task}/{name}", tenant, [run], quiet.case)


def rows(results: Results) -> list[Row]:
    return [
        compare(
            f"A quiet tenant's median {costly.task}, while another sends {name}",
            "no errors, no worse than under an ordinary flood",
            Target("at most", 1),
            "ms",
            results.find(f"costly/{costly.task}/{name}"),
            results.find(f"costly/{costly.task}/flood"),
        )
        for name, costly in COSTLY.items()
    ]


FAIRNESS = Scenario(
    name="fairness",
    about="a quiet tenant's latency while another sends slow templates, large schemas and the longest texts",
    measure=measure,
    rows=rows,
    bases=("bert", "decoder"),
)

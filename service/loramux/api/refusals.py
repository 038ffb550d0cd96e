"""The 429 that a task route would give a request, made and counted from its bytes, without ASGI."""

import re
from dataclasses import dataclass, field

import orjson

from loramux.api.request_ids import choose_request_id
from loramux.api.rest.failures import error_body
from loramux.api.statuses import RETRY_AFTER_SECONDS
from loramux.api.tasks import find_tasks
from loramux.api.whole_post import WholePostParser
from loramux.errors import LoramuxError
from loramux.gateway.core import Gateway
from loramux.gateway.types import Caller

_REFUSAL = (
    b"content-type: application/json\r\ncontent-length: %d\r\nretry-after: %d\r\n"
    b"x-request-id: %b\r\nx-content-type-options: nosniff\r\n\r\n%b"
)


@dataclass(slots=True)
class Verdict:
    """That a key has no room. It holds until the event loop turns."""

    caller: Caller
    error: LoramuxError
    body: bytes
    request_ids: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # by model and task


class Refusals:
    """Each run of `make` is followed by `count`, before the event loop turns."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        tasks = "|".join(re.escape(task.name) for task in find_tasks())
        self._task_path = re.compile(rf"/v1/models/([\w.@-]+)/({tasks})", re.ASCII)  # no escapes, no query
        self._parser = WholePostParser()
        self._verdicts: dict[bytes, Verdict] = {}  # by `Authorization`

    def judge(self, authorization: bytes) -> Verdict | None:
        try:
            caller = self._gateway.identify(authorization.decode("latin-1"))
            error = self._gateway.refusal(caller)
        except LoramuxError:
            return None
        return Verdict(caller, error, orjson.dumps(error_body(error, "rest"))) if error else None

    def make(self, request: bytes) -> tuple[bytes, bytes] | None:
        """The request's `Authorization`, and the refusal's own headers and body. None leaves it to the route."""
        url, headers = self._parser.parse(request) or (b"", {})
        path = self._task_path.fullmatch(url.decode("latin-1"))
        if path is None or b"sec-fetch-site" in headers:
            return None
        authorization = headers.get(b"authorization", b"")
        verdict = self._verdicts.get(authorization) or self.judge(authorization)
        if verdict is None:
            return None
        self._verdicts[authorization] = verdict
        request_id = choose_request_id(headers.get(b"x-request-id", b"").decode("latin-1"))
        verdict.request_ids.setdefault((path[1], path[2]), []).append(request_id)
        body = verdict.body
        return authorization, _REFUSAL % (len(body), RETRY_AFTER_SECONDS, request_id.encode(), body)

    def count(self) -> dict[bytes, Caller]:
        """Counts and logs the refusals made, and says who was refused, by `Authorization`."""
        verdicts, self._verdicts = self._verdicts, {}
        for verdict in verdicts.values():
            for (model, task), ids in verdict.request_ids.items():
                self._gateway.count_refusals(
                    verdict.caller, verdict.error, protocol="rest", task=task, model=model, request_ids=ids
                )
        return {authorization: verdict.caller for authorization, verdict in verdicts.items()}

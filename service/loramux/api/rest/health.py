"""Probes, which need no key."""

from typing import Literal

from fastapi import Response

from loramux.api.resources import Resource
from loramux.api.rest.routing import ApiRequest, create_router
from loramux.api.statuses import RETRY_AFTER_SECONDS
from loramux.gateway.types import BaseState

ROUTER = create_router(scope=None)


class Liveness(Resource):
    alive: bool


class Readiness(Resource):
    ready: bool
    bases: dict[str, BaseState]
    store: Literal["ok", "stale", "unavailable"]
    """`stale`: unreachable, while known keys and adapters go on serving."""
    draining: bool


@ROUTER.get("/healthz")
async def check_alive() -> Liveness:
    """Answer as long as the gateway runs."""
    return Liveness(alive=True)


@ROUTER.get(
    "/health", name="check_health", responses={503: {"model": Readiness}}
)  # which load generators probe
@ROUTER.get("/readyz", responses={503: {"model": Readiness}})
async def check_ready(request: ApiRequest, response: Response) -> Readiness:
    """Give 200 once every base has loaded, and from then on while any base can answer."""
    readiness = await request.gateway.readiness()
    if not readiness.ready:
        response.status_code, response.headers["retry-after"] = 503, str(RETRY_AFTER_SECONDS)
    return Readiness.model_validate(readiness)

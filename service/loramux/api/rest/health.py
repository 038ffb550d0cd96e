"""Probes, which need no key."""

from typing import Literal

from loramux.api.resources import Resource
from loramux.api.rest.endpoints import Endpoints
from loramux.api.rest.exchange import Exchange
from loramux.api.statuses import RETRY_AFTER_SECONDS
from loramux.gateway.types import BaseState

ENDPOINTS = Endpoints(scope=None)


class Liveness(Resource):
    alive: bool


class Readiness(Resource):
    ready: bool
    bases: dict[str, BaseState]
    store: Literal["ok", "stale", "unavailable"]
    """`stale`: unreachable, while known keys and adapters go on serving."""
    draining: bool


@ENDPOINTS.route("GET", "/healthz", responses={200: Liveness})
async def check_alive(exchange: Exchange) -> None:
    """Answer as long as the gateway runs."""
    await exchange.reply({"alive": True})


@ENDPOINTS.route("GET", "/readyz", responses={200: Readiness, 503: Readiness})
async def check_ready(exchange: Exchange) -> None:
    """Give 200 once every base has loaded, and from then on while any base can answer."""
    readiness = await exchange.gateway.readiness()
    if readiness.ready:
        await exchange.reply(Readiness.show(readiness))
    else:
        await exchange.reply(Readiness.show(readiness), 503, {"retry-after": str(RETRY_AFTER_SECONDS)})


@ENDPOINTS.route("GET", "/health", responses={200: Readiness, 503: Readiness})
async def check_health(exchange: Exchange) -> None:
    """The same as /readyz, under the name that load generators probe."""
    await check_ready(exchange)

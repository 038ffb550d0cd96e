"""gRPC's standard health service, answering as /readyz does. It needs no key."""

import asyncio
from collections.abc import AsyncIterator, Iterable

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from loramux.gateway.gateway import Gateway

_WATCH_SECONDS = 0.5


class Health(health_pb2_grpc.HealthServicer):
    def __init__(self, gateway: Gateway, services: Iterable[str]) -> None:
        self._gateway = gateway
        self._services = {"", *services}

    async def Check(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext
    ) -> HealthCheckResponse:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return await self._status(request.service)

    async def Watch(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[HealthCheckResponse]:
        sent = None
        while True:
            draining = self._gateway.draining
            if (status := await self._status(request.service)) != sent:
                yield (sent := status)
            if draining:
                return  # an endless call would hold up the shutdown
            await asyncio.sleep(_WATCH_SECONDS)

    async def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        ready = (await self._gateway.readiness()).ready
        return HealthCheckResponse(
            status=HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING
        )

"""Gathers the services into one gRPC server."""

from collections.abc import Iterable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from loramux.api.rpc import account, adapters, inference, open_inference, tenants
from loramux.api.rpc.health import Health
from loramux.gateway.gateway import Gateway

_SERVICES = (inference.SERVICE, adapters.SERVICE, tenants.SERVICE, account.SERVICE, open_inference.SERVICE)


async def create_server(gateway: Gateway, options: Iterable[tuple[str, Any]] = ()) -> grpc.aio.Server:
    """The server, with no port bound. `options` are gRPC's channel arguments, and beat the ones set here."""
    stall_milliseconds = int(gateway.limits.client_stall_seconds * 1000)
    defaults = {
        "grpc.max_receive_message_length": gateway.limits.max_body_bytes,
        "grpc.server_handshake_timeout_ms": stall_milliseconds,
        # Finds clients that vanished without closing, and lets clients do the same.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.http2.min_ping_interval_without_data_ms": 5000,
        "grpc.keepalive_permit_without_calls": 1,
    }
    server = grpc.aio.server(options=list((defaults | dict(options)).items()))
    for service in _SERVICES:
        service.add_to(server, gateway)
    names = [service.name for service in _SERVICES]
    health_pb2_grpc.add_HealthServicer_to_server(Health(gateway, names), server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server

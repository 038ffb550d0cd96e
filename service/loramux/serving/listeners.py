"""A gateway's three ports. They are its own, not Serve's proxy, which costs ten times as much a request."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import grpc
import uvicorn
from starlette.types import ASGIApp

from loramux.api.connections import server_config
from loramux.api.rest import create_app
from loramux.api.rpc import create_server
from loramux.errors import StartupError
from loramux.gateway.gateway import Gateway
from loramux.serving import sockets
from loramux.serving.scraping import create_metrics_app

_GRACE_SECONDS = 2  # to send the errors of requests that the drain ends


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to Ray.


class Listeners:
    def __init__(self, gateway: Gateway, share_ports: bool) -> None:
        self._gateway = gateway
        self._config = gateway.config
        self._share_ports = share_ports
        self._tasks: list[asyncio.Task[Any]] = []

    async def start(self) -> None:
        config = self._config
        metrics_app = create_metrics_app(config, self._gateway.metrics)
        # Bound here, because uvicorn answers a failed bind by exiting its task, which nobody would see.
        api = sockets.listen(config.host, config.http_port, "http_port", self._share_ports)
        metrics = sockets.listen(config.host, config.metrics_port, "metrics_port", self._share_ports)
        tls: dict[str, Any] = {}
        if config.tls is not None:
            sockets.tls_context(config.tls)
            tls = {"ssl_certfile": config.tls.certificate, "ssl_keyfile": config.tls.key}
        self._grpc = await self._start_grpc()
        self._api = self._start_http(create_app(self._gateway), api, **tls)
        self._metrics = self._start_http(metrics_app, metrics)
        while not (self._api.started and self._metrics.started):
            self.check_health()
            await asyncio.sleep(0.01)

    def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                raise RuntimeError("A listener has stopped.") from task.exception()

    async def drain(self) -> None:
        """Take no new connections, wait for requests under way, then fail any that remain and close."""
        seconds = self._config.drain_seconds
        self._gateway.draining = self._api.should_exit = True
        api_task, metrics_task = self._tasks
        closing = [api_task, asyncio.create_task(self._grpc.stop(seconds + _GRACE_SECONDS))]
        await asyncio.wait(closing, timeout=seconds)
        self._metrics.should_exit = True
        await self._gateway.close()
        await asyncio.wait([*closing, metrics_task], timeout=_GRACE_SECONDS)

    def _start_http(self, app: ASGIApp, listener: socket.socket, **settings: Any) -> uvicorn.Server:
        server = _HttpServer(server_config(app, self._config.limits.client_stall_seconds, **settings))
        self._tasks.append(asyncio.create_task(server.serve([listener])))
        return server

    async def _start_grpc(self) -> grpc.aio.Server:
        config = self._config
        server = await create_server(self._gateway, [("grpc.so_reuseport", int(self._share_ports))])
        address = sockets.address(config.host, config.grpc_port)
        try:
            with sockets.keeping_off_ipv6(config.host, config.grpc_port):
                if config.tls is None:
                    server.add_insecure_port(address)
                else:
                    pair = (config.tls.key.read_bytes(), config.tls.certificate.read_bytes())
                    server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise StartupError(f"Cannot listen for gRPC on {address}. Is the port in use?") from None
        await server.start()
        return server

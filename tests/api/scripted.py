"""The protocols in front of a scripted gateway, for what a real one cannot be made to do on demand."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import uvicorn

from loramux.api.connections import server_config
from loramux.api.rest import create_app
from loramux.api.rpc import create_server
from loramux.config import RequestLimits
from loramux.errors import InvalidAdapter
from loramux.gateway.types import Answer, Caller, InferenceRequest, Readiness
from loramux.jobs import Delta, Token
from loramux.store.records import Limits, Tenant

STALL_SECONDS = 1.0
MAX_ADAPTER_BYTES = 4 << 20


class ScriptedGateway:
    """Fails with `error`. Without one, `infer` never answers and a stream never ends."""

    def __init__(self, folder: Path) -> None:
        self.limits = RequestLimits(client_stall_seconds=STALL_SECONDS, max_adapter_bytes=MAX_ADAPTER_BYTES)
        self.adapters = SimpleNamespace(upload=self._upload)
        self.inference = self
        self.draining = False
        self.http_port = self.grpc_port = 0
        self.folder = folder
        self.reset()

    def reset(self) -> None:
        self.error: Exception | None = None
        self.token_text = "word"
        self.ready = True
        self.requests: list[InferenceRequest] = []
        self.running = 0
        self.commits = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.http_port}"

    def authenticate(self, authorization: str | None) -> Caller:
        return Caller(Tenant("id", "default", Limits(), datetime.now(UTC)), ("infer", "manage"), "anonymous")

    def count_refusal(self, *args: object, **kwargs: object) -> None:
        pass

    async def readiness(self) -> Readiness:
        return Readiness(self.ready, {"bert": "ready" if self.ready else "loading"}, "ok", False)

    async def infer(self, caller: Caller, request: InferenceRequest) -> Answer:
        self.requests.append(request)
        with self._counted():
            if self.error is None:
                await asyncio.Future()
            raise self.error

    @contextlib.asynccontextmanager
    async def stream(self, caller: Caller, request: InferenceRequest) -> AsyncIterator["ScriptedGateway"]:
        self.requests.append(request)
        self.model = request.model
        with self._counted():
            yield self

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while True:
            yield [Delta("job", 0, Token(1, self.token_text, -1.0))]
            if self.error is not None:
                raise self.error
            await asyncio.sleep(0.001)

    @contextlib.asynccontextmanager
    async def _upload(self, *args: object) -> AsyncIterator[SimpleNamespace]:
        async def commit(*args: object) -> None:
            self.commits += 1
            raise InvalidAdapter("Committed.")

        folder = self.folder / str(len(list(self.folder.iterdir())))
        folder.mkdir()
        with self._counted():
            yield SimpleNamespace(folder=folder, commit=commit)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1


@contextlib.contextmanager
def serve_scripted(folder: Path) -> Iterator[ScriptedGateway]:
    gateway = ScriptedGateway(folder)
    config = server_config(create_app(gateway), STALL_SECONDS)
    config.timeout_keep_alive = 2 * STALL_SECONDS
    http_server = uvicorn.Server(config)
    listener = socket.create_server(("127.0.0.1", 0))
    gateway.http_port = listener.getsockname()[1]
    started = threading.Event()

    async def serve() -> None:
        rpc_server = await create_server(gateway)
        gateway.grpc_port = rpc_server.add_insecure_port("127.0.0.1:0")
        await rpc_server.start()
        started.set()
        await http_server.serve([listener])
        await rpc_server.stop(0)

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    assert started.wait(30)
    try:
        yield gateway
    finally:
        http_server.should_exit = http_server.force_exit = True
        thread.join(30)

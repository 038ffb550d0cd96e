"""The client of the stock Ray Serve peer, which `ray_serve_app` runs."""

import asyncio
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial

from loadtests.adapters import Classifiers, checkpoint
from loadtests.hardware import physical_cores
from loadtests.http_client import HttpClient, encode_post
from loadtests.options import Options
from loadtests.processes import ServerProcess, free_ports
from loadtests.systems.base import Classifier, Protocol, System
from loramux.serving import private_ray

# Ray's own advice for throughput. Serve reads these as it is imported.
ENVIRONMENT = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",  # it would bypass the router, which finds a model's replica
}
REPORT_SECONDS = 0.15  # for the router to hear of a model that a replica has loaded


class RayServe(System):
    name = "ray-serve"

    def __init__(self, process: ServerProcess, http: HttpClient) -> None:
        self.process, self.http = process, http
        self._placed: set[str] = set()

    async def classifier(self, family: Classifiers, adapters: int, protocol: Protocol) -> Classifier:
        names = [family.folder(index).name for index in range(adapters)]

        def request(adapter: int, text: str) -> bytes:
            return encode_post("/", {"inputs": text}, {"serve_multiplexed_model_id": names[adapter]})

        # A model stays on the replica that had the fewest when it was first asked for. Asked for together, most
        # can land on one replica, and leave the other cores idle.
        for adapter, name in enumerate(names):
            if name not in self._placed:
                await self._classify(request(adapter, "a"))
                await asyncio.sleep(REPORT_SECONDS)
                self._placed.add(name)
        return lambda adapter, text: partial(self._classify, request(adapter, text))

    async def _classify(self, request: bytes) -> str:
        return (await self.http.send(request)).json()["label"]


@asynccontextmanager
async def start(options: Options, family: Classifiers) -> AsyncIterator[RayServe]:
    [port] = free_ports(1)
    arguments = (port, physical_cores(), checkpoint(family.model), family.folder(0))
    with ExitStack() as stack:
        home = private_ray.make_folder()
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        process = ServerProcess(
            [sys.executable, "-m", "loadtests.systems.ray_serve_app", *arguments],
            options.work_folder("logs") / "ray-serve.log",
            private_ray.environment(home) | ENVIRONMENT,
        )
        stack.callback(process.stop)
        await process.wait_until_ready(port, "/ready")
        yield RayServe(process, stack.enter_context(closing(HttpClient(port))))

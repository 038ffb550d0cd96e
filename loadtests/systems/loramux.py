"""A real `loramux serve`, and its tenants, reached only through the public API."""

import os
import secrets
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from loadtests.adapters import AdapterFamily, Classifiers, Writers
from loadtests.arrivals import Refused
from loadtests.http_client import LOOPBACK, HttpClient, Response, encode_post
from loadtests.options import Options
from loadtests.processes import ServerProcess, free_ports
from loadtests.systems.base import Classifier, Prompt, Protocol, System, Writer
from loramux.v1 import inference_pb2

MAX_PAGES = 1000
IDLE_ENGINE = "loadtests.systems.idle_engine:IdleEngine"


def parsed(response: httpx.Response) -> Any:
    if not response.is_success:
        raise RuntimeError(f"{response.request.method} {response.url.path}: {response.text[:300]}")
    return response.json()


class Server:
    """Its data folder outlives the run, so each adapter is uploaded once."""

    process: ServerProcess

    def __init__(self, options: Options, name: str, bases: dict[str, dict[str, Any]], idle: bool) -> None:
        self.http_port, grpc_port, self.metrics_port = free_ports(3)
        self.admin_key = secrets.token_urlsafe()
        self.log = options.work_folder("logs") / f"loramux-{name}.log"
        config = {
            "bases": {base: {"quantization": options.quantization} | given for base, given in bases.items()},
            "host": LOOPBACK,
            "http_port": self.http_port,
            "grpc_port": grpc_port,
            "metrics_port": self.metrics_port,
            "data_dir": str(options.work_folder("idle-data" if idle else "data")),
        }
        config_file = options.work_folder("configs") / f"{name}.yaml"
        config_file.write_text(yaml.safe_dump(config))
        engine = ["--engine", IDLE_ENGINE] if idle else []
        self.command = [sys.executable, "-m", "loramux", "serve", "--config", config_file, *engine]
        self.http = HttpClient(self.http_port)
        self.control = httpx.Client(
            base_url=f"http://{LOOPBACK}:{self.http_port}", timeout=120, trust_env=False
        )
        self.channel = grpc.aio.insecure_channel(f"{LOOPBACK}:{grpc_port}", [("grpc.enable_http_proxy", 0)])
        self.uploads = 0  # since it started

    async def launch(self) -> None:
        self.uploads = 0
        # The user's own LORAMUX_* settings would change what is measured, or point at a real store.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LORAMUX_")}
        self.process = ServerProcess(
            self.command, self.log, inherited | {"LORAMUX_ADMIN_KEY": self.admin_key}
        )
        await self.process.wait_until_ready(self.http_port, "/readyz")

    async def restart(self) -> None:
        self.process.stop()
        await self.launch()

    def tenant(self, name: str, weight: float = 1) -> "Tenant":
        admin = {"Authorization": f"Bearer {self.admin_key}"}
        made = self.control.post(
            "/v1/tenants", json={"name": name, "limits": {"weight": weight}}, headers=admin
        )
        if made.status_code == 409:
            scopes = {"scopes": ["infer", "manage"]}
            made = self.control.post(f"/v1/tenants/{name}/keys", json=scopes, headers=admin)
        return Tenant(self, parsed(made)["key"])

    def gauge(self, name: str, base: str) -> float:
        text = self.control.get(f"http://{LOOPBACK}:{self.metrics_port}/metrics").text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        values = [sample.value for sample in samples if sample.name == name and sample.labels["base"] == base]
        if not values:
            raise RuntimeError(f"The server has no {name} for {base}.")
        return sum(values)


class Tenant(System):
    name = "loramux"

    def __init__(self, server: Server, key: str) -> None:
        self.server = server
        self.headers = {"authorization": f"Bearer {key}"}
        self.metadata = tuple(self.headers.items())
        self.classify_rpc = server.channel.unary_unary(
            "/loramux.v1.InferenceService/Classify",
            response_deserializer=inference_pb2.ClassifyResponse.FromString,
        )
        self.adapters = self._list_adapters()

    @property
    def process(self) -> ServerProcess:  # type: ignore[override]
        return self.server.process

    def get(self, path: str, **query: str) -> Any:
        return parsed(self.server.control.get(path, params=query, headers=self.headers))

    async def post(self, path: str, body: Any) -> Response:
        return await self.server.http.send(encode_post(path, body, self.headers))

    def upload(self, name: str, base: str, files: Callable[[], dict[str, bytes]]) -> None:
        if name not in self.adapters:
            parts = [("files", item) for item in files().items()]
            path = f"/v1/adapters/{name}/versions?base={base}"
            parsed(self.server.control.post(path, files=parts, headers=self.headers))
            self.adapters.add(name)
            self.server.uploads += 1

    def upload_family(self, family: AdapterFamily, adapters: int) -> None:
        for index in range(adapters):
            self.upload(family.name(index), family.base, partial(family.files, index))

    async def classifier(self, family: Classifiers, adapters: int, protocol: Protocol) -> Classifier:
        self.upload_family(family, adapters)
        encode = self._encode_rest if protocol == "rest" else self._encode_grpc
        send = self._classify_rest if protocol == "rest" else self._classify_grpc
        return lambda adapter, text: partial(send, encode(family.name(adapter), text))

    async def writer(self, family: Writers, adapters: int) -> Writer:
        self.upload_family(family, adapters)

        async def write(prompt: Prompt) -> list[tuple[float, int]]:
            parameters = {"max_new_tokens": prompt.new_tokens, "ignore_eos": True}
            body = {"inputs": prompt.text, "parameters": parameters, "stream": True}
            response = await self.post(f"/v1/models/{family.name(prompt.adapter)}/text-generation", body)
            return [(time, event["token"]["id"]) for time, event in response.events()]

        return write

    def _list_adapters(self) -> set[str]:
        names: set[str] = set()
        query = {}
        for _ in range(MAX_PAGES):
            page = self.get("/v1/adapters", **query)
            names.update(item["name"] for item in page["items"])
            if not page["next_page_token"]:
                break
            query = {"page_token": page["next_page_token"]}
        return names

    def _encode_rest(self, model: str, text: str) -> bytes:
        body = {"inputs": text, "parameters": {"top_k": 1}}
        return encode_post(f"/v1/models/{model}/text-classification", body, self.headers)

    def _encode_grpc(self, model: str, text: str) -> bytes:
        return inference_pb2.ClassifyRequest(model=model, texts=[text], top_k=1).SerializeToString()

    async def _classify_rest(self, request: bytes) -> str:
        return (await self.server.http.send(request)).json()[0][0]["label"]

    async def _classify_grpc(self, request: bytes) -> str:
        try:
            response = await self.classify_rpc(request, metadata=self.metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise Refused(error.details()) from None
            raise
        return response.results[0].labels[0].label


@asynccontextmanager
async def start(
    options: Options, name: str, bases: dict[str, dict[str, Any]], idle: bool = False
) -> AsyncIterator[Tenant]:
    server = Server(options, name, bases, idle)
    try:
        await server.launch()
        yield server.tenant("benchmark")
    finally:
        server.http.close()
        server.control.close()
        await server.channel.close()
        server.process.stop()

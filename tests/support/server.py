"""A real `loramux serve` in a subprocess, on free ports.

with Server(tmp_path, {"bases": {"bert": {"model": str(folder)}}}) as server:
    tenant = server.new_tenant()
    tenant.upload("intent", "bert", adapter_folder)
    tenant.http.post("/v1/models/intent/text-classification", json={"inputs": "Hello"})
"""

import contextlib
import json
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")

ADMIN_KEY = "test-admin-key"
ROOT = Path(__file__).parents[2]

_given_ports: set[int] = set()


def free_port() -> int:
    """One below the range that the kernel hands out, so that Ray cannot take it in the meantime."""
    while True:
        port = random.SystemRandom().randrange(20_000, 30_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _given_ports:
                _given_ports.add(port)
                return port


def wait_for(condition: Callable[[], T], seconds: float = 30, what: str = "") -> T:
    """Poll until `condition` gives something true, and return that."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"waited {seconds} s for {what or condition}"
        time.sleep(0.05)
    return value


def files_under(folder: Path) -> list[Path]:
    """Unlike `rglob`, this copes with folders that are removed meanwhile."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def living(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def kill_all(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not living(processes), what="killed processes to end")


def listening_addresses(processes: Iterable[psutil.Process]) -> set[tuple[str, int]]:
    """Their TCP listeners and unconnected UDP sockets. An IPv4 address is given as such, even on an IPv6 socket."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                if each.status == psutil.CONN_LISTEN or (each.type == socket.SOCK_DGRAM and not each.raddr):
                    found.add((each.laddr.ip.removeprefix("::ffff:"), each.laddr.port))
    return found


def replicas_among(processes: Iterable[psutil.Process], deployment: str) -> list[psutil.Process]:
    """`deployment` is "gateway" or "engine-BASE". Ray puts it in a replica's process title."""
    found = []
    for process in living(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline()).strip()
            if title.startswith("ray::ServeReplica:") and title.split(":")[-1].split(".")[0] == deployment:
                found.append(process)
    return found


@dataclass
class Tenant:
    """A tenant and a client that holds its key."""

    id: str
    name: str
    key: str
    http: httpx.Client

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"}

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For gRPC calls."""
        return (("authorization", f"Bearer {self.key}"),)

    def try_upload(self, name: str, base: str, folder: Path, **query: Any) -> httpx.Response:
        files = [("files", (path.name, path.read_bytes())) for path in folder.iterdir() if path.is_file()]
        return self.http.post(f"/v1/adapters/{name}/versions", params={"base": base, **query}, files=files)

    def upload(self, name: str, base: str, folder: Path, **query: Any) -> dict[str, Any]:
        response = self.try_upload(name, base, folder, **query)
        assert response.is_success, response.text
        return response.json()


class Endpoint:
    """One gateway's three ports, and clients for them."""

    def __init__(self, admin_key: str | None = ADMIN_KEY, certificate: Path | None = None) -> None:
        self.admin_key = admin_key
        self.http_port, self.grpc_port, self.metrics_port = free_port(), free_port(), free_port()
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.http_port}"
        self.grpc_target = f"127.0.0.1:{self.grpc_port}"
        self.metrics_url = f"http://127.0.0.1:{self.metrics_port}/metrics"
        self._trust = ssl.create_default_context(cafile=certificate) if certificate else False
        self._clients: list[httpx.Client] = []
        self.anonymous = self.client()
        self.admin = self.client(admin_key)

    def client(self, key: str | None = None) -> httpx.Client:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        client = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, verify=self._trust, trust_env=False
        )
        self._clients.append(client)
        return client

    def new_tenant(self, name: str | None = None, **limits: float) -> Tenant:
        name = name or f"tenant-{uuid.uuid4().hex[:8]}"
        response = self.admin.post("/v1/tenants", json={"name": name, "limits": limits})
        assert response.status_code == 201, response.text
        made = response.json()
        return Tenant(made["id"], name, made["key"], self.client(made["key"]))

    def is_ready(self) -> bool:
        try:
            return self.anonymous.get("/readyz", timeout=5).status_code == 200
        except httpx.TransportError:
            return False

    def samples(self) -> list[Any]:
        """Every sample of a scrape. Engines' figures are up to a second old."""
        text = self.admin.get(self.metrics_url).raise_for_status().text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of `loramux_NAME` that have these labels."""
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"loramux_{name}" and labels.items() <= sample.labels.items()
        )

    def close_clients(self) -> None:
        for client in self._clients:
            client.close()


class Server(Endpoint):
    """`config` is the settings file's content. It can be started again after it stops, on the same data."""

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        arguments: Sequence[str] = (),
        admin_key: str | None = ADMIN_KEY,
        prefix: Sequence[str] = (),
    ) -> None:
        """`arguments` are more flags for `loramux serve`; `prefix` is a command to run it under."""
        self.config = dict(config or {})
        super().__init__(admin_key, self.config.get("tls", {}).get("certificate"))
        self.folder = folder
        self.data_dir = folder / "data"
        self.env = dict(env or {})
        self.arguments = list(arguments)
        self.prefix = list(prefix)
        self.process: subprocess.Popen[bytes] | None = None
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
        finally:
            self.close_clients()

    @property
    def output(self) -> str:
        """What it has written to stdout and stderr since it was last launched."""
        return (self.folder / "output.log").read_text(errors="replace")

    @property
    def logs(self) -> list[dict[str, Any]]:
        lines = self.output.splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def write_settings(self, config: Mapping[str, Any]) -> None:
        settings = json.loads(json.dumps(config, default=str))  # Paths become strings.
        (self.folder / "loramux.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))

    def launch(self) -> subprocess.Popen[bytes]:
        """Start it without waiting for it to be ready."""
        self.write_settings(self.config)
        env = {name: value for name, value in os.environ.items() if not name.startswith("LORAMUX_")}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
        if self.admin_key:
            env["LORAMUX_ADMIN_KEY"] = self.admin_key
        command = [
            *(*self.prefix, str(Path(sys.executable).with_name("loramux")), "serve"),
            *("--config", str(self.folder / "loramux.yaml"), "--data-dir", str(self.data_dir)),
            *("--http-port", str(self.http_port), "--grpc-port", str(self.grpc_port)),
            *("--metrics-port", str(self.metrics_port), *self.arguments),
        ]
        with (self.folder / "output.log").open("wb") as output:
            self.process = subprocess.Popen(
                command,
                env=env | self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return self.process

    def start(self, seconds: float = 240) -> Self:
        process = self.launch()
        try:
            wait_for(
                lambda: "loramux is ready" in self.output or process.poll() is not None, seconds, "the server"
            )
            assert process.poll() is None, "the server exited"
        except BaseException as error:
            error.add_note(self.output)
            self.stop()
            raise
        return self

    def processes(self) -> list[psutil.Process]:
        """The launcher and everything under it."""
        if self.process is None or self.process.poll() is not None:
            return []
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def replicas(self, deployment: str) -> list[psutil.Process]:
        """The processes of "gateway" or "engine-BASE"."""
        return replicas_among(self.processes(), deployment)

    def stop(self, number: signal.Signals = signal.SIGTERM) -> int:
        """Signal it, and return its exit status. Fails if it leaves a process behind."""
        assert self.process is not None
        processes = self.processes()
        try:
            self.process.send_signal(number)
            status = self.process.wait(90)
            wait_for(
                lambda: not living(processes), 45 if number == signal.SIGKILL else 0, "every process to end"
            )
        finally:
            kill_all(processes)
        return status

    def kill(self) -> None:
        """End every process at once, as a power cut would."""
        assert self.process is not None
        kill_all(self.processes())
        self.process.wait()

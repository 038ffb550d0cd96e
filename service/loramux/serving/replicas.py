"""The two Serve deployments: a thin shell around an `EngineHost`, and one around a `Gateway`."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from loramux import logs
from loramux.config import Config, with_node_listeners
from loramux.engine_settings import EngineSettings
from loramux.errors import LoramuxError
from loramux.gateway.messages import Check, Peer
from loramux.logs import lifecycle
from loramux.serving.discovery import Discovery
from loramux.serving.gc_tuning import collect_rarely
from loramux.serving.host import Engine, EngineHost
from loramux.serving.peers import ReplicaPeer
from loramux.serving.scaling import LOAD_METRIC
from loramux.serving.workers import start_worker
from loramux.store.adapter_store import open_adapter_store
from loramux.store.catalog import open_catalog
from loramux.store.releases import Candidate

_ENGINE_NICENESS = 7  # about a fifth of a gateway's share of a core that both want
_FIND_ENGINES_SECONDS = 1.0
_KUBELET_SECONDS = 3.0  # for a readiness probe, sent every second, to see the port


class EngineReplica:
    async def __init__(self, config: Config, base: str, settings: EngineSettings, engine: str) -> None:  # type: ignore[misc]
        logs.configure(config.log_level)
        self._drain_seconds = config.drain_seconds
        self._host: EngineHost | None = None
        started = time.monotonic()
        with _reporting_failure(f"Base `{base}`"):
            self._adapter_store = open_adapter_store(config)
            tempfile.tempdir = str(
                self._adapter_store.scratch.path
            )  # So that a killed replica's files are swept too.
            starter = functools.partial(
                start_worker, ray.util.get_current_placement_group(), config.log_level
            )
            loaded = await asyncio.to_thread(self._load, config, base, settings, engine, starter)
        replica = serve.get_replica_context().replica_tag
        peer = ReplicaPeer.current()
        self._host = EngineHost(
            base, replica, loaded, self._adapter_store, peer, not config.bases[base].least_replicas
        )
        peer.expose(self._host)
        collect_rarely()
        facts = {
            name: getattr(loaded.info, name)
            for name in ("model", "quantization", "device", "weight_bytes", "shard_bytes")
        }
        seconds = round(time.monotonic() - started, 1)
        lifecycle.info("base_loaded", extra={"base": base, "pid": os.getpid(), "seconds": seconds, **facts})

    def _load(
        self, config: Config, base: str, settings: EngineSettings, engine: str, starter: Callable[..., Any]
    ) -> Engine:
        from loramux.serving.pinning import pinned_revision  # Gateways have no need of the Hub's client.

        # Ray gives one thread to a process that reserved less than a core.
        for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
            if settings.threads is not None:
                os.environ[variable] = str(settings.threads)
            elif os.environ.get(variable) == "1":
                del os.environ[variable]
        settings = dataclasses.replace(settings, revision=pinned_revision(config, base))
        # On Linux this lowers only this thread, and the engine's threads that it starts. A gateway on the same cores
        # then runs first, and still refuses a flood promptly.
        os.nice(_ENGINE_NICENESS)
        module, _, name = engine.partition(":")
        return getattr(importlib.import_module(module), name)(settings, self._adapter_store.fetch, starter)

    async def connect(self, gateway_id: str, gateway: Peer, sessions: Collection[str]) -> None:
        assert self._host is not None
        self._host.connect(gateway_id, gateway, sessions)

    async def wake(self) -> None:
        """Only its caller's wait matters."""

    async def admit(self, check: Check) -> Candidate | LoramuxError:
        """A refusal is returned: raised, it would be logged by Serve and wrapped by Ray."""
        assert self._host is not None
        try:
            return await self._host.admit(check)
        except LoramuxError as error:
            return error

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD_METRIC: self._host.take_load() if self._host else 0}

    async def check_health(self) -> None:
        assert self._host is not None
        self._host.check_health()

    async def __del__(self) -> None:
        host, self._host = self._host, None
        if host is not None:
            await host.close(self._drain_seconds)
            self._adapter_store.close()


class GatewayReplica:
    async def __init__(self, config: Config, share_ports: bool, *_engines: DeploymentHandle) -> None:  # type: ignore[misc]
        # Imported here, so that engine replicas and Serve's controller are spared the web frameworks.
        from loramux.gateway.gateway import Gateway
        from loramux.serving.listeners import Listeners

        logs.configure(config.log_level)
        self._stopping: asyncio.Task[None] | None = None
        self._started = False
        with _reporting_failure("The gateway"):
            config = with_node_listeners(config)
            self._catalog = await asyncio.to_thread(open_catalog, config)
            self._adapter_store = open_adapter_store(config)
            peer, discovery = ReplicaPeer.current(), Discovery(serve.get_replica_context().app_name)
            self._gateway = Gateway(config, self._catalog, self._adapter_store, peer)
            peer.expose(self._gateway)
            await self._gateway.start(await asyncio.to_thread(discovery.find))
            self._follower = asyncio.create_task(discovery.follow(self._gateway.set_bases))
            # A replacement takes its share of connections as soon as it listens, so it finds engines first.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._until_ready(), _FIND_ENGINES_SECONDS)
            self._listeners = Listeners(self._gateway, share_ports)
            await self._listeners.start()
        self._started = True
        self._announcer = asyncio.create_task(self._announce())
        if share_ports and "KUBERNETES_SERVICE_HOST" in os.environ:
            # KubeRay turns its Service to a new cluster once every replica has started, ready pods or not.
            await asyncio.sleep(_KUBELET_SECONDS)
        collect_rarely()

    async def drain(self) -> None:
        """Stop listening, and give the requests under way time to finish."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def check_health(self) -> None:
        if self._stopping is None:
            self._listeners.check_health()
            self._gateway.check_health()
            if self._follower.done():
                self._follower.result()

    async def __del__(self) -> None:
        if self._started:
            await self.drain()

    async def _until_ready(self) -> None:
        while not (await self._gateway.readiness()).ready:
            await asyncio.sleep(0.05)

    async def _announce(self) -> None:
        await self._until_ready()
        lifecycle.info("ready", extra={"pid": os.getpid(), "tasks": self._gateway.base_tasks()})

    async def _stop(self) -> None:
        lifecycle.info("draining")
        self._announcer.cancel()
        self._follower.cancel()
        await self._listeners.drain()
        self._catalog.close()
        self._adapter_store.close()


@contextlib.contextmanager
def _reporting_failure(subject: str) -> Iterator[None]:
    try:
        yield
    except LoramuxError as error:
        lifecycle.error("start_failed", extra={"reason": f"{subject}: {error}"})
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        lifecycle.exception("start_failed", extra={"reason": f"{subject}: {type(error).__name__}: {summary}"})
        raise

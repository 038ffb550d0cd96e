"""Real gateways, hosts and stores on one event loop, with toy engines and no Ray between them."""

import asyncio
import contextlib
import dataclasses
import time

from loramux.config import Config
from loramux.gateway.gateway import Gateway
from loramux.gateway.messages import PeerLost
from loramux.gateway.types import Caller, InferenceRequest
from loramux.parameters import ClassificationParameters, GenerationParameters
from loramux.serving.host import EngineHost
from loramux.store.adapter_store import open_adapter_store
from loramux.store.catalog import open_catalog
from loramux.store.records import Limits
from tests.gateway.toy import ToyEngine, write_adapter
from tests.support.server import files_under

ADMIN_KEY = "admin-key"
ADMIN = Caller(None, ("admin",), "admin")


async def until(condition, seconds=10):
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, "the condition never held"
        await asyncio.sleep(0.005)
    return value


class LocalPeer:
    def __init__(self):
        self.target = None
        self.dead = False
        self.open = asyncio.Event()  # Clear it to freeze calls on their way in.
        self.open.set()
        self.calls = []

    async def call(self, method, *arguments):
        await asyncio.sleep(0)
        await self.open.wait()
        if self.dead:
            raise PeerLost
        self.calls.append((method, *arguments))
        return getattr(self.target, method)(*arguments)


@dataclasses.dataclass
class Replica:
    engine: ToyEngine
    host: EngineHost
    peer: LocalPeer

    def kill(self):
        self.peer.dead = True
        self.engine.close()


class LocalFleet:
    def __init__(self):
        self.replicas = []
        self.idle = self.failed = False
        self.woken = asyncio.Event()

    async def wake(self):
        self.woken.set()

    def connect(self, gateway_id, gateway, sessions):
        for replica in self.replicas:
            if not replica.peer.dead:
                replica.host.connect(gateway_id, gateway, sessions)

    async def admit(self, check):
        for replica in self.replicas:
            if not replica.peer.dead:
                return await replica.host.admit(check)
        raise PeerLost


class Rig:
    """One base, `toy`. `gateway` and `replica` are the first of each."""

    def __init__(self, folder, **settings):
        defaults = {"bases": {"toy": {"model": "first"}}, "admin_key": ADMIN_KEY, "data_dir": folder}
        self.config = Config.model_validate(defaults | settings)
        self.fleets = {base: LocalFleet() for base in self.config.bases}
        self.peers = {}
        self._closing = contextlib.AsyncExitStack()

    async def __aenter__(self):
        [self.replica, *_] = [self.add_replica(base) for base in self.fleets]
        self.gateway = await self.add_gateway()
        return self

    async def __aexit__(self, *_):
        await self._closing.aclose()

    def add_replica(self, base="toy", model=None):
        settings = self.config.engine_settings(base)
        adapter_store, peer = open_adapter_store(self.config), LocalPeer()
        engine = ToyEngine(dataclasses.replace(settings, model=model or settings.model), adapter_store.fetch)
        peer.target = EngineHost(
            base,
            f"replica-{len(self.fleets[base].replicas)}",
            engine,
            adapter_store,
            peer,
            not self.config.bases[base].least_replicas,
        )
        self._closing.callback(adapter_store.close)
        self._closing.push_async_callback(peer.target.close, 0)
        self.fleets[base].replicas.append(Replica(engine, peer.target, peer))
        return self.fleets[base].replicas[-1]

    async def join_replica(self, **options):
        """Add a replica, and wait until the first gateway has found it."""
        replica = self.add_replica(**options)
        await until(lambda: any(call[0] == "post" for call in replica.peer.calls))
        return replica

    async def add_gateway(self):
        catalog, adapter_store, peer = open_catalog(self.config), open_adapter_store(self.config), LocalPeer()
        peer.target = gateway = Gateway(self.config, catalog, adapter_store, peer)
        self.peers[gateway] = peer
        self._closing.callback(catalog.close)
        self._closing.callback(adapter_store.close)
        self._closing.push_async_callback(gateway.close)
        await gateway.start(self.fleets)
        await until(lambda: len(gateway.base_tasks()) == len(self.fleets))
        return gateway

    async def user(self, name="acme", **limits):
        _, issued = await self.gateway.tenants.create(ADMIN, name, Limits(**limits))
        return await User.of(self.gateway, issued.secret)

    def blobs(self):
        return files_under(self.config.data_dir / "blobs")


@dataclasses.dataclass
class User:
    """A key, used on one gateway."""

    gateway: Gateway
    secret: str
    caller: Caller

    @classmethod
    async def of(cls, gateway, secret):
        return cls(gateway, secret, gateway.inference.authenticate(f"Bearer {secret}"))

    async def upload(
        self, name, word, *, base="toy", activate=None, padding=0, trained_on=None, task=None, **options
    ):
        async with self.gateway.adapters.upload(self.caller, name, base, activate, **options) as upload:
            write_adapter(upload.folder, word, padding, trained_on)
            return await upload.commit(task)

    async def blend(self, name, sources, activate=None):
        return await self.gateway.adapters.blend(self.caller, name, sources, activate)

    async def infer(self, model, text="hello", **options):
        request = InferenceRequest(model, "text-classification", [text], ClassificationParameters(), "rest")
        return await self.gateway.inference.infer(self.caller, dataclasses.replace(request, **options))

    async def ask(self, model, text="hello", **options):
        """What answered, and its word."""
        answer = await self.infer(model, text, **options)
        return answer.model, answer.results[0][0]["label"]

    def stream(self, model, tokens, **options):
        parameters = GenerationParameters(max_new_tokens=tokens)
        request = InferenceRequest(model, "text-generation", ["hello"], parameters, "rest", **options)
        return self.gateway.inference.stream(self.caller, request)

    async def adapter(self, name):
        return await self.gateway.adapters.get(self.caller, name)

    async def traffic(self, name):
        return (await self.adapter(name)).traffic

    async def route(self, name, weights, **options):
        return await self.gateway.adapters.set_traffic(self.caller, name, weights, **options)

    async def stats(self, name, version):
        return await self.gateway.adapters.stats(self.caller, name, version)

    async def history(self, name):
        return (await self.gateway.adapters.history(self.caller, name)).items

    async def verdict(self, name, version):
        async with asyncio.timeout(20):
            while (found := (await self.adapter(name)).versions[version].evaluation).state == "running":
                await asyncio.sleep(0.01)
        return found


def metric(gateway, name, **labels):
    return sum(
        sample.value
        for sample in samples(gateway)
        if sample.name == f"loramux_{name}" and labels.items() <= sample.labels.items()
    )


def samples(gateway):
    return [sample for family in gateway.metrics.registry.collect() for sample in family.samples]

"""Builds the parts that the protocols call, and starts and stops their background loops."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Mapping

from loramux.config import Config, RequestLimits
from loramux.errors import AlreadyExists
from loramux.gateway.adapters import Adapters
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.examples import give_examples
from loramux.gateway.garbage_collector import GarbageCollector
from loramux.gateway.gatekeeper import Gatekeeper
from loramux.gateway.inference import Inference
from loramux.gateway.inventory import Inventory
from loramux.gateway.messages import Fleet, Greeting, Peer
from loramux.gateway.meter import Meter
from loramux.gateway.metrics import Metrics
from loramux.gateway.models import Models
from loramux.gateway.pool import EnginePool
from loramux.gateway.shared_limits import SharedLimits
from loramux.gateway.tenants import Tenants
from loramux.gateway.tracing import open_tracer
from loramux.gateway.types import ANSWERING, Readiness
from loramux.gateway.uploading import Uploader
from loramux.gateway.usage import Usage
from loramux.store import tenants
from loramux.store.adapter_store import AdapterStore
from loramux.store.catalog import Catalog
from loramux.store.records import DEFAULT_TENANT, Limits

log = logging.getLogger(__name__)


class Gateway:
    """Methods run on one event loop and fail with a `LoramuxError`. Cancelling a call frees its work.

    The protocols call `inference`, `models`, `adapters`, `tenants` and `usage`.
    """

    def __init__(self, config: Config, catalog: Catalog, adapter_store: AdapterStore, peer: Peer) -> None:
        """`peer` is how engines reach `greet` and `deliver`."""
        self.config = config
        self.limits: RequestLimits = config.limits
        self.draining = False
        self._id = secrets.token_hex(8)
        self._cache = CatalogCache(catalog, config.store.max_stale_seconds)
        self._peer = peer
        self._pools: dict[str, EnginePool] = {}  # of the bases that requests can name
        self._maintained: dict[EnginePool, asyncio.Task[None]] = {}  # with those that are retired
        self._has_loaded = False
        self.metrics = Metrics(self._cache, self._pools)
        self._tracer = open_tracer()
        self._meter = Meter(self._id, self._cache)
        self.inference = Inference(config, self._cache, self._pools, self.metrics, self._meter, self._tracer)
        self._collector = GarbageCollector(self._id, self._cache, adapter_store, self._pools, self.inference)
        self._inventory = Inventory(self._cache, adapter_store)
        uploader = Uploader(config, self._cache, adapter_store, self._collector, self._inventory)
        self.adapters = Adapters(
            self._cache,
            adapter_store,
            self._pools,
            uploader,
            self._inventory,
            self._meter,
            config.limits.max_adapter_bytes,
        )
        self.models = Models(self._cache, self._pools, self.inference, self._inventory)
        self.tenants = Tenants(self._cache, self._meter)
        self.usage = Usage(self._cache, self._meter)
        self._loops: list[asyncio.Task[None]] = []
        self._examples: asyncio.Task[None] | None = None

    async def readiness(self) -> Readiness:
        """Ready once every base has loaded, and from then on while any base can answer. Does no I/O."""
        bases = {name: pool.state for name, pool in self._pools.items()}
        store = self._cache.state
        self._has_loaded |= bool(bases) and "loading" not in bases.values()
        answering = any(state in ANSWERING for state in bases.values())
        serving = self._has_loaded and answering and store != "unavailable"
        examples_done = self._examples is None or self._examples.done()
        return Readiness(serving and examples_done and not self.draining, bases, store, self.draining)

    # The rest is for the process that holds the gateway, and for engine replicas.

    async def start(self, fleets: Mapping[str, Fleet]) -> None:
        """Read the catalog and begin to look for engines."""
        await self._collector.renew_lease()
        await self._cache.refresh()
        examples_due = self.config.examples and not await self._cache.read(Catalog.examples_given)
        if (
            self.config.admin_key is None or examples_due
        ) and DEFAULT_TENANT not in self._cache.tenants_by_name:
            tenant = tenants.new_tenant(DEFAULT_TENANT, Limits())
            with contextlib.suppress(AlreadyExists):  # Another gateway was first.
                await self._cache.write("server", lambda edit: tenants.create(edit, tenant))
            await self._cache.refresh()
        await self._inventory.count()
        self.set_bases(fleets)
        gatekeeper = Gatekeeper(self._cache, self._pools, self.inference.run_in_background)
        loops = (
            self._cache.follow(),
            self._collector.run(),
            self._inventory.run(),
            self._meter.run(),
            gatekeeper.run(),
            SharedLimits(self.inference.throttle).run(self._id, self._cache),
        )
        self._loops = [asyncio.create_task(loop) for loop in loops]
        if examples_due:
            self._examples = asyncio.create_task(give_examples(self._cache, self._pools, self.adapters))

    def set_bases(self, fleets: Mapping[str, Fleet]) -> None:
        """Serve these from now on. A base that is no longer among them still finishes its requests."""
        for base, pool in list(self._pools.items()):
            if fleets.get(base) is not pool.fleet:
                self._pools.pop(base).retired = True
                log.info("base_removed", extra={"base": base})
        self._maintained = {
            pool: task for pool, task in self._maintained.items() if not (pool.retired and task.done())
        }
        for base, fleet in fleets.items():
            if base not in self._pools:
                pool = self._pools[base] = EnginePool(base, fleet, self._id, self._peer, self.metrics.observe)
                self._maintained[pool] = asyncio.create_task(pool.maintain())
                self.metrics.add_base(base)

    def base_tasks(self) -> dict[str, tuple[str, ...]]:
        return {name: pool.info.tasks for name, pool in self._pools.items() if pool.info}

    def check_health(self) -> None:
        for loop in (*self._loops, *(self._maintained[pool] for pool in self._pools.values())):
            if loop.done():
                raise RuntimeError("One of the gateway's loops has ended.") from loop.exception()

    async def close(self) -> None:
        """Fail whatever is still running, and let go of engines and the catalog."""
        loops, self._loops = self._loops, []
        if not loops:
            return
        self.draining = True
        for task in filter(None, [*loops, *self._maintained.values(), self._examples]):
            task.cancel()
        await asyncio.gather(*(pool.close() for pool in self._maintained))
        await self.inference.close()
        await self._meter.close()
        await self._collector.close()
        self._cache.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def greet(self, greeting: Greeting) -> bool:
        return greeting.base in self._pools and self._pools[greeting.base].greet(greeting)

    def deliver(self, base: str, session: str, events: bytes) -> bool:
        return any(pool.deliver(session, events) for pool in self._maintained if pool.base == base)

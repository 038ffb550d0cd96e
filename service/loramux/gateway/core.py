"""The one object that every protocol calls."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from loramux.config import Config, RequestLimits
from loramux.errors import AlreadyExists, RateLimited
from loramux.gateway.adapters import Adapters
from loramux.gateway.callers import Authenticator
from loramux.gateway.directory import Directory
from loramux.gateway.examples import give_examples
from loramux.gateway.inference import Call, Inference, Stream
from loramux.gateway.inventory import Inventory
from loramux.gateway.janitor import Janitor
from loramux.gateway.metrics import Metrics
from loramux.gateway.pool import EnginePool
from loramux.gateway.routing import Router
from loramux.gateway.tenants import Tenants
from loramux.gateway.types import Answer, Caller, InferenceRequest, Model, Readiness
from loramux.gateway.uploading import Uploader
from loramux.gateway.wire import Fleet, Greeting, Peer
from loramux.jobs import EngineStats
from loramux.store import tenants
from loramux.store.adapter_store import AdapterStore
from loramux.store.catalog import Catalog
from loramux.store.records import DEFAULT_TENANT, Limits


class Gateway:
    """Methods run on one event loop and fail with a `LoramuxError`. Cancelling a call frees its work.

    Adapters and releases are under `adapters`; tenants and keys are under `tenants`.
    """

    def __init__(
        self, config: Config, catalog: Catalog, adapter_store: AdapterStore, fleets: Mapping[str, Fleet]
    ) -> None:
        self.config = config
        self.limits: RequestLimits = config.limits
        self.draining = False
        self._id = secrets.token_hex(8)
        self._directory = Directory(catalog, config.store.max_stale_seconds)
        self._pools = {name: EnginePool(name, fleet, self._observe) for name, fleet in fleets.items()}
        self.metrics = Metrics(self._directory, self._pools)
        self._authenticator = Authenticator(config.admin_key, self._directory)
        self._router = Router(self._directory, self._pools, datetime.now(UTC))
        self._inference = Inference(config, self._directory, self._router, self.metrics)
        self._janitor = Janitor(self._id, self._directory, adapter_store, self._pools, self._inference)
        self._inventory = Inventory(self._directory, adapter_store)
        uploader = Uploader(config, self._directory, adapter_store, self._janitor, self._inventory)
        self.adapters = Adapters(self._directory, adapter_store, self._pools, uploader, self._inventory)
        self.tenants = Tenants(self._directory)
        self._loops: list[asyncio.Task[None]] = []
        self._examples: asyncio.Task[None] | None = None

    async def authenticate(self, authorization: str | None) -> Caller:
        """Say who sent this `Authorization` value ("Bearer KEY"). Asks no database."""
        return self.identify(authorization)

    def identify(self, authorization: str | None) -> Caller:
        """`authenticate`, for code that runs outside a task."""
        return self._authenticator.identify(authorization)

    async def check_room(self, caller: Caller) -> None:
        """Raise now, to save reading a request, if `infer` would refuse it as one too many. Counts nothing."""
        if error := self.refusal(caller):
            await self._inference.refusal_bursts.wait()
            raise error

    def refusal(self, caller: Caller) -> RateLimited | None:
        """What `check_room` would raise for the tenant's rate or concurrency, without its wait."""
        return self._inference.throttle.refusal(caller.tenant_for("infer"))

    def has_backlog(self, caller: Caller) -> bool:
        """Whether the tenant has so many requests under way that one more is in no hurry."""
        return self._inference.throttle.has_backlog(caller.tenant_for("infer"))

    @property
    def flooded(self) -> bool:
        """Whether some tenant had such a refusal a moment ago."""
        return self._inference.refusal_bursts.gathering

    async def infer(self, caller: Caller, request: InferenceRequest) -> Answer:
        """Run a request to its end. It is counted and logged here, however it ends."""
        return await Call(self._inference, caller, request).run()

    def stream(self, caller: Caller, request: InferenceRequest) -> Stream:
        """Run a generation, giving tokens as they come. It is counted and logged here, however it ends.

            async with gateway.stream(caller, request) as stream:  # raises what fails before the first token
                stream.model
                async for deltas in stream:  # each a non-empty list[Delta]; raises what fails later
                    ...
                stream.answer

        Leaving the block stops the generation.
        """
        return Stream(self._inference, caller, request)

    def count_refusal(
        self,
        caller: Caller | None,
        error: BaseException,
        *,
        protocol: str,
        task: str,
        model: str,
        request_id: str,
    ) -> None:
        """Count and log an inference request that ended before it reached `infer` or `stream`.

        `model` may be anything that the caller wrote; `task` is one of the protocol's own names, or "".
        """
        self.count_refusals(
            caller, error, protocol=protocol, task=task, model=model, request_ids=[request_id]
        )

    def count_refusals(
        self,
        caller: Caller | None,
        error: BaseException,
        *,
        protocol: str,
        task: str,
        model: str,
        request_ids: Sequence[str],
    ) -> None:
        """`count_refusal` for requests that differ only in their ids, at about the cost of one.

        Where traffic is split, they count under one version, drawn by its weight.
        """
        call = Call(self._inference, caller, InferenceRequest(model, task, [], None, protocol))
        call.refuse(error, request_ids)

    async def list_models(self, caller: Caller) -> list[Model]:
        """The bases, then the caller's adapters by name."""
        tenant = caller.tenant_for("infer")
        await self._inventory.recount(tenant.id)
        return [self._inventory.with_state(tenant.id, model) for model in self._router.list_models(tenant)]

    async def get_model(self, caller: Caller, model: str) -> Model:
        """Describe `bert`, `intent` or `intent@3`."""
        tenant = caller.tenant_for("infer")
        await self._inventory.recount(tenant.id)
        return self._inventory.with_state(tenant.id, self._router.describe(tenant, model))

    async def readiness(self) -> Readiness:
        """Ready once every base has loaded, and from then on while any base can answer. Asks nobody."""
        bases = {name: pool.state for name, pool in self._pools.items()}
        store = self._directory.state
        serving = "ready" in bases.values() and "loading" not in bases.values() and store != "unavailable"
        furnished = self._examples is None or self._examples.done()
        return Readiness(serving and furnished and not self.draining, bases, store, self.draining)

    # The rest is for the process that holds the gateway, and for engine replicas.

    async def start(self, peer: Peer) -> None:
        """Read the catalog and begin to look for engines. `peer` is how they reach `greet` and `deliver`."""
        await self._janitor.renew_lease()
        await self._directory.refresh()
        examples_due = self.config.examples and not await self._directory.read(Catalog.examples_given)
        if (
            self.config.admin_key is None or examples_due
        ) and DEFAULT_TENANT not in self._directory.tenants_by_name:
            tenant = tenants.new_tenant(DEFAULT_TENANT, Limits())
            with contextlib.suppress(AlreadyExists):  # Another gateway was first.
                await self._directory.write("server", lambda edit: tenants.create(edit, tenant))
            await self._directory.refresh()
        await self._inventory.count()
        searches = [pool.maintain(self._id, peer) for pool in self._pools.values()]
        loops = (self._directory.follow(), self._janitor.run(), self._inventory.run(), *searches)
        self._loops = [asyncio.create_task(loop) for loop in loops]
        if examples_due:
            self._examples = asyncio.create_task(give_examples(self._directory, self._pools, self.adapters))

    def base_tasks(self) -> dict[str, tuple[str, ...]]:
        return {name: pool.info.tasks for name, pool in self._pools.items() if pool.info}

    def check_health(self) -> None:
        for loop in self._loops:
            if loop.done():
                raise RuntimeError("One of the gateway's loops has ended.") from loop.exception()

    async def close(self) -> None:
        """Fail whatever is still running, and let go of engines and the catalog."""
        loops, self._loops = self._loops, []
        if not loops:
            return
        self.draining = True
        for task in filter(None, [*loops, self._examples]):
            task.cancel()
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))
        await self._janitor.close()
        self._directory.close()

    def greet(self, greeting: Greeting) -> bool:
        return self._pools[greeting.base].greet(greeting)

    def deliver(self, base: str, session: str, events: bytes) -> bool:
        return self._pools[base].deliver(session, events)

    def _observe(self, base: str, stats: EngineStats) -> None:
        self.metrics.observe(base, stats)

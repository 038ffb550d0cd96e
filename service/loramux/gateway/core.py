"""The one object that every protocol calls."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime

from loramux.config import Config, RequestLimits
from loramux.errors import Unavailable
from loramux.gateway.adapters import Adapters
from loramux.gateway.callers import Authenticator
from loramux.gateway.directory import Directory
from loramux.gateway.inference import Inference, Stream
from loramux.gateway.janitor import Janitor
from loramux.gateway.metrics import Metrics
from loramux.gateway.pool import EnginePool, Fleet
from loramux.gateway.routing import Router
from loramux.gateway.tenants import Tenants
from loramux.gateway.types import Answer, Caller, InferenceRequest, Model, Readiness
from loramux.store.blobs import Blobs
from loramux.store.catalog import Catalog


class Gateway:
    """Methods run on one event loop and fail with a `LoramuxError`. Cancelling a call frees its work.

    Adapters and releases are under `adapters`; tenants and keys are under `tenants`.
    """

    def __init__(self, config: Config, catalog: Catalog, blobs: Blobs, fleets: Mapping[str, Fleet]) -> None:
        self.config = config
        self.limits: RequestLimits = config.limits
        self.draining = False
        self._directory = Directory(catalog, config.store.max_stale_seconds)
        self._pools = {name: EnginePool(name, fleet, self._observe) for name, fleet in fleets.items()}
        self.metrics = Metrics(self._directory, self._pools)
        self._authenticator = Authenticator(config.admin_key, self._directory)
        self._router = Router(self._directory, self._pools, datetime.now(UTC))
        self._inference = Inference(config, self._directory, self._router, self.metrics)
        self._janitor = Janitor(self._directory, blobs, self._pools, self._inference, self.metrics)
        self.adapters = Adapters(config, self._directory, blobs, self._pools)
        self.tenants = Tenants(self._directory)

    async def authenticate(self, authorization: str | None) -> Caller:
        """Say who sent this `Authorization` value ("Bearer KEY"). Asks no database."""
        return self._authenticator.identify(authorization)

    async def infer(self, caller: Caller, request: InferenceRequest) -> Answer:
        """Run a request to its end. It is counted and logged here, however it ends."""
        return await self._inference.run(caller, request)

    def stream(self, caller: Caller, request: InferenceRequest) -> Stream:
        """Run a generation, giving tokens as they come. It is counted and logged here, however it ends.

            async with gateway.stream(caller, request) as stream:  # raises what fails before the first token
                stream.model
                async for deltas in stream:  # each a non-empty list[Delta]; raises what fails later
                    ...
                stream.answer

        Leaving the block stops the generation.
        """
        return self._inference.stream(caller, request)

    def count_refusal(
        self,
        caller: Caller | None,
        error: Exception,
        *,
        protocol: str,
        task: str,
        model: str,
        request_id: str,
    ) -> None:
        """Count and log an inference request that ended before it reached `infer` or `stream`.

        `model` may be anything that the caller wrote; `task` is one of the protocol's own names, or "".
        """
        self._inference.count_refusal(
            caller, InferenceRequest(model, task, [], None, protocol, request_id), error
        )

    async def list_models(self, caller: Caller) -> list[Model]:
        """The bases, then the caller's adapters by name."""
        return self._router.list_models(caller.tenant_for("infer"))

    async def get_model(self, caller: Caller, model: str) -> Model:
        """Describe `bert`, `intent` or `intent@3`."""
        return self._router.describe(caller.tenant_for("infer"), model)

    async def readiness(self) -> Readiness:
        """Ready once every base has loaded, and from then on while any base can answer. Asks nobody."""
        bases = {name: pool.state for name, pool in self._pools.items()}
        store = self._directory.state
        serving = "ready" in bases.values() and "loading" not in bases.values() and store != "unavailable"
        return Readiness(serving and not self.draining, bases, store, self.draining)

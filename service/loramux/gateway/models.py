"""Describes the models that a caller can name."""

from collections.abc import Mapping
from datetime import UTC, datetime

from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.inference import Inference
from loramux.gateway.inventory import Inventory
from loramux.gateway.pool import EnginePool
from loramux.gateway.types import ANSWERING, Caller, ModelDescription
from loramux.store.records import Adapter, Tenant

_WAKE_SECONDS = 600


class Models:
    def __init__(
        self, cache: CatalogCache, pools: Mapping[str, EnginePool], inference: Inference, inventory: Inventory
    ) -> None:
        self._cache = cache
        self._pools = pools
        self._inference = inference
        self._inventory = inventory
        self._started_at = datetime.now(UTC)

    async def list(self, caller: Caller) -> list[ModelDescription]:
        """The bases, then the caller's adapters by name."""
        tenant = caller.tenant_for("infer")
        await self._inventory.recount(tenant.id)
        adapters = self._cache.adapters.get(tenant.id, {})
        names = [*(base for base in self._pools if base not in adapters), *sorted(adapters)]
        return [self._describe(tenant, name) for name in names]

    async def get(self, caller: Caller, model: str) -> ModelDescription:
        """Describe `bert`, `intent` or `intent@3`. An idle base is woken if its tasks are not yet known."""
        tenant = caller.tenant_for("infer")
        await self._inventory.recount(tenant.id)
        if self._inference.find_model(tenant, model) is None and self._pools[model].info is None:
            await self._pools[model].wake(_WAKE_SECONDS)
        return self._describe(tenant, model)

    async def can_answer(self, caller: Caller, model: str) -> bool:
        tenant = caller.tenant_for("infer")
        await self._inventory.recount(tenant.id)
        return self._describe(tenant, model).state in ANSWERING

    def _describe(self, tenant: Tenant, model: str) -> ModelDescription:
        found = self._inference.find_model(tenant, model)
        if found is None:
            base = self._pools[model]
            tasks, labels = (base.info.tasks, base.info.labels) if base.info else ((), ())
            return ModelDescription(
                model, "base", model, base.state, base.info, tasks, labels, self._started_at
            )
        if isinstance(found, Adapter):
            found = found.main_version
        pool = self._pools.get(found.base)
        state, info = (pool.state, pool.info) if pool else ("unavailable", None)
        description = ModelDescription(
            model,
            "adapter",
            found.base,
            state,
            info,
            found.tasks,
            found.labels,
            found.created_at,
            found.max_model_len,
            tuple(sorted(self._cache.adapters[tenant.id][found.name].versions)),
        )
        return self._inventory.with_state(tenant.id, description)

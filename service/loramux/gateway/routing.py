"""From the model that a request names to a base and a version."""

import random
from dataclasses import dataclass
from datetime import datetime

from loramux.errors import BaseChanged, NotFound
from loramux.gateway.directory import Directory
from loramux.gateway.names import quoted
from loramux.gateway.pool import EnginePool
from loramux.gateway.types import Model
from loramux.store.records import Adapter, Tenant, Version


@dataclass(slots=True)
class Route:
    model: str  # "bert" or "intent@3"
    pool: EnginePool
    version: Version | None


class Router:
    def __init__(self, directory: Directory, pools: dict[str, EnginePool], started_at: datetime) -> None:
        self._directory = directory
        self._pools = pools
        self._started_at = started_at

    def resolve(self, tenant: Tenant, model: str) -> Route:
        found = self._find(tenant, model)
        if isinstance(found, EnginePool):
            return Route(model, found, None)
        version = found if isinstance(found, Version) else _draw(found)
        name = f"{version.name}@{version.version}"
        pool = self._pools.get(version.base)
        if pool is None:
            raise BaseChanged(
                f"`{name}` was uploaded for base `{version.base}` ({version.base_model}), which this server "
                f"no longer has. Its bases are {', '.join(self._pools)}."
            )
        return Route(name, pool, version)

    def describe(self, tenant: Tenant, model: str) -> Model:
        found = self._find(tenant, model)
        if isinstance(found, EnginePool):
            tasks, labels = (found.info.tasks, found.info.labels) if found.info else ((), ())
            return Model(model, "base", model, found.state, found.info, tasks, labels, self._started_at)
        if isinstance(found, Adapter):
            traffic = found.traffic
            found = found.versions[max(found.versions, key=lambda number: (traffic.get(number, 0), number))]
        pool = self._pools.get(found.base)
        state, info = (pool.state, pool.info) if pool else ("unavailable", None)
        return Model(
            model,
            "adapter",
            found.base,
            state,
            info,
            found.tasks,
            found.labels,
            found.created_at,
            found.max_model_len,
        )

    def list_models(self, tenant: Tenant) -> list[Model]:
        adapters = self._directory.adapters.get(tenant.id, {})
        names = [*(base for base in self._pools if base not in adapters), *sorted(adapters)]
        return [self.describe(tenant, name) for name in names]

    def _find(self, tenant: Tenant, model: str) -> EnginePool | Adapter | Version:
        name, pinned, number = model.partition("@")
        adapter = self._directory.adapter(tenant.id, name)
        if adapter is None:
            if model in self._pools:
                return self._pools[model]
            raise NotFound(
                f"There is no model {quoted(model)}. Name one of your adapters, or a base: "
                f"{', '.join(self._pools)}."
            )
        if not pinned:
            return adapter
        if number.isascii() and number.isdigit() and len(number) < 19 and int(number) in adapter.versions:
            return adapter.versions[int(number)]
        raise NotFound(f"`{name}` has no version {quoted(number)}. Its newest is {max(adapter.versions)}.")


def _draw(adapter: Adapter) -> Version:
    point = random.random() * 100
    for number, weight in adapter.traffic.items():
        point -= weight
        if point < 0:
            return adapter.versions[number]
    raise NotFound(
        f"No version of `{adapter.name}` has traffic. Set its traffic, or name a version, as in "
        f"`{adapter.name}@{max(adapter.versions)}`."
    )

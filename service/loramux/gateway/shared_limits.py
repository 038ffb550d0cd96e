"""Makes tenants' limits hold for all gateways together. They exchange reports through the catalog."""

import asyncio
import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from loramux.errors import Unavailable
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.throttle import Demand, Throttle
from loramux.store import demands
from loramux.store.records import Tenant

EXCHANGE_SECONDS = 0.25
_ALONE_SECONDS = 1.0
_SILENT_SECONDS = 3.0  # A report that has not changed for so long is of a gateway that has gone.

Report = dict[str, Any]  # as it is stored: {"number": 7, "tenants": {id: a `Demand`}}


class _Heard(NamedTuple):
    number: int
    at: float  # when that number was first seen. Gateways' clocks are never compared.
    tenants: dict[str, Demand]


class SharedLimits:
    def __init__(self, throttle: Throttle, clock: Callable[[], float] = time.monotonic) -> None:
        self._throttle, self._clock = throttle, clock
        self._heard: dict[str, _Heard] = {}  # by gateway
        self._exchanged_at = -math.inf
        self._number, self._reported = 0, False

    async def run(self, gateway_id: str, cache: CatalogCache) -> None:
        while True:
            with contextlib.suppress(Unavailable):
                exchange = functools.partial(demands.exchange, gateway_id, self.report())
                self.hear(await cache.read(exchange), cache.tenants)
            self.share_concurrency(cache.tenants)
            await asyncio.sleep(EXCHANGE_SECONDS if self._heard else _ALONE_SECONDS)

    def report(self) -> Report | None:
        """None if there is nothing new to store."""
        if not self._heard or self._out_of_touch():
            self._throttle.restart_counts()
        tenants = self._throttle.report() if self._heard else {}
        if not (tenants or self._reported):
            return None
        self._number, self._reported = self._number + 1, bool(tenants)
        return {"number": self._number, "tenants": tenants}

    def hear(self, reports: Mapping[str, Report | None], tenants: Mapping[str, Tenant]) -> None:
        """After a gap, what the others spent meanwhile is let go: charged at once, it would stop their tenants."""
        now, earlier, self._heard = self._clock(), self._heard, {}
        spent: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        for gateway, report in reports.items():
            before = earlier.get(gateway, _Heard(0, now, {}))
            if report is None or report["number"] == before.number:
                self._heard[gateway] = before
                continue
            own = {id: Demand(*demand) for id, demand in report["tenants"].items()}
            self._heard[gateway] = _Heard(report["number"], now, own)
            for id, demand in own.items():
                last = before.tenants.get(id)
                counted = (last.requests, last.tokens) if last and last.since == demand.since else (0, 0)
                spent[id][0] += demand.requests - counted[0]
                spent[id][1] += demand.tokens - counted[1]
        for id in () if self._out_of_touch() else spent.keys() & tenants.keys():
            self._throttle.spend_elsewhere(tenants[id], *spent[id])
        self._exchanged_at = now

    def share_concurrency(self, tenants: Mapping[str, Tenant]) -> None:
        by_tenant = defaultdict(list)
        for heard in self._heard.values():
            for id, demand in heard.tenants.items() if self._clock() - heard.at < _SILENT_SECONDS else ():
                by_tenant[id].append(demand)
        self._throttle.share_concurrency((tenants[id], own) for id, own in by_tenant.items() if id in tenants)

    def _out_of_touch(self) -> bool:
        return self._clock() - self._exchanged_at > _SILENT_SECONDS

"""A tenant's limits hold for all gateways together."""

import asyncio
import contextlib
import heapq
import json
import random

import pytest

from loramux.config import TenantDefaults
from loramux.errors import RateLimited
from loramux.gateway import shared_limits
from loramux.gateway.shared_limits import EXCHANGE_SECONDS, SharedLimits
from loramux.gateway.throttle import Throttle
from loramux.store.records import Limits
from loramux.store.tenants import new_tenant
from tests.gateway.rig import User
from tests.gateway.test_throttle import Clock

TICK = 0.01
TOKENS = 50


class Gateways:
    """Real throttles and exchanges on a simulated clock. Each gateway exchanges at a phase of its own."""

    def __init__(self, count, **limits):
        self.clock, self.tenant = Clock(), new_tenant("acme", Limits(**limits))
        self.throttles = [Throttle(TenantDefaults(), 1 << 30, self.clock) for _ in range(count)]
        self.exchanging = set(range(count))
        self._limits = [SharedLimits(throttle, self.clock) for throttle in self.throttles]
        self._stored, self._running, self._chance = dict.fromkeys(range(count)), [], random.Random(0)
        self._due = [self._chance.random() * EXCHANGE_SECONDS for _ in range(count)]

    def offer(self, rates, seconds, request_seconds=0.1):
        """The requests that each gateway admits a second."""
        admitted = [0] * len(rates)
        for _ in range(round(seconds / TICK)):
            self._tick()
            for n, rate in enumerate(rates):
                if self._chance.random() < rate * TICK:
                    with contextlib.suppress(RateLimited):
                        self.throttles[n].acquire(self.tenant, 1, TOKENS)
                        ends = self.clock.now + request_seconds * self._chance.uniform(0.5, 1.5)
                        heapq.heappush(self._running, (ends, n))
                        admitted[n] += 1
        return [count / seconds for count in admitted]

    def _tick(self):
        self.clock.now += TICK
        while self._running and self._running[0][0] <= self.clock.now:
            throttle = self.throttles[heapq.heappop(self._running)[1]]
            throttle.spend(self.tenant.id, TOKENS)
            throttle.release(self.tenant.id, 1, TOKENS)
        for n, limits in enumerate(self._limits):
            if self._due[n] <= self.clock.now:
                self._due[n] += EXCHANGE_SECONDS
                tenants = {self.tenant.id: self.tenant}
                if n in self.exchanging:
                    self._stored[n] = json.loads(json.dumps(limits.report())) or self._stored[n]
                    limits.hear({other: one for other, one in self._stored.items() if other != n}, tenants)
                limits.share_concurrency(tenants)


FLOODS = [(90, 90), (90, 0, 0), (90, 30, 3), (50,) * 8]


@pytest.mark.parametrize("rates", FLOODS, ids=str)
@pytest.mark.parametrize(
    ("limits", "request_seconds", "allowed"),
    [
        ({"requests_per_second": 40}, 0.1, 40),
        ({"requests_per_second": 2}, 0.1, 2),
        ({"tokens_per_minute": 5 * 60 * TOKENS}, 0.1, 5),
        ({"max_concurrent_requests": 16}, 0.5, 32),
        ({"max_concurrent_requests": 16}, 4, 4),
    ],
    ids=str,
)
def test_a_flood_gets_the_limit_once_however_it_is_spread(rates, limits, request_seconds, allowed):
    gateways = Gateways(len(rates), **limits)
    gateways.offer(rates, 30, request_seconds)  # The burst, and the debt from all spending it at once.
    assert sum(gateways.offer(rates, 40, request_seconds)) == pytest.approx(allowed, rel=0.2)


@pytest.mark.parametrize(
    "limits",
    [{"requests_per_second": 40}, {"tokens_per_minute": 2400 * TOKENS}, {"max_concurrent_requests": 16}],
)
def test_a_tenant_well_within_its_limit_is_never_refused(limits):
    limited, free = Gateways(3, **limits), Gateways(3)
    assert limited.offer((10, 5, 5), 30) == free.offer((10, 5, 5), 30)


def test_the_slots_of_a_gateway_that_falls_silent_return_to_the_others():
    gateways = Gateways(2, max_concurrent_requests=8)
    gateways.offer((90, 90), 5, 0.5)
    gateways.exchanging = {0}
    gateways.offer((90, 0), 4, 0.5)
    assert gateways.offer((90, 0), 20, 0.5)[0] == pytest.approx(16, rel=0.1)


def test_without_the_database_each_gateway_holds_the_limit_and_no_debt_follows():
    gateways = Gateways(2, requests_per_second=40)
    gateways.offer((90, 90), 5)
    gateways.exchanging = set()
    assert gateways.offer((90, 90), 30) == pytest.approx([40, 40], rel=0.1)
    gateways.exchanging = {0, 1}
    assert sum(gateways.offer((90, 90), 5)) == pytest.approx(40, rel=0.2)


@pytest.fixture
def quick_exchanges(monkeypatch):
    monkeypatch.setattr(shared_limits, "EXCHANGE_SECONDS", 0.02)
    monkeypatch.setattr(shared_limits, "_ALONE_SECONDS", 0.02)


@pytest.mark.anyio
@pytest.mark.parametrize("limit", [{"max_concurrent_requests": 2}, {"tokens_per_minute": 400}], ids=str)
async def test_what_runs_on_one_gateway_counts_on_the_other_until_it_ends(quick_exchanges, rig, limit):
    async def until_the_other(outcome):
        async with asyncio.timeout(10):
            while not isinstance(
                (await asyncio.gather(second.ask("toy"), return_exceptions=True))[0], outcome
            ):
                await asyncio.sleep(0.05)

    async def write():
        async with first.stream("toy", 1500) as deltas:
            async for _ in deltas:
                pass

    first = await rig.user(**limit)
    second = await User.of(await rig.add_gateway(), first.secret)
    await asyncio.sleep(0.2)  # A gateway reports only once it has seen another.
    writing = [asyncio.create_task(write()) for _ in range(2)]
    await until_the_other(RateLimited)
    for task in writing:
        task.cancel()
    await until_the_other(tuple)

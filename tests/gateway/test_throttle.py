import contextlib
import random

import pytest

from loramux.config import TenantDefaults
from loramux.errors import Overloaded, RateLimited
from loramux.gateway.throttle import Throttle
from loramux.store.records import Limits
from loramux.store.tenants import new_tenant


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize("rate", [0.2, 1, 7.5, 100])
def test_a_flood_gets_its_rate_and_one_seconds_burst(rate):
    clock, chance = Clock(), random.Random(0)
    throttle = Throttle(TenantDefaults(), 1 << 30, clock)
    tenant, admitted = new_tenant("acme", Limits(requests_per_second=rate)), 0
    while clock.now < 20:
        with contextlib.suppress(RateLimited):
            throttle.acquire(tenant, 1, 0)
            throttle.release(tenant.id, 1, 0)
            admitted += 1
        clock.now += chance.random() / 500
    assert admitted == pytest.approx(20 * rate + max(rate, 1), abs=1.5)


def test_tokens_are_held_while_a_request_runs_and_settled_when_it_ends():
    clock = Clock()
    throttle, tenant = (
        Throttle(TenantDefaults(), 1 << 30, clock),
        new_tenant("acme", Limits(tokens_per_minute=600)),
    )
    throttle.acquire(tenant, 1, 700)  # Larger than the limit, and still served once.
    with pytest.raises(RateLimited, match="`tokens_per_minute` of 600") as refused:
        throttle.acquire(tenant, 1, 1)
    assert refused.value.retry_seconds == pytest.approx(10.1)
    throttle.spend(tenant.id, 100)
    throttle.release(tenant.id, 1, 700)
    for _ in range(5):
        throttle.acquire(tenant, 1, 100)
    with pytest.raises(RateLimited):
        throttle.acquire(tenant, 1, 100)
    clock.now += 0.11
    throttle.acquire(tenant, 1, 100)


def test_a_null_limit_is_the_default_and_tenants_count_apart():
    throttle = Throttle(TenantDefaults(max_concurrent_requests=1), 1 << 30)
    usual, larger = new_tenant("usual", Limits()), new_tenant("larger", Limits(max_concurrent_requests=2))
    for tenant in (usual, larger, larger):
        throttle.acquire(tenant, 1, 0)
    for tenant in (usual, larger):
        with pytest.raises(RateLimited):
            throttle.acquire(tenant, 1, 0)
        throttle.release(tenant.id, 1, 0)
        throttle.acquire(tenant, 1, 0)


def test_tenants_that_flood_memory_leave_room_for_a_quiet_one():
    throttle, held = Throttle(TenantDefaults(), 10_000), []
    for name in "abc":
        tenant = new_tenant(name, Limits())
        held.append(0)
        with pytest.raises(Overloaded):
            while True:
                throttle.acquire(tenant, 100, 0)
                held[-1] += 100
    assert held == [5000, 2500, 1200]
    throttle.acquire(new_tenant("quiet", Limits()), 1000, 0)

"""A tenant's limits. A request is judged from memory, by what this gateway admitted and what the others last reported.

Every gateway keeps a tenant's whole token buckets, and takes the others' spending out of them when it hears of it. A
bucket may so go into debt, which makes the rates hold in the long run. Memory is limited for each gateway alone.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from loramux.config import TenantDefaults
from loramux.errors import Overloaded, RateLimited
from loramux.store.records import Tenant

_REPORTED_SECONDS = 10.0  # after a tenant was last active


class Demand(NamedTuple):
    """A tenant's use of one gateway."""

    since: float  # when the next two began to count, on that gateway's clock
    requests: int
    tokens: int
    running: float  # the mean since the last report
    refused: int  # for concurrency, since the last report


@dataclass(slots=True)
class _Bucket:
    seconds: float  # of its rate, that it holds
    updated_at: float
    level: float = math.inf
    spilled: float = 0.0  # what it had no room for since the others' spending was last taken out

    def refill(self, rate: float | None, now: float) -> None:
        elapsed, self.updated_at = now - self.updated_at, now
        if rate is None:
            self.level = math.inf
            return
        size = max(rate * self.seconds, 1)
        level = min(self.level, size) + elapsed * rate
        self.level, self.spilled = min(level, size), self.spilled + max(level - size, 0)

    def spend_late(self, amount: int) -> None:
        """Had it been taken out when it was spent, less would have spilled."""
        self.level -= amount - min(max(amount, 0), self.spilled)
        self.spilled = 0.0


@dataclass(slots=True)
class _Account:
    requests: _Bucket
    tokens: _Bucket
    running: int = 0
    held_bytes: int = 0


@dataclass(slots=True)
class _Activity:
    """What the next `Demand` is made from."""

    since: float
    active_at: float
    requests: int = 0
    tokens: int = 0
    refused: int = 0
    running_seconds: float = 0.0  # summed over requests, up to `counted_at`
    counted_at: float = field(init=False)

    def __post_init__(self) -> None:
        self.counted_at = self.since

    def count(self, running: int, now: float) -> None:
        self.running_seconds += running * (now - self.counted_at)
        self.counted_at = now


class Throttle:
    def __init__(
        self, defaults: TenantDefaults, max_pending_bytes: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._defaults = defaults
        self._max_bytes = max_pending_bytes
        self._clock = clock
        self._held_bytes = 0
        self._accounts: dict[str, _Account] = {}
        self._activity: dict[str, _Activity] = {}
        self._reported_at = clock()
        self._claimed: dict[str, float] = {}  # by tenant, how much of its concurrency is the other gateways'

    def acquire(self, tenant: Tenant, size_bytes: int, tokens: int) -> None:
        """Take a slot and the expected tokens, to be given back with `release`, or raise. A refusal costs nothing."""
        account = self._refilled(tenant)
        activity = self._active(tenant.id, account)
        if (most := self._most_running(tenant)) and account.running >= most - self._claimed.get(tenant.id, 0):
            activity.refused += 1
            raise RateLimited(
                f"The tenant already has as many requests under way as its `max_concurrent_requests` of {most}. "
                "Try again when one has finished."
            )
        for name, bucket in (
            ("requests_per_second", account.requests),
            ("tokens_per_minute", account.tokens),
        ):
            if bucket.level < 1 and (limit := self._limit(tenant, name)):
                seconds = (1 - bucket.level) / limit * bucket.seconds
                raise RateLimited(
                    f"The tenant is past its `{name}` of {limit:.10g}. Try again in {seconds:.2f} seconds.",
                    seconds,
                )
        # A tenant may take half of what the others leave, so there is always room for one more tenant.
        free = self._max_bytes - self._held_bytes
        if size_bytes > (free if account.running == 0 else (free - account.held_bytes) / 2):
            raise Overloaded(
                "The server holds too much of this tenant's unanswered input. Try again shortly."
            )
        account.requests.level -= 1
        activity.requests += 1
        account.running += 1
        account.held_bytes += size_bytes
        self._held_bytes += size_bytes
        self.spend(tenant.id, tokens)

    def release(self, tenant_id: str, size_bytes: int, tokens: int) -> None:
        self._held_bytes -= size_bytes
        self.spend(tenant_id, -tokens)
        if account := self._accounts.get(tenant_id):
            account.running -= 1
            account.held_bytes -= size_bytes

    def spend(self, tenant_id: str, tokens: int) -> None:
        if account := self._accounts.get(tenant_id):
            account.tokens.level -= tokens
            self._active(tenant_id, account).tokens += tokens

    def forget(self, tenant_id: str) -> None:
        self._accounts.pop(tenant_id, None)
        self._activity.pop(tenant_id, None)

    def report(self) -> dict[str, Demand]:
        now, demands = self._clock(), {}
        seconds, self._reported_at = max(now - self._reported_at, 1e-6), now
        for tenant_id, own in list(self._activity.items()):
            running = self._accounts[tenant_id].running
            if not running and now - own.active_at > _REPORTED_SECONDS:
                del self._activity[tenant_id]
                continue
            own.count(running, now)
            mean = round(own.running_seconds / seconds, 2)
            demands[tenant_id] = Demand(own.since, own.requests, own.tokens, mean, own.refused)
            own.running_seconds = own.refused = 0
        return demands

    def restart_counts(self) -> None:
        """What was spent so far will not be reported."""
        now = self._reported_at = self._clock()
        self._activity = {id: _Activity(now, now) for id in self._activity if self._accounts[id].running}

    def spend_elsewhere(self, tenant: Tenant, requests: int, tokens: int) -> None:
        account = self._refilled(tenant)
        account.requests.spend_late(requests)
        account.tokens.spend_late(tokens)

    def share_concurrency(self, others: Iterable[tuple[Tenant, list[Demand]]]) -> None:
        """Leave the other gateways what they use, and to those that had to refuse, up to an even share of the rest."""
        self._claimed = {}
        for tenant, demands in others:
            short = [demand for demand in demands if demand.refused]
            content = sum(demand.running for demand in demands if not demand.refused)
            share = ((self._most_running(tenant) or 0) - content) / (len(short) + 1)
            claims = (max(one.running, min(one.running + one.refused, share)) for one in short)
            self._claimed[tenant.id] = content + sum(claims)

    def _limit(self, tenant: Tenant, name: str) -> float | None:
        return getattr(tenant.limits, name) or getattr(self._defaults, name)

    def _most_running(self, tenant: Tenant) -> int | None:
        return tenant.limits.max_concurrent_requests or self._defaults.max_concurrent_requests

    def _refilled(self, tenant: Tenant) -> _Account:
        now, account = self._clock(), self._accounts.get(tenant.id)
        if account is None:
            account = self._accounts[tenant.id] = _Account(_Bucket(1, now), _Bucket(60, now))
        per_minute = self._limit(tenant, "tokens_per_minute")
        account.requests.refill(self._limit(tenant, "requests_per_second"), now)
        account.tokens.refill(per_minute and per_minute / 60, now)
        return account

    def _active(self, tenant_id: str, account: _Account) -> _Activity:
        """Called before `running` changes."""
        now, activity = self._clock(), self._activity.get(tenant_id)
        if activity is None:
            activity = self._activity[tenant_id] = _Activity(now, now)
        activity.count(account.running, now)
        activity.active_at = now
        return activity

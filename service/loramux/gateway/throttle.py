"""A tenant's rate, concurrency and memory on this gateway."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from loramux.config import TenantDefaults
from loramux.errors import Overloaded, RateLimited
from loramux.store.records import Tenant

BURST_SECONDS = 0.05
# A request that would queue behind this many of its tenant's can wait for company, and lose nothing.
BACKLOG_REQUESTS = 256


@dataclass(slots=True)
class _Usage:
    allowance: float  # requests that may start now: a token bucket holding one second's worth
    updated_at: float
    requests: int = 0
    held_bytes: int = 0


class Throttle:
    def __init__(
        self, defaults: TenantDefaults, max_pending_bytes: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._defaults = defaults
        self._max_bytes = max_pending_bytes
        self._clock = clock
        self._held_bytes = 0
        self._usage: dict[str, _Usage] = {}

    def refusal(self, tenant: Tenant) -> RateLimited | None:
        """The error, if the tenant has as many requests under way as it may, or has started them too fast."""
        usage = self._usage.get(tenant.id)
        if usage is None:
            return None
        most = tenant.limits.max_concurrent_requests or self._defaults.max_concurrent_requests
        if most is not None and usage.requests >= most:
            return RateLimited(
                f"The tenant already has {usage.requests} requests under way, and `max_concurrent_requests` "
                f"is {most}. Try again when one has finished."
            )
        if (rate := self._rate(tenant)) is not None:
            now = self._clock()
            usage.allowance = min(max(rate, 1), usage.allowance + (now - usage.updated_at) * rate)
            usage.updated_at = now
            if usage.allowance < 1:
                return RateLimited(
                    f"The tenant is past its `requests_per_second` of {rate:g}. "
                    f"Try again in {(1 - usage.allowance) / rate:.2g} seconds."
                )
        return None

    def has_backlog(self, tenant: Tenant) -> bool:
        usage = self._usage.get(tenant.id)
        return usage is not None and usage.requests > BACKLOG_REQUESTS

    def acquire(self, tenant: Tenant, size_bytes: int) -> None:
        """Take a slot, to be given back with `release`. A refusal costs the tenant nothing."""
        usage = self._usage.get(tenant.id)
        if usage is None:
            usage = self._usage[tenant.id] = _Usage(float("inf"), self._clock())

        if error := self.refusal(tenant):
            raise error
        # A tenant may take half of what the others leave, so there is always room for one more tenant.
        free = self._max_bytes - self._held_bytes
        if size_bytes > (free if usage.requests == 0 else (free - usage.held_bytes) / 2):
            raise Overloaded(
                "The server holds too much of this tenant's unanswered input. Try again shortly."
            )
        if self._rate(tenant) is not None:
            usage.allowance -= 1
        usage.requests += 1
        usage.held_bytes += size_bytes
        self._held_bytes += size_bytes

    def release(self, tenant_id: str, size_bytes: int) -> None:
        self._held_bytes -= size_bytes
        if usage := self._usage.get(tenant_id):
            usage.requests -= 1
            usage.held_bytes -= size_bytes

    def forget(self, tenant_id: str) -> None:
        self._usage.pop(tenant_id, None)

    def _rate(self, tenant: Tenant) -> float | None:
        return tenant.limits.requests_per_second or self._defaults.requests_per_second


class RefusalBursts:
    """Lets a flood's refusals go out in bursts. One by one they cost more, and interrupt an engine each time."""

    def __init__(self) -> None:
        self._burst: asyncio.Event | None = None

    @property
    def gathering(self) -> bool:
        return self._burst is not None and not self._burst.is_set()

    async def wait(self) -> None:
        """A lone refusal goes at once. Those that follow it closely wait, and go together."""
        if self._burst and self.gathering:
            await self._burst.wait()
        else:
            self._burst = asyncio.Event()
            asyncio.get_running_loop().call_later(BURST_SECONDS, self._burst.set)

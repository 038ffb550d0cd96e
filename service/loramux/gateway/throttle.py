"""A tenant's rate, concurrency and memory on this gateway."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from loramux.config import TenantDefaults
from loramux.errors import Overloaded, RateLimited
from loramux.store.records import Tenant

_BURST_SECONDS = 0.05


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

    def check_room(self, tenant: Tenant) -> None:
        """Raises if the tenant has as many requests under way as it may."""
        usage = self._usage.get(tenant.id)
        most = tenant.limits.max_concurrent_requests or self._defaults.max_concurrent_requests
        if usage and most is not None and usage.requests >= most:
            raise RateLimited(
                f"The tenant already has {usage.requests} requests under way, and `max_concurrent_requests` "
                f"is {most}. Try again when one has finished."
            )

    def acquire(self, tenant: Tenant, size_bytes: int) -> None:
        """Take a slot, to be given back with `release`. A refusal costs the tenant nothing."""
        now = self._clock()
        usage = self._usage.get(tenant.id)
        if usage is None:
            usage = self._usage[tenant.id] = _Usage(float("inf"), now)

        self.check_room(tenant)
        # A tenant may take half of what the others leave, so there is always room for one more tenant.
        free = self._max_bytes - self._held_bytes
        if size_bytes > (free if usage.requests == 0 else (free - usage.held_bytes) / 2):
            raise Overloaded(
                "The server holds too much of this tenant's unanswered input. Try again shortly."
            )
        rate = tenant.limits.requests_per_second or self._defaults.requests_per_second
        if rate is not None:
            usage.allowance = min(max(rate, 1), usage.allowance + (now - usage.updated_at) * rate)
            usage.updated_at = now
            if usage.allowance < 1:
                raise RateLimited(
                    f"The tenant is past its `requests_per_second` of {rate:g}. "
                    f"Try again in {(1 - usage.allowance) / rate:.2g} seconds."
                )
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


class RefusalBursts:
    """Lets a flood's refusals go out in bursts. One by one they cost more, and interrupt an engine each time."""

    def __init__(self) -> None:
        self._burst: asyncio.Event | None = None

    async def wait(self) -> None:
        """A lone refusal goes at once. Those that follow it closely wait, and go together."""
        if self._burst and not self._burst.is_set():
            await self._burst.wait()
        else:
            self._burst = asyncio.Event()
            asyncio.get_running_loop().call_later(_BURST_SECONDS, self._burst.set)

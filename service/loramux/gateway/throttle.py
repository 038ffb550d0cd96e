"""A tenant's rate, concurrency and memory on this gateway."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from loramux.config import TenantDefaults
from loramux.errors import Overloaded, RateLimited
from loramux.store.records import Tenant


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

    def acquire(self, tenant: Tenant, size_bytes: int) -> None:
        """Take a slot, to be given back with `release`, or raise. A refusal costs the tenant nothing."""
        usage = self._usage.get(tenant.id)
        if usage is None:
            usage = self._usage[tenant.id] = _Usage(float("inf"), self._clock())

        most = tenant.limits.max_concurrent_requests or self._defaults.max_concurrent_requests
        if most is not None and usage.requests >= most:
            raise RateLimited(
                f"The tenant already has {usage.requests} requests under way, and `max_concurrent_requests` "
                f"is {most}. Try again when one has finished."
            )
        rate = tenant.limits.requests_per_second or self._defaults.requests_per_second
        if rate is not None:
            now = self._clock()
            usage.allowance = min(max(rate, 1), usage.allowance + (now - usage.updated_at) * rate)
            usage.updated_at = now
            if usage.allowance < 1:
                raise RateLimited(
                    f"The tenant is past its `requests_per_second` of {rate:g}. "
                    f"Try again in {(1 - usage.allowance) / rate:.2g} seconds."
                )
        # A tenant may take half of what the others leave, so there is always room for one more tenant.
        free = self._max_bytes - self._held_bytes
        if size_bytes > (free if usage.requests == 0 else (free - usage.held_bytes) / 2):
            raise Overloaded(
                "The server holds too much of this tenant's unanswered input. Try again shortly."
            )
        if rate is not None:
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

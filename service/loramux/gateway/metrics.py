"""Prometheus metrics. Labels hold registered names only, and go when the name does."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.pool import EnginePool
from loramux.gateway.types import ANSWERING
from loramux.jobs import Done, EngineStats
from loramux.store.records import Tenant, Version

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 30, 60, 300)
_FEW_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)  # there is a set of these for each version
_SIZES = tuple(2**power for power in range(11))

_ENGINE_HISTOGRAMS = {
    "batch_requests": ("Requests in a step.", _SIZES),
    "batch_tokens": ("Tokens in a step.", tuple(2**power for power in range(16))),
    "batch_adapters": ("Distinct adapters in a step.", (0, *_SIZES)),
    "draft_tokens": ("Tokens in a speculative draft.", _SIZES[:5]),
    "accepted_draft_tokens": ("Of a draft's tokens, those that were right.", (0, *_SIZES[:5])),
    "step_duration_seconds": ("Time that a step takes.", _SECONDS),
    "adapter_load_seconds": ("Time to bring an adapter into memory.", _SECONDS),
    "time_to_first_token_seconds": ("From reaching an engine to the first token.", _SECONDS),
    "inter_token_latency_seconds": ("Between two tokens of a sequence.", _SECONDS),
}
_ENGINE_GAUGES = {
    "requests_waiting": "Requests queued in engines.",
    "requests_running": "Requests that engines have started.",
    "adapters_resident": "Adapters in engines' memory.",
    "adapter_bytes": "Memory that those adapters take.",
}


@dataclass(slots=True)
class Sample:
    """How one request went."""

    tenant: Tenant | None
    base: str
    version: Version | None
    task: str
    protocol: str
    status: str
    seconds: float
    admitted: bool
    done: Done | None
    streamed: int  # tokens, which count even if the request did not finish


class _TenantCounter:
    """A counter by tenant, and its total. A sum made at each scrape would fall when a tenant is deleted."""

    def __init__(self, name: str, help: str, *labels: str) -> None:
        self.by_tenant = prometheus.Counter(name, help, ("tenant", *labels), "loramux", registry=None)
        self.total = prometheus.Counter(name, help, labels, "loramux", registry=None)


class Metrics:
    def __init__(self, cache: CatalogCache, pools: Mapping[str, EnginePool]) -> None:
        prometheus.disable_created_metrics()
        self.registry = prometheus.CollectorRegistry()
        self._nameless = prometheus.CollectorRegistry()  # what names no tenant and no adapter
        self._cache = cache
        # `labels` checks and converts its arguments each time, which costs more than counting does.
        self._series = functools.cache(lambda family, *labels: family.labels(*labels))
        common: dict[str, Any] = {"namespace": "loramux", "registry": self.registry}

        def histogram(name: str, help: str, buckets: tuple[float, ...], *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, help, labels, buckets=buckets, **common)

        by_version = ("tenant", "adapter", "version")
        self._requests = _TenantCounter(
            "requests", "Inference requests.", "base", "task", "protocol", "status"
        )
        self._prompt_tokens = _TenantCounter("prompt_tokens", "Tokens read.", "base")
        self._generation_tokens = _TenantCounter("generation_tokens", "Tokens generated.", "base")
        self._tenant_counters = (self._requests, self._prompt_tokens, self._generation_tokens)
        self._duration = histogram("request_duration_seconds", "From admission to the end.", _SECONDS, "base")
        self._queue = histogram("queue_duration_seconds", "Wait in an engine's queue.", _SECONDS, "base")
        self._version_requests = prometheus.Counter(
            "adapter_requests", "Requests by version.", (*by_version, "status"), **common
        )
        self._version_duration = histogram(
            "adapter_request_duration_seconds", "Successful requests by version.", _FEW_SECONDS, *by_version
        )
        self._engine = {name: histogram(name, *rest, "base") for name, rest in _ENGINE_HISTOGRAMS.items()}
        self._cold = prometheus.Counter(
            "cold_requests", "Answered requests that waited for their adapter to load.", ("base",), **common
        )
        self._by_base: list[Any] = [self._duration, self._queue, self._cold, *self._engine.values()]
        for family in self._by_base:
            self._nameless.register(family)
        for counter in self._tenant_counters:
            self.registry.register(counter.by_tenant)
            self._nameless.register(counter.total)
        for registry in (self.registry, self._nameless):
            registry.register(_Gauges(cache, pools))
            prometheus.ProcessCollector(registry=registry)
        cache.removal_listeners.append(self._drop)

    def add_base(self, base: str) -> None:
        for family in self._by_base:
            family.labels(base)

    def record(self, sample: Sample) -> None:
        # A request that outlived its tenant or its version must not bring their series back.
        tenant = sample.tenant if sample.tenant and sample.tenant.id in self._cache.tenants else None
        name, base, done = tenant.name if tenant else "", sample.base, sample.done
        self._count(self._requests, 1, name, base, sample.task, sample.protocol, sample.status)
        if sample.admitted and sample.status != "overloaded":
            self._series(self._duration, base).observe(sample.seconds)
        if done is not None:
            self._series(self._queue, base).observe(done.queue_seconds)
            if done.cold:
                self._series(self._cold, base).inc()
            self._count(self._prompt_tokens, done.prompt_tokens, name, base)
        if generated := done.generated_tokens if done else sample.streamed:
            self._count(self._generation_tokens, generated, name, base)

        if tenant is None or sample.version is None:
            return
        adapter = self._cache.adapter(tenant.id, sample.version.name)
        if adapter is not None and sample.version.version in adapter.versions:
            labels = (name, adapter.name, sample.version.version)
            self._series(self._version_requests, *labels, sample.status).inc()
            if done is not None:
                self._series(self._version_duration, *labels).observe(sample.seconds)

    def observe(self, base: str, stats: EngineStats) -> None:
        for name, values in stats.observations.items():
            if name in self._engine:
                histogram = self._engine[name].labels(base)
                for value in values:
                    histogram.observe(value)

    def render(self, *, named: bool) -> bytes:
        """The text for a scrape. May be called on any thread."""
        return prometheus.generate_latest(self.registry if named else self._nameless)

    def _count(self, counter: _TenantCounter, amount: int, tenant: str, *labels: str) -> None:
        self._series(counter.by_tenant, tenant, *labels).inc(amount)
        self._series(counter.total, *labels).inc(amount)

    def _drop(self, tenant: Tenant, version: Version | None) -> None:
        labels = {"tenant": tenant.name}
        families: list[Any] = [self._version_requests, self._version_duration]
        if version is None:
            families += [counter.by_tenant for counter in self._tenant_counters]
        else:
            labels |= {"adapter": version.name, "version": str(version.version)}
        for family in families:
            family.remove_by_labels(labels)
        self._series.cache_clear()


class _Gauges(Collector):
    def __init__(self, cache: CatalogCache, pools: Mapping[str, EnginePool]) -> None:
        self._cache = cache
        self._pools = pools

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pools = dict(self._pools)  # A scrape has a thread of its own.
        reports = {base: list(pool.stats.values()) for base, pool in pools.items()}
        for name, help in _ENGINE_GAUGES.items():
            sums = {base: sum(getattr(stats, name) for stats in own) for base, own in reports.items()}
            yield _by_base(name, help, sums)
        usage = {
            base: max(stats.kv_cache_usage_ratio for stats in own) for base, own in reports.items() if own
        }
        yield _by_base("kv_cache_usage_ratio", "Share of the KV pool in use, on the fullest replica.", usage)
        yield _by_base(
            "engine_replicas", "Replicas running.", {base: len(own) for base, own in reports.items()}
        )
        ready = {base: pool.state in ANSWERING for base, pool in pools.items()}
        yield _by_base("base_up", "Whether this gateway reaches a replica, or can wake one.", ready)
        reachable = self._cache.state == "ok"
        yield GaugeMetricFamily("loramux_catalog_up", "Whether this gateway reaches the database.", reachable)


def _by_base(name: str, help: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"loramux_{name}", help, labels=["base"])
    for base, value in values.items():
        family.add_metric([base], value)
    return family

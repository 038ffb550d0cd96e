"""How many replicas a base gets, and how much of a GPU each."""

import dataclasses
import math
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from loramux.config import Autoscaling, BaseConfig, Config
from loramux.engine_settings import EngineSettings

LOAD_METRIC = "requests"


def scale_on_requests(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Serve's own policy counts calls through handles, and requests do not travel in those."""
    loads = (context.aggregated_metrics or {}).get(LOAD_METRIC)
    if not loads or context.config is None:
        return context.target_num_replicas, {}
    return max(1, math.ceil(sum(loads.values()) / context.config.target_ongoing_requests)), {}


def replica_options(replicas: int | Autoscaling) -> dict[str, Any]:
    if isinstance(replicas, int):
        return {"num_replicas": replicas}
    window = min(max(replicas.upscale_seconds, 2), 30)  # load is averaged over this many seconds
    autoscaling = AutoscalingConfig(
        min_replicas=replicas.min,
        max_replicas=replicas.max,
        target_ongoing_requests=replicas.target_requests,
        upscale_delay_s=replicas.upscale_seconds,
        downscale_delay_s=replicas.downscale_seconds,
        metrics_interval_s=window / 2,
        look_back_period_s=window,
        policy=AutoscalingPolicy(policy_function=f"{__name__}:{scale_on_requests.__name__}"),
    )
    return {"autoscaling_config": autoscaling}


def gpu_shares(config: Config, cluster_gpus: float) -> dict[str, float]:
    """For each base, the part of a GPU that a replica asks for. Those that name none share what is left."""
    shares = {name: 0.0 if base.device == "cpu" else base.gpus for name, base in config.bases.items()}
    named = {name: share for name, share in shares.items() if share is not None}
    others = {name: base for name, base in config.bases.items() if name not in named}
    if not cluster_gpus:  # A cluster that grows from nothing has none yet.
        return {name: named.get(name, float(base.device == "cuda")) for name, base in config.bases.items()}
    free = cluster_gpus - sum(share * _least(config.bases[name]) for name, share in named.items())
    replicas = sum(_least(base) for base in others.values())
    # A replica cannot span GPUs, so shares are whole parts of one. Ray counts in ten-thousandths.
    sharers = max(replicas, 1)
    even = 1 / math.ceil(sharers / math.floor(free)) if free >= 1 else max(free, 0) / sharers
    return {name: named.get(name, math.floor(even * 1000) / 1000) for name in config.bases}


def replica_settings(config: Config, name: str, gpu_share: float) -> EngineSettings:
    """A replica that reserves part of a GPU must use it, or fail with the reason."""
    base, settings = config.bases[name], config.engine_settings(name)
    if gpu_share:
        fraction = base.gpu_memory_fraction or settings.gpu_memory_fraction * gpu_share
        settings = dataclasses.replace(settings, device="cuda", gpu_memory_fraction=fraction)
    if base.cpus >= 1 and base.threads is None:
        settings = dataclasses.replace(settings, threads=int(base.cpus))
    return settings


def _least(base: BaseConfig) -> int:
    return base.replicas if isinstance(base.replicas, int) else base.replicas.min

"""How many replicas a base gets, and what each reserves."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from loramux.config import Autoscaling, BaseConfig, Config
from loramux.engine_settings import EngineSettings
from loramux.errors import StartupError

LOAD_METRIC = "requests"
_TOKEN_CPUS = 0.001  # A placement group's bundle cannot be empty.


def scale_on_requests(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Serve's own policy counts calls through handles, and requests do not travel in those."""
    loads = (context.aggregated_metrics or {}).get(LOAD_METRIC)
    if not loads or context.config is None:
        return context.target_num_replicas, {}
    return math.ceil(sum(loads.values()) / context.config.target_ongoing_requests), {}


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
    """For each base, the part of a GPU that a worker asks for. Those that name none share what is left."""
    shares = {name: _named_share(base, cluster_gpus) for name, base in config.bases.items()}
    named = {name: share for name, share in shares.items() if share is not None}
    others = {name: base for name, base in config.bases.items() if name not in named}
    if not cluster_gpus:  # A cluster that grows from nothing has none yet.
        return {name: named.get(name, float(base.device == "cuda")) for name, base in config.bases.items()}
    free = cluster_gpus - sum(share * _workers(config.bases[name]) for name, share in named.items())
    replicas = sum(_workers(base) for base in others.values())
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


def reservation(base: BaseConfig, gpu_share: float) -> dict[str, float]:
    """What each of a replica's workers reserves."""
    return {
        name: amount
        for name, amount in {"CPU": base.cpus, "GPU": gpu_share, **base.resources}.items()
        if amount
    }


def placement_options(base: BaseConfig, gpu_share: float) -> dict[str, Any]:
    """A split base's replica is a placement group on one node, with a bundle for each worker."""
    if base.tensor_parallel == 1:
        return {}
    bundle = reservation(base, gpu_share) or {"CPU": _TOKEN_CPUS}
    return {
        "placement_group_bundles": [bundle] * base.tensor_parallel,
        "placement_group_strategy": "STRICT_PACK",
    }


def check_schedulable(config: Config, shares: Mapping[str, float], available: Mapping[str, float]) -> None:
    """For a Ray of one machine, which would wait for ever for what it lacks. Bases that scale to zero take turns."""
    if config.gateways > 1:
        raise StartupError("`gateways` above 1 needs a Ray cluster, with a node for each.")
    always, in_turn = Counter[str](), Counter[str]()
    always.update(config.gateway_resources)
    for name, base in config.bases.items():
        if base.device == "cuda" and not available.get("GPU"):
            raise StartupError(
                f"{base.model} is set to run on CUDA, and Ray finds no GPU. Check that nvidia-smi works here."
            )
        if available.get("GPU") and not shares[name] and base.device != "cpu" and base.gpus is None:
            raise StartupError(
                f"The other bases leave no part of a GPU for `{name}`. Lower their `gpus`, or set its `device` to cpu."
            )
        needed: Any = {
            key: amount * _workers(base) for key, amount in reservation(base, shares[name]).items()
        }
        if base.least_replicas:
            always.update(needed)
        else:
            in_turn |= Counter(needed)
    for name, amount in (always + in_turn).items():
        if amount > available.get(name, 0) + 1e-6:
            raise StartupError(
                f"The settings reserve {amount:g} of `{name}`, and there is {available.get(name, 0):g}."
            )


def _named_share(base: BaseConfig, cluster_gpus: float) -> float | None:
    if base.device == "cpu":
        return 0.0
    return 1.0 if base.gpus is None and base.tensor_parallel > 1 and cluster_gpus else base.gpus


def _workers(base: BaseConfig) -> int:
    """At its smallest, while it is awake."""
    return max(base.least_replicas, 1) * base.tensor_parallel

"""The Serve application: gateways in front of one engine deployment for each base."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from loramux.config import Config, load_config
from loramux.serving import DEFAULT_ENGINE
from loramux.serving.replicas import EngineReplica, GatewayReplica
from loramux.serving.scaling import gpu_shares, replica_options, replica_settings

_REPLICA_VARIABLES = {
    # One event loop in each replica, where Serve would have three taking the GIL from each other.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    # Ray would send an event to its head for every call.
    "RAY_task_events_report_interval_ms": "0",
}


def build(args: dict[str, Any]) -> serve.Application:
    """The entry point for a Serve config or a RayService. `args` has the shape of the settings file."""
    return build_application(load_config(args))


def build_application(
    config: Config,
    engine: str = DEFAULT_ENGINE,
    *,
    variables: Mapping[str, str] | None = None,
    share_ports: bool = True,
) -> serve.Application:
    """`engine` is the class that runs a base, as "module:Class". `variables` go to every replica."""
    runtime_env = {"env_vars": _REPLICA_VARIABLES | dict(variables or {})}
    common: dict[str, Any] = {
        "max_ongoing_requests": 1000,
        "health_check_period_s": 2,
        "health_check_timeout_s": 20,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": config.drain_seconds + 15,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }
    shares = gpu_shares(config, ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0)

    engines = {}
    for name, base in config.bases.items():
        settings = replica_settings(config, name, shares[name])
        reserved = {"num_cpus": base.cpus, "num_gpus": shares[name], "resources": base.resources}
        engines[name] = serve.deployment(
            EngineReplica,
            name=f"engine-{name}",
            ray_actor_options={**reserved, "runtime_env": runtime_env},
            # A replacement that needs what the old replica has reserved could not start before it stops.
            max_surge_percent=0 if any(reserved.values()) else 100,
            **replica_options(base.replicas),
            **common,
        ).bind(config, name, settings, engine)

    # One gateway is replaced by starting another beside it. Several are replaced in turn, one to a node.
    placement: dict[str, Any] = (
        {"max_surge_percent": 100} if config.gateways == 1 else {"max_replicas_per_node": 1}
    )
    return serve.deployment(
        GatewayReplica,
        name="gateway",
        num_replicas=config.gateways,
        ray_actor_options={"num_cpus": 0, "resources": config.gateway_resources, "runtime_env": runtime_env},
        **placement,
        **common,
    ).bind(config, engines, share_ports)

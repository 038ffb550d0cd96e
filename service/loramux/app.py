"""The Serve applications: gateways, and one engine deployment for each base.

Each `build` function is an entry point for a Serve config or a RayService. `args` has the settings file's shape.
"""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from loramux.config import Config, load_config
from loramux.errors import StartupError
from loramux.serving import DEFAULT_ENGINE
from loramux.serving.discovery import engine_deployment
from loramux.serving.replicas import EngineReplica, GatewayReplica
from loramux.serving.scaling import gpu_shares, placement_options, replica_options, replica_settings

_REPLICA_VARIABLES = {
    # One event loop in each replica, where Serve would have three taking the GIL from each other.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    # Ray would send an event to its head for every call.
    "RAY_task_events_report_interval_ms": "0",
}


def build(args: dict[str, Any]) -> serve.Application:
    """The gateways and all their bases, in one application."""
    config = load_config(args)
    shares = gpu_shares(config, cluster_gpus())
    return gateway_application(
        config, [engine_application(config, name, shares[name]) for name in config.bases]
    )


def build_gateways(args: dict[str, Any]) -> serve.Application:
    """The gateways alone. In an application called APP, they serve each that is called APP.BASE."""
    if args.get("bases"):
        raise StartupError("`build_gateways` takes no `bases`. Give each an application with `build_base`.")
    return gateway_application(load_config({"examples": False, **args}), [])


def build_base(args: dict[str, Any]) -> serve.Application:
    """One base's engines."""
    if len(args.get("bases") or ()) != 1:
        raise StartupError("`build_base` takes exactly one base in `bases`.")
    config, [name] = load_config(args), args["bases"]
    config = config.model_copy(update={"bases": {name: config.bases[name]}})  # Variables may name others.
    return engine_application(config, name, gpu_shares(config, cluster_gpus())[name])


def cluster_gpus() -> float:
    return ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0


def engine_application(
    config: Config,
    name: str,
    gpu_share: float,
    engine: str = DEFAULT_ENGINE,
    variables: Mapping[str, str] | None = None,
) -> serve.Application:
    """`engine` is the class that runs a base, as "module:Class". `variables` go to every replica."""
    base = config.bases[name]
    reserved = {"num_cpus": base.cpus, "num_gpus": gpu_share, "resources": base.resources}
    return serve.deployment(
        EngineReplica,
        name=engine_deployment(name),
        ray_actor_options={**reserved, "runtime_env": _runtime_env(variables)},
        # A replacement that needs what the old replica has reserved could not start before it stops.
        max_surge_percent=0 if any(reserved.values()) else 100,
        **replica_options(base.replicas),
        **placement_options(base, gpu_share),
        **_common_options(config),
    ).bind(config, name, replica_settings(config, name, gpu_share), engine)


def gateway_application(
    config: Config,
    engines: list[serve.Application],
    variables: Mapping[str, str] | None = None,
    share_ports: bool = True,
) -> serve.Application:
    """`engines` become part of the same application."""
    # One gateway is replaced by starting another beside it. Several are replaced in turn, one to a node.
    placement: dict[str, Any] = (
        {"max_surge_percent": 100} if config.gateways == 1 else {"max_replicas_per_node": 1}
    )
    reserved = {"num_cpus": 0, "resources": config.gateway_resources}
    return serve.deployment(
        GatewayReplica,
        name="gateway",
        num_replicas=config.gateways,
        ray_actor_options={**reserved, "runtime_env": _runtime_env(variables)},
        **placement,
        **_common_options(config),
    ).bind(config, share_ports, *engines)


def _runtime_env(variables: Mapping[str, str] | None) -> dict[str, Any]:
    return {"env_vars": _REPLICA_VARIABLES | dict(variables or {})}


def _common_options(config: Config) -> dict[str, Any]:
    return {
        "max_ongoing_requests": 1000,
        "health_check_period_s": 2,
        "health_check_timeout_s": 20,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": config.drain_seconds + 15,
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    }

"""The launcher's child: starts a private Ray, deploys the application, and drains it when stdin closes.

It has a session of its own, so a signal meant for the launcher's process group cannot kill Ray before the
drain. And since stdin closes however the launcher ends, Ray never outlives it.
"""

import contextlib
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from loramux import logs
from loramux.app import build_application
from loramux.config import Config
from loramux.logs import lifecycle

_APPLICATION = "loramux"
_OBJECT_STORE_BYTES = 256 << 20  # only large envelopes pass through it


def main() -> None:
    logs.configure("info")
    launcher = os.getppid()
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            runtime_env={"worker_process_setup_hook": "loramux.serving.replica_port.keep_on_loopback"},
            _node_ip_address="127.0.0.1",
        )
        serve.start(proxy_location="Disabled")
        _serve(*pickle.load(sys.stdin.buffer))
    finally:
        ray.shutdown()
        if os.getppid() != launcher:  # It was killed, and cannot tidy up.
            shutil.rmtree(Path(os.environ[logs.LOG_PIPE_VARIABLE]).parent, ignore_errors=True)


def _serve(config: Config, engine: str, variables: dict[str, str]) -> None:
    stop = threading.Event()

    def wait_for_launcher() -> None:
        os.read(sys.stdin.fileno(), 1)
        stop.set()

    threading.Thread(target=wait_for_launcher, daemon=True).start()
    application = build_application(config, engine, variables=variables, share_ports=False)
    if problem := _unschedulable(config):
        lifecycle.error("start_failed", extra={"reason": problem})
        return
    target = serve.RunTarget(application, _APPLICATION, route_prefix=None)
    [gateway] = serve.run_many([target], wait_for_applications_running=False)
    while not stop.wait(0.5):
        status = serve.status().applications[_APPLICATION]
        if status.status == "RUNNING":
            stop.wait()
        elif status.status == "DEPLOY_FAILED":
            failed = [name for name, each in status.deployments.items() if each.status == "DEPLOY_FAILED"]
            reason = (
                f"{', '.join(failed) or 'A replica'} died while starting. The machine may be out of memory."
            )
            lifecycle.error("start_failed", extra={"reason": reason})
            return
    _drain(gateway, config.drain_seconds)


def _unschedulable(config: Config) -> str | None:
    """Ray would wait for ever for what this machine lacks."""
    if config.gateways > 1:
        return "`gateways` above 1 needs a Ray cluster, with a node for each."
    available = ray.cluster_resources()
    wanted = dict(config.gateway_resources)
    for base in config.bases.values():
        count = base.replicas if isinstance(base.replicas, int) else base.replicas.min
        gpus = 0 if base.device == "cpu" else base.gpus or 0
        if base.device == "cuda" and not available.get("GPU"):
            return (
                f"{base.model} is set to run on CUDA, and Ray finds no GPU. Check that nvidia-smi works here."
            )
        for name, amount in {"CPU": base.cpus, "GPU": gpus, **base.resources}.items():
            wanted[name] = wanted.get(name, 0) + amount * count
    for name, amount in wanted.items():
        if amount > available.get(name, 0) + 1e-6:
            return f"The settings reserve {amount:g} of `{name}`, and there is {available.get(name, 0):g}."
    return None


def _drain(gateway: DeploymentHandle, seconds: float) -> None:
    # Serve's own shutdown allows gateways only 30 seconds before it stops the engines under them.
    with contextlib.suppress(Exception):  # A gateway that is dead has nothing to drain.
        gateway.broadcast("drain").results(timeout_s=seconds + 10)
    serve.shutdown()


if __name__ == "__main__":
    main()

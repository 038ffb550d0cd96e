"""The launcher's child: starts a private Ray, deploys the applications, and drains them when stdin closes.

It has a session of its own, so a signal meant for the launcher's process group cannot kill Ray before the
drain. And since stdin closes however the launcher ends, Ray never outlives it.
"""

import contextlib
import os
import shutil
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from loramux import logs
from loramux.config import Config
from loramux.errors import StartupError
from loramux.logs import lifecycle
from loramux.serving.local_applications import LocalApplications, Plan

_OBJECT_STORE_BYTES = 256 << 20  # only large envelopes pass through it

_Running = tuple[Config, dict[str, Plan]]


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
        _serve(Connection(sys.stdin.fileno(), writable=False))
    finally:
        ray.shutdown()
        if os.getppid() != launcher:  # It was killed, and cannot tidy up.
            shutil.rmtree(Path(os.environ[logs.LOG_PIPE_VARIABLE]).parent, ignore_errors=True)


def _serve(launcher: Connection) -> None:
    """The launcher sends the settings at the start, and again at each reload."""
    config, engine, variables = launcher.recv()
    applications = LocalApplications(engine, variables)
    try:
        with contextlib.suppress(EOFError):
            applications.apply(config, plans := applications.plan(config))
            running, early = (config, plans), None
            while not applications.has_settled():  # A reload waits, so that its failure is not the start's.
                early = launcher.recv()[0] if launcher.poll(0.5) else early
            while True:
                running, early = _reload(applications, early or launcher.recv()[0], running, launcher), None
    except StartupError as error:
        lifecycle.error("start_failed", extra={"reason": str(error)})
        return
    _drain(applications.gateway, config.drain_seconds)


def _change(applications: LocalApplications, config: Config, launcher: Connection) -> _Running:
    """Returns once Serve runs these settings, or newer ones that came meanwhile."""
    applications.apply(config, plans := applications.plan(config))
    while not applications.has_settled():
        if launcher.poll(0.5):
            return _change(applications, launcher.recv()[0], launcher)
    return config, plans


def _reload(
    applications: LocalApplications, config: Config, running: _Running, launcher: Connection
) -> _Running:
    try:
        running = _change(applications, config, launcher)
        lifecycle.info("reloaded", extra={"bases": list(running[1])})
    except StartupError as error:
        applications.restore(*running)
        lifecycle.error("reload_failed", extra={"reason": str(error)})
    return running


def _drain(gateway: DeploymentHandle | None, seconds: float) -> None:
    # Serve's own shutdown allows gateways only 30 seconds before it stops the engines under them.
    with contextlib.suppress(Exception):  # A gateway that is dead has nothing to drain.
        if gateway:
            gateway.broadcast("drain").results(timeout_s=seconds + 10)
    serve.shutdown()


if __name__ == "__main__":
    main()

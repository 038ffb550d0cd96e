"""The environment for a Ray that talks to nothing beyond this machine. Ray reads it on import."""

import os
import secrets
import tempfile
from pathlib import Path

_MAX_TEMP_PATH = 20  # Ray adds some 70 characters to name its Unix sockets, and their limit is 107


def make_folder() -> Path:
    """A new private folder for `environment`. The caller removes it."""
    parent = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="loramux-", dir=parent if len(parent) <= _MAX_TEMP_PATH else "/tmp"))


def environment(folder: Path) -> dict[str, str]:
    """This process's environment, changed for one that will start Ray. `folder` becomes its home."""
    # Unless this file is in its home, Ray's head asks cloud metadata addresses which cloud it is on, even
    # with usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    quiet = {
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_raylet_report_resources_period_milliseconds": "1000",
        # Ray would kill replicas whenever other programs fill the machine's memory.
        "RAY_memory_monitor_refresh_ms": "0",
        # Ray's default of 15 makes replicas yield to every other program, and leaves little room below gateways.
        "RAY_worker_niceness": "0",
    }
    private = {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head from `ray start` would still report that reports are off. This is no URL, so it cannot.
        "RAY_USAGE_STATS_REPORT_URL": "off",
        # Otherwise Ray learns its address by asking for a route to a public DNS server, and listens there.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Any user of this machine can reach Ray's ports, and only this guards them.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    return quiet | inherited | private

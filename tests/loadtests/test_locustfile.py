import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.models import make_adapter
from tests.support.server import ROOT, Server

TASKS = ("text-classification", "token-classification", "fill-mask", "text-generation")


def test_it_drives_every_task_over_both_protocols_for_each_tenant_and_stops(
    server: Server, base_paths: dict[str, Path], tmp_path: Path
) -> None:
    tenants = [server.new_tenant() for _ in range(2)]
    for task in TASKS[:2]:
        make_adapter(base_paths["bert"], tmp_path / task, task)
        for tenant in tenants:
            tenant.upload(task, "bert", tmp_path / task)

    command = [
        *(sys.executable, "-m", "locust", "-f", ROOT / "loadtests" / "locustfile.py", "--only-summary"),
        *("--host", server.url, "--grpc-target", server.grpc_target, "--json-file", tmp_path / "stats"),
        *("--users", "8", "--max-requests", "400"),
    ]
    environment = os.environ | {"LOCUST_KEYS": ",".join(tenant.key for tenant in tenants)}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    assert finished.returncode == 0, finished.stderr  # Locust gives 1 if any request failed
    stats = json.loads((tmp_path / "stats.json").read_text())
    sent = {(row["method"], row["name"]): row["num_requests"] for row in stats}
    assert sent.keys() >= {(method, task) for method in ("POST", "gRPC") for task in TASKS}
    assert 400 <= sum(sent.values()) < 450
    for tenant in tenants:
        for protocol in ("rest", "grpc"):
            assert server.metric("requests_total", tenant=tenant.name, protocol=protocol, status="ok") > 0

"""A real Ray cluster on loopback. Run as a module, it deploys the application as an operator's tools would."""

import json
import os
import shutil
import subprocess
import sys

import psutil

from loramux.serving import private_ray
from tests.support.server import ADMIN_KEY, ROOT, Endpoint, free_port, kill_all, replicas_among, wait_for

# The setting that keeps Ray on loopback also makes its command refuse to join a head. This hides the setting from
# that one check, so the rest of Ray still never asks for a route to a public address.
RAY_ON_LOOPBACK = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


class Node(Endpoint):
    """Nodes here share one address, so each gives its gateway ports of its own."""

    def __init__(self, variables, log, *flags):
        super().__init__()
        ports = {
            "LORAMUX_HTTP_PORT": str(self.http_port),
            "LORAMUX_GRPC_PORT": str(self.grpc_port),
            "LORAMUX_METRICS_PORT": str(self.metrics_port),
        }
        command = [
            *(sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", "--num-cpus=1", f"--object-store-memory={128 << 20}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0", *flags),
        ]
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command, env=variables | ports, stdout=output, stderr=output, start_new_session=True
            )
        self._log = log

    def wait_until_up(self):
        wait_for(lambda: "Ray runtime started" in self._log.read_text() or self.process.poll(), 120, "a node")
        assert self.process.poll() is None, self._log.read_text()

    def processes(self):
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def replicas(self, deployment):
        return replicas_among(self.processes(), deployment)


class Cluster:
    def __init__(self, variables):
        self.folder = private_ray.make_folder()
        inherited = private_ray.environment(self.folder)
        self._variables = {
            name: value for name, value in inherited.items() if not name.startswith("LORAMUX_")
        }
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._variables |= {"LORAMUX_ADMIN_KEY": ADMIN_KEY, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        self._variables |= variables
        self._port = free_port()
        self.nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_all([process for node in self.nodes for process in node.processes()])
        for node in self.nodes:
            node.process.wait()
            node.close_clients()
        shutil.rmtree(self.folder, ignore_errors=True)

    def add_node(self):
        head = [
            "--head",
            f"--port={self._port}",
            "--include-dashboard=false",
            f"--ray-client-server-port={free_port()}",
        ]
        flags = [f"--address=127.0.0.1:{self._port}"] if self.nodes else head
        self.nodes.append(Node(self._variables, self.folder / f"node-{len(self.nodes)}.log", *flags))
        self.nodes[-1].wait_until_up()

    def deploy(self, arguments):
        """Returns once Serve says that the application is running."""
        command = [
            sys.executable,
            "-m",
            __name__,
            f"127.0.0.1:{self._port}",
            json.dumps(arguments, default=os.fspath),
        ]
        result = subprocess.run(command, env=self._variables, capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stdout + result.stderr

    def replicas(self, deployment):
        return [replica for node in self.nodes for replica in node.replicas(deployment)]


if __name__ == "__main__":
    import ray
    from ray import serve

    from loramux.app import build

    ray.init(sys.argv[1], _node_ip_address="127.0.0.1")
    serve.start(proxy_location="Disabled")
    serve.run(build(json.loads(sys.argv[2])), name="loramux", route_prefix=None)

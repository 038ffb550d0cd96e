"""A rendered RayService as processes, started and deployed to as KubeRay 1.7 would."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.cluster.nodes import Cluster, Node
from tests.deploy.programs import run
from tests.support.server import Endpoint, free_port, wait_for

POD_ADDRESS = "10.9.0.1"  # on the loopback device of a network namespace with no way out


class Pod(Node):
    """Pods here share one address and one disk, so each gets ports and a /tmp of its own."""

    def __init__(self, render, role, variables, folder, parameters):
        Endpoint.__init__(self)
        self.role, self.container, self.agent_port = role, render.container(role), free_port()
        resources = self.container["resources"]
        parameters = {
            "num-cpus": resources["limits"].get("cpu", resources["requests"]["cpu"]),
            **render.groups[role]["rayStartParams"],
            "block": "true",
            "dashboard-agent-listen-port": self.agent_port,
            "min-worker-port": 0,
            "max-worker-port": 0,
            **parameters,
        }
        flags = " ".join(
            f"--{name}" if value == "true" else f"--{name}={value}" for name, value in parameters.items()
        )
        literal = {
            name: value.replace("/tmp", str(folder))
            for name, value in render.variables(role).items()
            if isinstance(value, str)
        }
        own = {
            "POD_IP": POD_ADDRESS,
            "LORAMUX_HTTP_PORT": str(self.http_port),
            "LORAMUX_GRPC_PORT": str(self.grpc_port),
            "LORAMUX_METRICS_PORT": str(self.metrics_port),
        }
        folder.mkdir()
        self.home, self._log = Path(literal["HOME"]), folder / "output"
        script = f"{self.container['args'][0]} && ulimit -n $(ulimit -Hn); ray start {flags}"
        with self._log.open("wb") as output:
            self.process = subprocess.Popen(
                ["/bin/bash", "-c", "--", script],
                env=variables | literal | own,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        """What `kubectl logs` would show."""
        return self._log.read_text()

    def passes_readiness_probe(self):
        probe = self.container["readinessProbe"]["httpGet"]
        port = {"http": self.http_port, 52365: self.agent_port}[probe["port"]]
        try:
            return self.anonymous.get(f"http://127.0.0.1:{port}{probe['path']}", timeout=5).is_success
        except httpx.TransportError:
            return False


class RayService(Cluster):
    def __init__(self, render, secrets):
        """`secrets` are the variables that the pods would read from Secrets."""
        assert run("ip", "route") == "", "these pods listen on every interface, so they need a namespace"
        super().__init__(secrets | {"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
        self._variables["LORAMUX_DATA_DIR"] = str(self.folder / "data")
        self._variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        del self._variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # It holds Ray to one node; pods lack it.
        del self._variables["RAY_USAGE_STATS_REPORT_URL"]  # The chart must set it.
        self._render = render
        self._dashboard_port = free_port()
        self.applications_url = f"http://127.0.0.1:{self._dashboard_port}/api/serve/applications/"

    def __exit__(self, *details):
        super().__exit__(*details)
        for pod in self.nodes:  # The end of a container would end the reader of its log pipe.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pod.process.pid, signal.SIGKILL)

    def add_pod(self, role):
        head = {
            "head": "true",
            "port": self._port,
            "dashboard-host": "127.0.0.1",
            "dashboard-port": self._dashboard_port,
            "ray-client-server-port": free_port(),
        }
        parameters = head if role == "head" else {"address": f"{POD_ADDRESS}:{self._port}"}
        pod = Pod(self._render, role, self._variables, self.folder / f"pod{len(self.nodes)}", parameters)
        self.nodes.append(pod)
        pod.wait_until_up()
        return pod

    def pods(self, role):
        return [pod for pod in self.nodes if pod.role == role and pod.process.poll() is None]

    def try_autoscaler(self):
        """Runs the command of the head's second container, and returns what it printed."""
        options = self._render.ray_cluster["autoscalerOptions"]
        script = options["args"][0].replace("$(POD_IP):6379", f"{POD_ADDRESS}:{self._port}")
        script = script.replace("$(RAY_CLUSTER_NAME)", "loramux").replace(
            "$(RAY_CLUSTER_NAMESPACE)", "inference"
        )
        variables = self._variables | {
            each["name"]: each["value"] for each in options["env"] if "value" in each
        }
        result = subprocess.run(script.split(), env=variables, capture_output=True, text=True, timeout=120)
        return result.stdout + result.stderr

    def submit(self, render=None):
        """Returns when KubeRay would turn its Service to this cluster."""
        headers = {"Authorization": f"Bearer {self._variables['RAY_AUTH_TOKEN']}"}
        with httpx.Client(headers=headers, timeout=120, trust_env=False) as client:
            client.put(self.applications_url, json=(render or self._render).serve_config).raise_for_status()

            def is_running():
                statuses = client.get(self.applications_url).json()["applications"].values()
                assert "DEPLOY_FAILED" not in [each["status"] for each in statuses], statuses
                return {each["status"] for each in statuses} == {"RUNNING"}

            wait_for(is_running, 240, "the applications")

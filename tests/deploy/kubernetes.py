"""A real Kubernetes control plane on loopback: etcd, the API server and one controller. It runs no pods."""

import contextlib
import json
import secrets

from tests.cluster.services import Service
from tests.deploy.programs import attempt, find, run
from tests.support.server import free_port


class Program(Service):
    def __init__(self, name, flags, is_up):
        self._command = [find(name), *(f"--{flag}={value}" for flag, value in flags.items())]
        self._is_up = is_up
        super().__init__()

    def start(self):
        self._run(self._command, self._is_up)


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._flags = ["--kubeconfig", folder / "kubeconfig", "--cache-dir", folder / "cache"]

    def start(self):
        folder, port, token = self._folder, free_port(), secrets.token_hex(16)
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        etcd = {
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        api = {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",  # It would refuse to advertise loopback.
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": folder / "accounts.key",
            "service-account-signing-key-file": folder / "accounts.key",
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        controllers = {
            "kubeconfig": folder / "kubeconfig",
            "controllers": "endpointslice-controller,serviceaccount-controller",
            "leader-elect": "false",
            "secure-port": 0,
        }

        def answers(*arguments):
            return lambda: self.attempt(*arguments).returncode == 0

        self.enter_context(Program("etcd", etcd, lambda: True))  # The API server waits for it.
        self.enter_context(Program("kube-apiserver", api, answers("get", "--raw", "/readyz")))
        self.enter_context(Program("kube-controller-manager", controllers, answers("get", "sa", "default")))

    def attempt(self, *arguments, **options):
        return attempt("kubectl", *self._flags, *arguments, **options)

    def kubectl(self, *arguments, **options):
        return run("kubectl", *self._flags, *arguments, **options)

    def try_create(self, namespace, text, *flags):
        """Unknown fields are errors, and so are warnings, which is how pod security judges a Deployment."""
        strict = ["--validate=strict", "--warnings-as-errors"]
        return self.attempt("create", "--namespace", namespace, *strict, *flags, "-f", "-", input=text)

    def create(self, namespace, text, *flags):
        result = self.try_create(namespace, text, *flags)
        assert result.returncode == 0, result.stderr

    def get(self, namespace, *arguments):
        return json.loads(self.kubectl("get", "--namespace", namespace, *arguments, "--output=json"))

"""Renders of the Helm chart."""

import json

import yaml

from tests.deploy.programs import DEPLOY, attempt

CHART = DEPLOY / "helm" / "loramux"
GPU = ("--values", CHART / "values-gpu.yaml")

SINGLE = {"mode": "single"}
CLUSTER = {"mode": "cluster", "settings": {"store": {"blobs": "s3://adapters/loramux"}}}
EXTRAS = {
    "tls": {"secretName": "certificate"},
    "image": {"pullSecrets": ["registry"], "digest": f"sha256:{'0' * 64}"},
    "env": {"AWS_DEFAULT_REGION": "eu-west-1"},
    "podAnnotations": {"moved": "1"},
    "modelCache": {"existingClaim": "models"},
    "networkPolicy": {"clients": [{"podSelector": {}}]},
    "ingress": {
        "enabled": True,
        "className": "public",
        "host": "api.example.com",
        "grpcHost": "grpc.example.com",
        "tlsSecretName": "public",
    },
}
MONITORING = {"monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}}}


def helm(verb, values, *flags):
    return attempt("helm", *verb.split(), CHART, *flags, "--values", "-", input=json.dumps(values))


class Render(list):
    """Every object that the chart makes from these values."""

    def __init__(self, values, *flags):
        result = helm("template loramux", values, "--namespace", "inference", *flags)
        assert result.returncode == 0, result.stderr
        self.text = result.stdout
        super().__init__(filter(None, yaml.safe_load_all(self.text)))

    def all(self, kind):
        return [each for each in self if each["kind"] == kind]

    def one(self, kind):
        [found] = self.all(kind)
        return found

    @property
    def ray_cluster(self):
        return self.one("RayService")["spec"]["rayClusterConfig"]

    @property
    def serve_config(self):
        return yaml.safe_load(self.one("RayService")["spec"]["serveConfigV2"])

    @property
    def applications(self):
        return {each["name"]: each for each in self.serve_config["applications"]}

    @property
    def groups(self):
        """The Ray cluster's groups of pods, by name."""
        workers = {group["groupName"]: group for group in self.ray_cluster["workerGroupSpecs"]}
        return {"head": self.ray_cluster["headGroupSpec"], **workers}

    @property
    def pods(self):
        """Pod templates, by role."""
        if self.all("Deployment"):
            return {"server": self.one("Deployment")["spec"]["template"]}
        return {name: group["template"] for name, group in self.groups.items()}

    @property
    def settings(self):
        if self.all("Deployment"):
            [files] = [each["data"] for each in self.all("ConfigMap") if "loramux.yaml" in each["data"]]
            return yaml.safe_load(files["loramux.yaml"])
        gateways, *bases = (each["args"] for each in self.applications.values())
        return (
            bases[0]
            | gateways
            | {"bases": {name: own for each in bases for name, own in each["bases"].items()}}
        )

    def container(self, role):
        return self.pods[role]["spec"]["containers"][0]

    def variables(self, role):
        """A variable's value, or where it comes from."""
        return {
            each["name"]: each.get("value", each.get("valueFrom")) for each in self.container(role)["env"]
        }

"""The renders, on a real API server under strict validation and the restricted pod security standard.

LORAMUX_CRDS lists files or folders of CRDs, parted by colons: KubeRay's ray.io_rayservices.yaml, and the
Prometheus Operator's for PodMonitor and PrometheusRule. Tests skip where theirs are not given.
"""

import copy
import json
import os
import uuid

import pytest

from tests.deploy.chart import CLUSTER, EXTRAS, GPU, MONITORING, SINGLE, Render
from tests.deploy.kubernetes import ControlPlane
from tests.deploy.programs import lacking
from tests.support.server import wait_for

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as running:
        running.start()
        for path in filter(None, os.environ.get("LORAMUX_CRDS", "").split(":")):
            running.kubectl("create", "-f", path)
            # `kubectl wait` fails, and does not wait, while a CRD has no conditions at all.
            established = ["wait", "--for=condition=Established", "-f", path]
            wait_for(lambda: running.attempt(*established).returncode == 0, what=path)  # noqa: B023
        yield running


@pytest.fixture
def namespace(plane):
    name = f"test-{uuid.uuid4().hex[:8]}"
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    plane.create(name, dump("Namespace", {"name": name, "labels": labels}))
    wait_for(lambda: plane.get(name, "serviceaccounts")["items"])
    return name


def dump(kind, metadata, spec=None):
    return json.dumps({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})


def need(plane, *definitions):
    for name in definitions:
        if plane.attempt("get", "crd", name).returncode:
            lacking(f"the CRD {name} in LORAMUX_CRDS")


def install(plane, namespace, values, *flags):
    if values["mode"] == "cluster":
        need(plane, "rayservices.ray.io")
    render = Render(values, *flags)
    plane.create(namespace, render.text)
    return render


def pod_spec(render, role):
    """With the containers that KubeRay adds, which pod security judges too."""
    spec = copy.deepcopy(render.pods[role]["spec"])
    [own] = spec["containers"]
    if role == "head":
        options = render.ray_cluster["autoscalerOptions"]
        given = {key: options[key] for key in ("securityContext", "env", "volumeMounts", "args")}
        spec["containers"].append({"name": "autoscaler", "image": own["image"], **given})
    elif role != "server":
        copied = {key: own[key] for key in ("image", "securityContext", "env", "volumeMounts")}
        spec["initContainers"] = [{"name": "wait-gcs-ready", **copied}]
    return spec


@pytest.mark.parametrize("mode", [SINGLE, CLUSTER], ids=["single", "cluster"])
@pytest.mark.parametrize(("values", "flags"), [({}, ()), (EXTRAS, GPU)], ids=["default", "everything"])
def test_the_render_and_its_pods_are_accepted(plane, namespace, mode, values, flags):
    render = install(plane, namespace, mode | values, *flags)
    for role, pod in render.pods.items():
        plane.create(namespace, dump("Pod", {"name": role, **pod["metadata"]}, pod_spec(render, role)))
    assert len(plane.get(namespace, "pods")["items"]) == len(render.pods)


def test_the_monitoring_objects_are_accepted(plane, namespace):
    need(plane, "podmonitors.monitoring.coreos.com", "prometheusrules.monitoring.coreos.com")
    install(plane, namespace, SINGLE | MONITORING)
    assert len(plane.get(namespace, "podmonitors,prometheusrules")["items"]) == 2


@pytest.mark.parametrize(
    ("mode", "right", "wrong", "complaint"),
    [
        (SINGLE, "runAsNonRoot: true", "runAsNonRoot: false", "restricted"),
        (CLUSTER, "excludeHeadPodFromServeSvc", "excludeHead", "unknown field"),
    ],
)
def test_this_server_does_refuse_a_bad_render(plane, namespace, mode, right, wrong, complaint):
    if mode is CLUSTER:
        need(plane, "rayservices.ray.io")
    result = plane.try_create(namespace, Render(mode).text.replace(right, wrong))
    assert result.returncode != 0
    assert complaint in result.stderr


def test_kuberays_service_reaches_only_gateways_and_follows_an_upgrade(plane, namespace):
    """The test plays the operator and the kubelet. The endpoints are the real controller's."""
    render = install(plane, namespace, CLUSTER)
    plane.create(namespace, dump("Node", {"name": namespace}))  # A pod on no known node is no endpoint.
    addresses = (f"10.1.0.{number}" for number in range(1, 255))
    for cluster in ("old", "new"):
        for role, pod in render.pods.items():
            name = f"{cluster}-{role}"
            added = {"ray.io/cluster": cluster, "ray.io/serve": str(role != "head").lower()}
            metadata = {"name": name, "labels": pod["metadata"]["labels"] | added}
            plane.create(namespace, dump("Pod", metadata, pod_spec(render, role) | {"nodeName": namespace}))
            ready = [{"type": "Ready", "status": "True"}]
            status = {"phase": "Running", "podIP": next(addresses), "conditions": ready}
            patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": status})]
            plane.kubectl("patch", "--namespace", namespace, "pod", name, *patch)

    def reached():
        return {
            (endpoint["targetRef"]["name"], port["port"])
            for each in plane.get(namespace, "endpointslices")["items"]
            for endpoint in each["endpoints"] or []
            for port in each["ports"] or []
            if endpoint["conditions"]["ready"]
        }

    service = plane.get(namespace, "rayservice", "loramux")["spec"]["serveService"]
    for cluster in ("old", "new"):
        spec = service["spec"] | {"selector": {"ray.io/cluster": cluster, "ray.io/serve": "true"}}
        plane.kubectl(
            "apply", "--namespace", namespace, "-f", "-", input=dump("Service", service["metadata"], spec)
        )
        expected = {(f"{cluster}-gateway", 8000), (f"{cluster}-gateway", 8001)}
        wait_for(lambda: reached() == expected, what=f"the {cluster} gateway alone")  # noqa: B023

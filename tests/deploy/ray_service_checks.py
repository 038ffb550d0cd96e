"""The chart's cluster mode on a real Ray cluster, with PostgreSQL and S3. The tests run in order.

test_ray_service.py runs them, in a network namespace.
"""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from loramux.v1 import inference_pb2
from loramux.v1.inference_pb2_grpc import InferenceServiceStub
from tests.deploy.chart import Render
from tests.deploy.ray_pods import RayService
from tests.support.models import make_adapter
from tests.support.reference import Reference
from tests.support.server import wait_for

TEXT = "My card has not arrived."

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def settings(s3, base_paths):
    return {
        "bases": {"bert": {"model": str(base_paths["bert"]), "threads": 1}},
        "quantization": "none",
        "store": {"blobs": s3.new_prefix(), "s3_endpoint": s3.endpoint},
    }


@pytest.fixture(scope="module")
def service(postgres, s3, settings):
    render = Render({"mode": "cluster", "settings": settings})
    with RayService(render, s3.variables | {"LORAMUX_STORE__DATABASE": postgres.new_database()}) as running:
        for role in ("head", "gateway", "gateway", "engine"):
            running.add_pod(role)
        assert not any(pod.passes_readiness_probe() for pod in running.pods("gateway"))
        running.submit()
        # With no wait: the Service must have endpoints from the moment that KubeRay turns it.
        assert all(pod.passes_readiness_probe() for pod in running.pods("gateway") + running.pods("engine"))
        yield running


@pytest.fixture(scope="module")
def adapter(base_paths, tmp_path_factory):
    folder = make_adapter(base_paths["bert"], tmp_path_factory.mktemp("adapter"))
    return folder, pytest.approx(
        Reference(base_paths["bert"], "text-classification", folder).classify(TEXT), abs=1e-4
    )


@pytest.fixture(scope="module")
def tenant(service, adapter):
    first, second = service.pods("gateway")
    wait_for(lambda: first.is_ready() and second.is_ready())
    tenant = first.new_tenant()
    tenant.upload("intent", "bert", adapter[0])
    wait_for(lambda: second.client(tenant.key).get("/v1/models/intent").is_success)
    return tenant


def classify(client):
    response = client.post("/v1/models/intent/text-classification", json={"inputs": TEXT})
    assert response.is_success, response.text
    return [each["score"] for each in sorted(response.json()[0], key=lambda each: each["label"])]


def test_every_gateway_answers_over_rest_and_grpc(service, tenant, adapter):
    for pod in service.pods("gateway"):
        assert classify(pod.client(tenant.key)) == adapter[1]
        with grpc.insecure_channel(pod.grpc_target) as channel:
            request = inference_pb2.ClassifyRequest(model="intent", texts=[TEXT])
            [result] = (
                InferenceServiceStub(channel).Classify(request, metadata=tenant.metadata, timeout=60).results
            )
        assert [each.score for each in sorted(result.labels, key=lambda each: each.label)] == adapter[1]


def test_replicas_land_on_their_own_pods_and_log_there(service):
    placed = [(len(pod.replicas("gateway")), len(pod.replicas("engine-bert"))) for pod in service.nodes]
    assert placed == [(0, 0), (1, 0), (1, 0), (0, 1)]
    assert '"event":"base_loaded"' in service.pods("engine")[0].output
    wait_for(lambda: all('"event":"ready"' in pod.output for pod in service.pods("gateway")))


def test_the_head_wants_its_token_and_has_the_file_that_keeps_it_from_cloud_metadata(service):
    [head] = service.pods("head")
    assert head.anonymous.get(service.applications_url).status_code == 401
    assert (head.home / "ray_bootstrap_config.yaml").read_text() == "{}\n"


def test_the_autoscalers_command_finds_the_head(service):
    # Its next step is to read a service account's token, and there is none here.
    assert "kubernetes.io/serviceaccount" in service.try_autoscaler()


def test_bases_are_added_resized_and_removed_with_no_failed_request(
    service, settings, tenant, adapter, base_paths
):
    def submit(**bases):
        service.submit(Render({"mode": "cluster", "settings": settings | {"bases": bases}}))

    def load():
        while not stop.wait(0.05):
            assert classify(tenant.http) == adapter[1]

    def generate():
        body = {"inputs": TEXT, "parameters": {"max_new_tokens": 2}}
        return tenant.http.post("/v1/models/llama/text-generation", json=body).status_code

    bert, stop = settings["bases"]["bert"], threading.Event()
    llama = {
        "model": str(base_paths["llama"]),
        "tensor_parallel": 2,
        "cpus": 0,
        "replicas": {"min": 0, "max": 1},
    }
    before = service.replicas("gateway") + service.replicas("engine-bert")
    with ThreadPoolExecutor(1) as threads:
        loading = threads.submit(load)
        try:
            submit(bert=bert | {"replicas": {"min": 2, "max": 2}}, llama=llama)
            wait_for(lambda: len(service.replicas("engine-bert")) == 2, 120)
            assert set(before) < set(service.replicas("gateway") + service.replicas("engine-bert"))
            wait_for(lambda: generate() == 200, 120)
            submit(bert=bert | {"replicas": {"max": 1}})
            wait_for(lambda: generate() == 404 and len(service.replicas("engine-bert")) == 1, 120)
        finally:
            stop.set()
        loading.result()


def test_an_engine_pod_that_is_stopped_hands_over_with_no_failed_request(service, tenant, adapter):
    [old] = service.pods("engine")
    answered, stop = Counter(), threading.Event()

    def load():
        while not stop.wait(0.05):
            assert classify(tenant.http) == adapter[1]
            answered["after" if old.process.poll() is not None else "before"] += 1

    with ThreadPoolExecutor(1) as threads:
        loading = threads.submit(load)
        try:
            old.process.terminate()
            new = service.add_pod("engine")  # as the autoscaler would, for the replica that now waits
            wait_for(lambda: answered["after"] > 10 or loading.done(), 240, "the old pod to end")
        finally:
            stop.set()
        loading.result()
    assert answered["before"] > 10
    assert len(new.replicas("engine-bert")) == 1


def test_a_gateway_pod_that_is_stopped_finishes_the_request_it_has(service, tenant):
    old = service.pods("gateway")[1]

    def slow_body():
        yield b'{"inputs": '
        old.process.terminate()
        wait_for(lambda: '"event":"draining"' in old.output, 25, "the drain")
        wait_for(lambda: not old.passes_readiness_probe())
        yield b'"Hello"}'

    response = old.client(tenant.key).post("/v1/models/intent/text-classification", content=slow_body())
    assert response.status_code == 200
    old.process.wait(60)

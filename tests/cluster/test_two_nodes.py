"""Two nodes, two gateways, autoscaled engines, PostgreSQL and S3, under load that never stops.

The tests share one cluster and run in order. Each leaves it whole again.
"""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from loramux.store.s3 import S3Blobs
from tests.cluster.nodes import Cluster
from tests.support.models import make_adapter
from tests.support.reference import Reference
from tests.support.server import Tenant, wait_for

TEXT = "My card has not arrived."
HANG_SECONDS = 40

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def cluster(postgres, s3, base_paths):
    with Cluster(s3.variables) as running:
        running.add_node()
        running.add_node()
        replicas = {"min": 1, "max": 2, "target_requests": 0.5, "upscale_seconds": 0, "downscale_seconds": 8}
        running.blobs = s3.new_prefix()
        running.deploy(
            {
                "bases": {"bert": {"model": base_paths["bert"], "replicas": replicas, "threads": 1}},
                "quantization": "none",
                "gateways": 2,
                "data_dir": running.folder / "data",
                "store": {
                    "database": postgres.new_database(),
                    "blobs": running.blobs,
                    "s3_endpoint": s3.endpoint,
                },
            }
        )
        wait_for(lambda: all(node.is_ready() for node in running.nodes), what="both gateways")
        yield running


@pytest.fixture(scope="module")
def adapters(base_paths, tmp_path_factory):
    folders = [
        make_adapter(base_paths["bert"], tmp_path_factory.mktemp("head"), seed=seed) for seed in range(3)
    ]
    return [
        (folder, Reference(base_paths["bert"], "text-classification", folder).classify(TEXT))
        for folder in folders
    ]


@pytest.fixture(scope="module")
def tenants(cluster, adapters):
    """One tenant, as a client of each gateway. It has `intent`, uploaded to the first."""
    first = cluster.nodes[0].new_tenant()
    first.upload("intent", "bert", adapters[0][0])
    second = Tenant(first.id, first.name, first.key, cluster.nodes[1].client(first.key))
    wait_for(lambda: ask(second, "intent", adapters[0][1]) == 200, 2, "the other gateway to know of it")
    return [first, second]


def ask(tenant, model, scores, count=1):
    """The status, or "refused". Fails on a wrong answer, and on a request that hangs."""
    try:
        response = tenant.http.post(
            f"/v1/models/{model}/text-classification", json={"inputs": [TEXT] * count}, timeout=HANG_SECONDS
        )
    except (httpx.NetworkError, httpx.RemoteProtocolError):
        return "refused"
    if response.status_code == 200:
        results = response.json()
        assert len(results) == count
        for result in (results[0], results[-1]):
            found = [each["score"] for each in sorted(result, key=lambda each: each["label"])]
            assert found == pytest.approx(scores, abs=1e-4)
    return response.status_code


class Load:
    """Three clients on each gateway, for the length of a block."""

    def __init__(self, tenants, scores):
        self.outcomes = [Counter() for _ in tenants]  # by gateway
        self._tenants, self._scores = tenants, scores
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(3 * len(tenants))

    def __enter__(self):
        self._clients = [
            self._threads.submit(self._run, index % 2) for index in range(3 * len(self._tenants))
        ]
        self.keep_going()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def keep_going(self):
        """Wait for more right answers from every gateway."""
        before = [each[200] for each in self.outcomes]
        wait_for(
            lambda: all(each[200] > count + 10 for each, count in zip(self.outcomes, before, strict=True)), 90
        )

    def statuses(self):
        return [set(each) for each in self.outcomes]

    def _run(self, index):
        while not self._stop.is_set():
            status = ask(self._tenants[index], "intent", self._scores, count=128)
            with self._lock:
                self.outcomes[index][status] += 1
            if status != 200:
                time.sleep(0.1)


@pytest.fixture
def load(tenants, adapters):
    with Load(tenants, adapters[0][1]) as running:
        yield running


def total(cluster, name):
    return sum(node.metric(name, base="bert") for node in cluster.nodes)


def wait_for_two_warm_replicas(cluster):
    def both_are_warm():
        time.sleep(0.5)
        return total(cluster, "engine_replicas") == total(cluster, "adapters_resident") == 2

    wait_for(both_are_warm, 180)


def test_an_upload_is_served_by_every_gateway_and_by_a_replica_that_autoscaling_adds(
    cluster, tenants, adapters
):
    assert [len(node.replicas("gateway")) for node in cluster.nodes] == [1, 1]
    assert len(cluster.replicas("engine-bert")) == 1
    with Load(tenants, adapters[0][1]) as load:
        wait_for_two_warm_replicas(cluster)
        load.keep_going()
    assert load.statuses() == [{200}, {200}]
    assert len(cluster.replicas("engine-bert")) == 2
    assert total(cluster, "requests_total") >= sum(each[200] for each in load.outcomes)


def test_both_gateways_together_hold_a_tenant_to_its_rate(cluster):
    def flood(client, seconds):
        until, admitted = time.monotonic() + seconds, 0
        while time.monotonic() < until:
            response = client.post("/v1/models/bert/feature-extraction", json={"inputs": TEXT})
            admitted += response.status_code == 200
            time.sleep(0.02)
        return admitted

    key = cluster.nodes[0].new_tenant(requests_per_second=10).key
    clients = [node.client(key) for node in cluster.nodes] * 2
    with ThreadPoolExecutor(len(clients)) as threads:
        assert all(threads.map(flood, clients, [3] * len(clients)))  # The burst, which each gateway allows.
        assert sum(threads.map(flood, clients, [6] * len(clients))) == pytest.approx(60, rel=0.2)


def test_killing_an_engine_fails_no_request(cluster, load):
    wait_for_two_warm_replicas(cluster)
    victim = cluster.replicas("engine-bert")[0]
    victim.kill()
    wait_for(lambda: total(cluster, "engine_replicas") == 1)
    wait_for_two_warm_replicas(cluster)
    assert victim not in cluster.replicas("engine-bert")
    assert load.statuses() == [{200}, {200}]


@pytest.mark.large
def test_a_killed_gateway_returns_and_the_other_never_notices(cluster, load):
    [victim] = cluster.nodes[1].replicas("gateway")
    victim.kill()
    wait_for(lambda: load.outcomes[1]["refused"])
    wait_for(cluster.nodes[1].is_ready, 120)
    load.keep_going()
    assert load.statuses()[0] == {200}
    assert load.statuses()[1] <= {200, "refused", 503}


@pytest.mark.large
def test_without_the_database_requests_go_on_and_changes_get_503(cluster, load, postgres, tenants, adapters):
    postgres.stop()
    try:
        for node, tenant in zip(cluster.nodes, tenants, strict=True):
            wait_for(lambda: node.anonymous.get("/readyz").json()["store"] == "stale")  # noqa: B023
            assert node.is_ready()
            assert tenant.try_upload("other", "bert", adapters[1][0]).status_code == 503
            assert tenant.http.delete("/v1/adapters/intent").status_code == 503
            assert node.admin.post("/v1/tenants", json={"name": "new"}).status_code == 503
        load.keep_going()
    finally:
        postgres.start()
    tenants[1].upload("other", "bert", adapters[1][0])
    wait_for(lambda: ask(tenants[0], "other", adapters[1][1]) == 200, 2)
    assert load.statuses() == [{200}, {200}]


@pytest.mark.large
def test_without_the_blob_store_warm_adapters_go_on(cluster, load, s3, tenants, adapters):
    tenants[0].upload("cold", "bert", adapters[2][0])
    s3.stop()
    try:
        assert ask(tenants[0], "cold", adapters[2][1]) == 503
        assert tenants[0].try_upload("cold", "bert", adapters[1][0]).status_code == 503
        load.keep_going()
        assert load.statuses() == [{200}, {200}]
    finally:
        s3.start()
    wait_for(lambda: ask(tenants[1], "cold", adapters[2][1]) == 200, 60)
    assert tenants[0].upload("cold", "bert", adapters[1][0])["version"] == 2


def test_a_canary_that_fails_is_rolled_back_once(cluster, s3, tenants, adapters, base_paths, monkeypatch):
    def guard():
        return tenants[1].http.get("/v1/adapters/guarded").json()["guard"]

    tenants[0].upload("guarded", "bert", adapters[0][0])
    lost = make_adapter(base_paths["bert"], cluster.folder / "lost", seed=9)
    digest = tenants[0].upload("guarded", "bert", lost, activate=False)["digest"]
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    blobs = S3Blobs(cluster.blobs, s3.endpoint)
    for key in blobs.keys(f"tenants/{tenants[0].id}/{digest}"):
        blobs.delete(key)
    rule = {"weights": {"1": 70, "2": 30}, "guard": {"max_error_rate": 0.05}}
    tenants[0].http.put("/v1/adapters/guarded/traffic", json=rule).raise_for_status()
    wait_for(lambda: [ask(tenant, "guarded", adapters[0][1]) for tenant in tenants] and not guard(), 30)
    for tenant in tenants:
        tenant.http.get("/v1/usage")  # Each gateway has then written its counts, and judged them.
    history = tenants[0].http.get("/v1/adapters/guarded/history").json()["items"]
    assert [line["detail"]["traffic"] for line in history if line["action"] == "rollback"] == [{"1": 100}]


def test_scaling_down_fails_no_request(cluster, tenants, adapters):
    def one_is_left():
        assert [ask(tenant, "intent", adapters[0][1]) for tenant in tenants] == [200, 200]
        time.sleep(0.3)
        return len(cluster.replicas("engine-bert")) == 1

    wait_for(one_is_left, 120)
    assert one_is_left()

"""SIGHUP, and scaling to zero, on real Ray with toy engines. The tests share a server and run in order."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway import toy
from tests.serving.test_launcher import classify, toy_server
from tests.support.server import wait_for

SLEEPY = {"min": 0, "max": 1, "upscale_seconds": 0, "downscale_seconds": 1}


@pytest.fixture(scope="module")
def changing(tmp_path_factory):
    with toy_server(tmp_path_factory.mktemp("changing")) as server:
        yield server


@pytest.fixture(scope="module")
def customer(changing):
    tenant = changing.new_tenant()
    tenant.upload("intent", "toy", toy.write_adapter(changing.folder / "first", "first"))
    return tenant


@pytest.fixture(autouse=True)
def undisturbed(changing, customer):
    """All through each test, base `toy` answers rightly, from the same processes."""

    def ask():
        while not stop.wait(0.02):
            assert classify(customer).raise_for_status().json()[0][0]["label"] == "first"

    stop, before = threading.Event(), changing.replicas("engine-toy") + changing.replicas("gateway")
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(ask) for _ in range(2)]
        yield
        stop.set()
    for client in clients:
        client.result()
    assert changing.replicas("engine-toy") + changing.replicas("gateway") == before


def reload(server, **settings):
    """The log line that says how it went. `bases` are those beside `toy`."""

    def outcomes():
        return [line for line in server.logs if line["event"] in ("reloaded", "reload_failed")]

    earlier, bases = len(outcomes()), {"toy": server.config["bases"]["toy"]} | settings.pop("bases", {})
    server.write_settings(server.config | settings | {"bases": bases})
    server.process.send_signal(signal.SIGHUP)
    return wait_for(lambda: outcomes()[earlier:], 120)[0]


def base(server, model="toy", **settings):
    (server.folder / model).mkdir(exist_ok=True)
    return {"model": server.folder / model, **settings}


def states(server):
    return server.anonymous.get("/readyz").json()["bases"]


def ask_bare(tenant, name):
    return tenant.http.post(f"/v1/models/{name}/text-classification", json={"inputs": "hello"})


def test_a_base_is_added_resized_and_removed(changing, customer):
    assert reload(changing, bases={"new": base(changing)})["bases"] == ["toy", "new"]
    wait_for(lambda: states(changing) == {"toy": "ready", "new": "ready"})
    customer.upload("other", "new", toy.write_adapter(changing.folder / "second", "second"))
    assert ask_bare(customer, "other").json()[0][0]["label"] == "second"

    assert reload(changing, bases={"new": base(changing, replicas=2)})["event"] == "reloaded"
    assert ask_bare(customer, "other").status_code == 200
    wait_for(
        lambda: changing.metric("engine_replicas", base="new") == len(changing.replicas("engine-new")) == 2
    )

    assert reload(changing)["bases"] == ["toy"]
    wait_for(lambda: states(changing) == {"toy": "ready"} and not changing.replicas("engine-new"))
    assert "`new`" in ask_bare(customer, "other").json()["error"]


def test_a_bad_file_changes_nothing(changing):
    for settings, reason in [
        ({"bases": {"new": base(changing, quantisation="nf4")}}, "Unknown setting `bases.new.quantisation`"),
        ({"bases": {"new": {"model": "/no/such/model"}}}, "/no/such/model does not exist"),
        ({"bases": {"new": base(changing, cpus=1000)}}, "reserve 1000 of `CPU`"),
        ({"bases": {"new": base(changing)}, "drain_seconds": 7}, "Restart to change `drain_seconds`"),
        ({"bases": {"new": base(changing, "too-big")}}, "could not start"),
    ]:
        outcome = reload(changing, **settings)
        assert outcome["event"] == "reload_failed"
        assert reason in outcome["reason"]
        wait_for(lambda: states(changing) == {"toy": "ready"})


@pytest.mark.large
def test_an_idle_base_gives_up_its_process_and_a_request_brings_it_back(changing, customer):
    reload(changing, bases={"rare": base(changing, replicas=SLEEPY)})
    wait_for(lambda: states(changing).get("rare") == "idle")
    assert changing.is_ready() and not changing.replicas("engine-rare")
    served_by = set()
    for _ in range(2):
        served_by.add(ask_bare(customer, "rare").raise_for_status().json()[0][1]["label"])
        wait_for(lambda: states(changing)["rare"] == "idle" and not changing.replicas("engine-rare"), 60)
    assert len(served_by) == 2

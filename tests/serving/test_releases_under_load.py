"""Releases on the shared server, with real engines, held against PEFT."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import make_adapter
from tests.support.reference import Reference
from tests.support.server import files_under, wait_for

TEXT = "My card has not arrived."
PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def classifiers(base_paths, tmp_path_factory):
    """Adapters of one size, each with its probabilities for TEXT."""
    folders = [
        make_adapter(base_paths["bert"], tmp_path_factory.mktemp("head"), seed=seed) for seed in range(5)
    ]
    return [
        (folder, Reference(base_paths["bert"], "text-classification", folder).classify(TEXT))
        for folder in folders
    ]


def classify(tenant, model):
    response = tenant.http.post(f"/v1/models/{model}/text-classification", json={"inputs": TEXT})
    assert response.status_code == 200, response.text
    scores = [each["score"] for each in sorted(response.json()[0], key=lambda each: each["label"])]
    return response.headers["X-Loramux-Model"], scores


def files_of(server, tenant):
    return files_under(server.data_dir / "blobs" / "tenants" / tenant.id)


def test_fifty_swaps_under_load_fail_nothing_and_every_answer_is_its_versions(tenant, classifiers):
    tenant.upload("intent", "bert", classifiers[0][0])
    expected = {"intent@1": classifiers[0][1]}
    stop = threading.Event()

    def keep_asking():
        answers = []
        while not stop.is_set():
            answers.append(classify(tenant, "intent"))
        return answers

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            for swap in range(1, 51):
                folder, scores = classifiers[swap % len(classifiers)]
                version = tenant.upload("intent", "bert", folder)["version"]
                expected[f"intent@{version}"] = scores
                assert version == swap + 1
                assert classify(tenant, "intent")[0] == f"intent@{version}"
                tenant.http.delete(f"/v1/adapters/intent/versions/{version - 1}").raise_for_status()
        finally:
            stop.set()
    answers = [answer for client in clients for answer in client.result()]
    assert len({model for model, _ in answers}) > 25
    for model, scores in answers:
        assert scores == pytest.approx(expected[model], abs=1e-4)


def test_an_adapter_made_again_under_its_name_has_nothing_of_the_old_one(
    tenant, classifiers, base_paths, tmp_path
):
    tenant.upload("intent", "bert", classifiers[0][0])
    assert classify(tenant, "intent") == ("intent@1", pytest.approx(classifiers[0][1], abs=1e-4))
    tenant.http.delete("/v1/adapters/intent").raise_for_status()

    tenant.upload(
        "intent", "bert", make_adapter(base_paths["bert"], tmp_path, seed=1, labels=["a", "b", "c"])
    )
    assert classify(tenant, "intent") == ("intent@2", pytest.approx(classifiers[1][1], abs=1e-4))
    [result] = tenant.http.post("/v1/models/intent/text-classification", json={"inputs": TEXT}).json()
    assert {each["label"] for each in result} == {"a", "b", "c"}
    assert (
        tenant.http.post("/v1/models/intent@1/text-classification", json={"inputs": TEXT}).status_code == 404
    )


def test_a_stream_is_undisturbed_by_a_swap_and_a_delete(server, tenant, base_paths, tmp_path):
    first, second = (
        make_adapter(base_paths["llama"], tmp_path / str(seed), "text-generation", seed) for seed in (1, 2)
    )
    tenant.upload("story", "llama", first)
    request = {"model": "story", "prompt": PROMPT, "max_tokens": 400, "temperature": 0, "ignore_eos": True}
    undisturbed = (
        tenant.http.post("/v1/completions", json=request).raise_for_status().json()["choices"][0]["text"]
    )

    with tenant.http.stream("POST", "/v1/completions", json=request | {"stream": True}) as response:
        lines = response.iter_lines()
        events = [next(lines)]
        tenant.upload("story", "llama", second)
        tenant.http.delete("/v1/adapters/story").raise_for_status()
        events += lines
    chunks = [json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data: {")]
    assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == undisturbed
    wait_for(lambda: not files_of(server, tenant), what="the weights to be erased")


def test_a_damaged_blob_is_never_served_and_an_upload_mends_it(server, tenant, classifiers):
    folder, scores = classifiers[0]
    tenant.upload("intent", "bert", folder)
    [blob] = files_of(server, tenant)
    damaged = bytearray(blob.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    blob.write_bytes(damaged)

    answer = tenant.http.post("/v1/models/intent/text-classification", json={"inputs": TEXT})
    archive = tenant.http.get("/v1/adapters/intent/versions/1/archive")
    for response in (answer, archive):
        assert response.status_code == 503
        assert "damaged" in response.json()["error"]

    assert tenant.try_upload("intent", "bert", folder).status_code == 200
    assert classify(tenant, "intent") == ("intent@1", pytest.approx(scores, abs=1e-4))


@pytest.mark.large
def test_two_hundred_cycles_leave_no_memory_disk_or_series(server, tenant, classifiers):
    def cycle(count):
        for index in range(count):
            folder, scores = classifiers[index % len(classifiers)]
            name = f"cycle-{count}-{index}"
            tenant.upload(name, "bert", folder)
            assert classify(tenant, name)[1] == pytest.approx(scores, abs=1e-4)
            tenant.http.delete(f"/v1/adapters/{name}").raise_for_status()
        wait_for(lambda: not files_of(server, tenant), what="the weights to be erased")
        series = [sample for sample in server.samples() if sample.labels.get("tenant") == tenant.name]
        replicas = [*server.replicas("gateway"), *server.replicas("engine-bert")]
        assert len(replicas) == 2
        return (
            len(series),
            sum(each.memory_info().rss for each in replicas),
            sum(each.num_fds() for each in replicas),
        )

    time.sleep(1.5)  # for engines to report what earlier tests loaded
    resident = server.metric("adapters_resident", base="bert")
    series, memory, descriptors = cycle(40)
    later_series, later_memory, later_descriptors = cycle(160)
    assert later_series == series
    assert later_memory - memory < 24 << 20
    assert later_descriptors - descriptors < 10
    assert not list((server.data_dir / "scratch").rglob("*.safetensors"))
    wait_for(lambda: server.metric("adapters_resident", base="bert") <= resident, what="engines to forget")


def test_the_gateway_never_loads_torch(server, tenant, classifiers):
    tenant.upload("intent", "bert", classifiers[0][0])
    classify(tenant, "intent")

    def has_torch(deployment):
        [replica] = server.replicas(deployment)
        return any("libtorch" in each.path for each in replica.memory_maps())

    assert has_torch("engine-bert")
    assert not has_torch("gateway")

"""Tensor parallelism on real Ray, with a worker process for each shard."""

import ipaddress
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

from tests.support.models import make_adapter
from tests.support.parity import TEXTS
from tests.support.server import Server, listening_addresses, living, wait_for

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def serving(folder, model, workers):
    bases = {
        name: {"model": model, "tensor_parallel": count, "threads": 1, "kv_cache_bytes": 1 << 26}
        for name, count in workers.items()
    }
    return Server(folder, {"bases": bases, "quantization": "none"})


def workers_of(server):
    return [one for one in living(server.processes()) if "ray::EngineWorker" in " ".join(one.cmdline())]


def write(tenant, model, text, **options):
    body = {"model": model, "prompt": text, "temperature": 0, "max_tokens": 24} | options
    return tenant.http.post("/v1/completions", json=body)


@pytest.mark.large
def test_the_death_of_a_worker_fails_its_callers_and_the_whole_group_is_replaced(base_paths, tmp_path):
    def stream(text):
        body = {"model": "split", "prompt": text, "max_tokens": 3000, "ignore_eos": True, "stream": True}
        with tenant.http.stream("POST", "/v1/completions", json=body, timeout=20) as response:
            lines = filter(None, response.iter_lines())
            begun.put(next(lines))
            return [line for line in lines if line != "data: [DONE]"][-1]

    with serving(tmp_path, base_paths["llama"], {"split": 2}) as server, ThreadPoolExecutor() as threads:
        tenant, begun = server.new_tenant(), queue.SimpleQueue()
        hosts = {host for host, _ in listening_addresses(server.processes())}
        assert all(ipaddress.ip_address(host).is_loopback for host in hosts)
        before = write(tenant, "split", TEXTS[0]).raise_for_status().json()["choices"]
        [worker], [leader] = workers_of(server), server.replicas("engine-split")
        streams = [threads.submit(stream, text) for text in TEXTS[:3]]
        for _ in streams:
            begun.get(timeout=60)
        worker.kill()
        for one in streams:
            assert json.loads(one.result().removeprefix("data:"))["error"]["code"] == "unavailable"
        wait_for(lambda: not living([leader]) and server.is_ready(), 120)
        assert write(tenant, "split", TEXTS[0]).json()["choices"] == before
        assert len(workers_of(server)) == 1


@pytest.mark.large
def test_a_published_model_writes_the_same_on_three_workers_as_on_one(tmp_path):
    with serving(tmp_path, PUBLISHED, {"whole": 1, "split": 3}) as server, ThreadPoolExecutor(12) as threads:
        tenant, found = server.new_tenant(), {}
        for name, dora in (("lora", False), ("dora", True)):
            config = peft.LoraConfig(target_modules="all-linear", use_dora=dora)
            folder = make_adapter(PUBLISHED, tmp_path / name, "text-generation", int(dora), config=config)
            for base in ("whole", "split"):
                tenant.upload(f"{base}-{name}", base, folder)
        for base in ("whole", "split"):
            asked = [(base + kind, text) for kind in ("", "-lora", "-dora") for text in TEXTS]
            answers = threads.map(lambda pair: write(tenant, *pair, logprobs=0).raise_for_status(), asked)
            found[base] = [answer.json()["choices"][0]["logprobs"]["tokens"] for answer in answers]
        assert found["split"] == found["whole"]
        assert len(set(map(tuple, found["whole"]))) > 2 * len(TEXTS)
        assert len(workers_of(server)) == 2

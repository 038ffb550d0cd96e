"""The real server under crowds, deadlines, clients that leave, and requests that are too big."""

import contextlib
import itertools
import json
import os
import queue
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode

from loramux.v1 import adapters_pb2
from loramux.v1 import inference_pb2 as pb
from tests.api.rpcs import Rpcs
from tests.api.zoo import MASKED, PROMPT, TEXTS, close_to, fields_of
from tests.support.server import wait_for

MIB = 1 << 20
LONG = {"num_return_sequences": 32, "ignore_eos": True}


@contextlib.contextmanager
def gateway_grows_less_than(server, limit_bytes: int) -> Iterator[None]:
    [gateway] = server.replicas("gateway")
    sizes = [gateway.memory_info().rss]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(gateway.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    assert max(sizes) - sizes[0] < limit_bytes


def test_32_clients_on_mixed_tasks(zoo):
    [masks], labels = zoo.expected_masks(MASKED), zoo.expected_labels(TEXTS[0])
    tags, text = zoo.expected_tags(TEXTS[1]), zoo.expected_generation(PROMPT, 6).text
    tagging = {"aggregation_strategy": "none", "ignore_labels": []}
    writing = {"model": "writer", "prompt": PROMPT, "max_new_tokens": 6}
    cases = [
        (lambda: zoo.post("filler", "fill-mask", MASKED), masks),
        (lambda: zoo.post("intent", "text-classification", TEXTS[0])[0], labels),
        (lambda: fields_of(zoo.post("entities", "token-classification", TEXTS[1], **tagging), tags), tags),
        (lambda: zoo.post("writer", "text-generation", PROMPT, max_new_tokens=6)[0]["generated_text"], text),
        (
            lambda: fields_of(zoo.rpc("Classify", model="intent", texts=TEXTS).results[0].labels, labels),
            labels,
        ),
        (lambda: "".join(each.results[0].text for each in zoo.rpc("GenerateStream", **writing)[:-1]), text),
    ] * 32
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda case: case[0](), cases))
    assert answers == close_to([expected for _, expected in cases])


def test_missed_deadlines_leave_no_trace(zoo):
    expected = zoo.expected_generation(PROMPT, 2).text

    def patient(_: int) -> str:
        return zoo.post("writer", "text-generation", PROMPT, max_new_tokens=2)[0]["generated_text"]

    def hasty(number: int) -> int | StatusCode:
        if number % 2:
            body = {"inputs": PROMPT, "parameters": LONG}
            url = "/v1/models/writer/text-generation"
            return zoo.tenant.http.post(url, json=body, headers={"x-request-timeout": "0.01"}).status_code
        with pytest.raises(grpc.RpcError) as raised:
            zoo.rpc.send(
                "Generate", [pb.GenerateRequest(model="writer", prompt=PROMPT, parameters=LONG)], 0.01
            )
        return raised.value.code()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(patient, range(100))) == [expected] * 100
        assert list(pool.map(hasty, range(100))) == [StatusCode.DEADLINE_EXCEEDED, 504] * 50
        assert list(pool.map(patient, range(100))) == [expected] * 100


def test_a_call_that_is_late_before_its_message_is_counted_but_not_as_invalid(server, channel):
    tenant, messages = server.new_tenant(), queue.Queue()
    classify = channel.stream_unary("/loramux.v1.InferenceService/Classify")
    metadata = [("authorization", f"Bearer {tenant.key}")]
    calls = [classify.future(iter(messages.get, None), timeout=1, metadata=metadata) for _ in range(20)]
    codes = {call.exception(20).code() for call in calls}
    for _ in calls:
        messages.put(None)
    assert codes == {StatusCode.DEADLINE_EXCEEDED}
    wait_for(lambda: server.metric("requests_total", tenant=tenant.name) == len(calls))
    assert server.metric("requests_total", tenant=tenant.name, status="invalid_input") == 0


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
@pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])
def test_leaving_stops_the_work_and_frees_the_slot(server, channel, protocol, stream):
    tenant = server.new_tenant(max_concurrent_requests=1)
    parameters = LONG | {"num_return_sequences": 128}

    def probe() -> int:
        body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 1}}
        return tenant.http.post("/v1/models/llama/text-generation", json=body).status_code

    wait_for(lambda: server.metric("kv_cache_usage_ratio", base="llama") == 0)
    if protocol == "rest":
        body = json.dumps({"inputs": [PROMPT] * 4, "parameters": parameters, "stream": stream})
        head = f"POST /v1/models/llama/text-generation HTTP/1.1\r\nhost: h\r\nauthorization: Bearer {tenant.key}\r\n"
        connection = socket.create_connection(("127.0.0.1", server.http_port))
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        leave = connection.close
    else:
        request = pb.GenerateRequest(model="llama", prompt=PROMPT, parameters=parameters)
        leave = Rpcs(channel, tenant.key).start("GenerateStream" if stream else "Generate", [request]).cancel
    wait_for(lambda: server.metric("kv_cache_usage_ratio", base="llama") > 0)
    assert probe() == 429

    leave()
    wait_for(lambda: server.metric("requests_total", tenant=tenant.name, status="cancelled") == 1)
    assert probe() == 200
    wait_for(lambda: server.metric("kv_cache_usage_ratio", base="llama") == 0, 5)
    assert server.metric("requests_running", base="llama") == 0


def test_one_request_too_many_is_refused_with_the_reason(server, channel):
    tenant = server.new_tenant(max_concurrent_requests=1)
    url = "/v1/models/llama/text-generation"
    wait_for(lambda: server.metric("kv_cache_usage_ratio", base="llama") == 0)
    request = pb.GenerateRequest(
        model="llama", prompt=PROMPT, parameters=LONG | {"num_return_sequences": 128}
    )
    running = Rpcs(channel, tenant.key).start("Generate", [request])
    wait_for(lambda: server.metric("kv_cache_usage_ratio", base="llama") > 0)

    refusal = tenant.http.post(url, json={"inputs": "a" * 4 * MIB})
    running.cancel()

    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert "max_concurrent_requests" in refusal.text
    assert server.metric("requests_total", tenant=tenant.name, base="llama", status="rate_limited") == 1


def test_bodies_that_are_too_big_or_too_deep_cost_little(server, zoo):
    url = "/v1/models/intent/text-classification"
    cases = [
        (b" " * (8 * MIB + 1), 413),
        (itertools.repeat(b" " * MIB, 200), 413),
        (b"[" * 200_000, 400),
        (b"[" * 100_000 + b"]" * 100_000, 400),
        (b"[" * (8 * MIB), 413),
        (b'{"inputs": [' + b"[]," * 2_700_000 + b"[]]}", 413),
        (b'{"inputs": [' + b"0," * 4_000_000 + b"0]}", 413),
        (b'{"inputs": "' + b'\\"' * 4_000_000, 400),
        (json.dumps({"inputs": ["a"] * 1025}), 413),
        (json.dumps({"inputs": "a", **{f"k{number}": 1 for number in range(200_000)}}), 400),
    ]
    with gateway_grows_less_than(server, 100 * MIB):
        statuses = [zoo.tenant.http.post(url, content=body).status_code for body, _ in cases]
    # protobuf takes about 40 bytes for each of these texts before they can be counted.
    with gateway_grows_less_than(server, 128 * MIB):
        too_big = zoo.rpc.refusal("Classify", model="intent", texts=["a" * 9 * MIB])
        too_many = zoo.rpc.refusal("Classify", model="intent", texts=["ab"] * 2_000_000)
    assert statuses == [status for _, status in cases]
    assert (too_big.code(), too_many.code()) == (StatusCode.RESOURCE_EXHAUSTED, StatusCode.INVALID_ARGUMENT)
    assert zoo.post("intent", "text-classification", TEXTS[0]) == close_to([zoo.expected_labels(TEXTS[0])])


def test_a_large_upload_does_not_grow_memory(server, zoo, tenant, channel):
    """A Trainer checkpoint: a small adapter beside 300 MiB of optimizer state."""
    files = {path.name: [path.read_bytes()] for path in zoo.folders["intent"].iterdir()}
    files["optimizer.pt"] = [os.urandom(MIB)] * 300

    def form() -> Iterator[bytes]:
        for name, chunks in files.items():
            head = f'--edge\r\ncontent-disposition: form-data; name="files"; filename="{name}"\r\n\r\n'
            yield from (head.encode(), *chunks, b"\r\n")
        yield b"--edge--\r\n"

    def messages() -> Iterator[adapters_pb2.UploadVersionRequest]:
        yield adapters_pb2.UploadVersionRequest(header={"name": "b", "base": "bert"})
        for name, chunks in files.items():
            yield from (
                adapters_pb2.UploadVersionRequest(chunk={"path": name, "data": data}) for data in chunks
            )

    headers = {"content-type": "multipart/form-data; boundary=edge"}
    with gateway_grows_less_than(server, 60 * MIB):
        assert (
            tenant.http.post("/v1/adapters/a/versions?base=bert", content=form(), headers=headers).status_code
            == 201
        )
        assert Rpcs(channel, tenant.key).send("UploadVersion", messages()).created

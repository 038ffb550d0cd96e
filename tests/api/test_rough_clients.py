"""Clients that stall, trickle, flood or leave, against a server whose patience is one second."""

import contextlib
import gc
import queue
import socket
import time
import tracemalloc

import grpc
import httpx
import pytest

from loramux.api.connections import MAX_BUFFERED_BYTES
from loramux.errors import NotFound
from loramux.v1 import adapters_pb2, inference_pb2
from loramux.v1.adapters_pb2_grpc import AdapterServiceStub
from loramux.v1.inference_pb2_grpc import InferenceServiceStub
from tests.api.scripted import MAX_ADAPTER_BYTES, STALL_SECONDS
from tests.support.server import wait_for

PROBE = b"GET /healthz HTTP/1.1\r\nhost: h\r\n\r\n"
LAST_PROBE = PROBE.replace(b"host: h", b"host: h\r\nconnection: close")
UPLOAD_HEADER = adapters_pb2.UploadVersionRequest(header={"name": "a", "base": "b"})


def post(body: bytes, length: int | None = None, headers: bytes = b"") -> bytes:
    head = b"POST /v1/models/m/text-generation HTTP/1.1\r\nhost: h\r\n%bcontent-length: %d\r\n\r\n"
    return head % (headers, length or len(body)) + body


def connect(scripted) -> socket.socket:
    return socket.create_connection(("127.0.0.1", scripted.http_port), timeout=20 * STALL_SECONDS)


def read_until_dropped(connection: socket.socket) -> bytes:
    """Raises TimeoutError if the server keeps the connection."""
    received = b""
    with connection, contextlib.suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return received


def test_clients_that_stall_while_sending_are_dropped(scripted):
    openings = [b"", b"GET /hea", b"GET / HTTP/1.1\r\nhost", post(b'{"inputs"', 100), PROBE + b"GET /"]
    connections = [connect(scripted) for _ in openings]
    for connection, opening in zip(connections, openings, strict=True):
        connection.sendall(opening)
    assert httpx.get(f"{scripted.url}/healthz").status_code == 200
    assert [read_until_dropped(connection)[:12] for connection in connections] == [b""] * 4 + [
        b"HTTP/1.1 200"
    ]


@pytest.mark.parametrize(
    ("opening", "drip"),
    [(b"GET / HTTP/1.1\r\nx: ", b"a"), (post(b" ", 100_000), b" "), (post(b" ", 1 << 40), b" " * 4096)],
    ids=["headers", "body", "refused body"],
)
def test_trickling_does_not_keep_a_connection(scripted, opening, drip):
    with connect(scripted) as connection, pytest.raises(ConnectionError):
        connection.sendall(opening)
        for _ in range(200):
            time.sleep(STALL_SECONDS / 10)
            connection.sendall(drip)


def test_slow_senders_and_slow_answers_are_not_stalls(scripted):
    with connect(scripted) as connection:
        body = b'{"inputs": "a"}' + b" " * 20_000
        connection.sendall(post(b"", len(body)))
        for start in range(0, len(body), 2000):
            time.sleep(STALL_SECONDS / 6)
            connection.sendall(body[start : start + 2000])
        wait_for(lambda: scripted.running)
        time.sleep(1.5 * STALL_SECONDS)
        assert scripted.running == 1
    wait_for(lambda: not scripted.running)


def test_a_client_that_stops_reading_is_dropped_and_its_work_stopped(scripted, scripted_channel):
    scripted.token_text = "a" * 200_000
    with connect(scripted) as connection:
        connection.sendall(post(b'{"inputs": "a", "stream": true}'))
        request = inference_pb2.GenerateStreamRequest(model="m", prompt="a")
        messages = InferenceServiceStub(scripted_channel).GenerateStream(request)
        wait_for(lambda: len(scripted.requests) == 2 and not scripted.running)
        assert not read_until_dropped(connection).endswith(b"0\r\n\r\n")
    with pytest.raises(grpc.RpcError) as rpc:
        list(messages)
    assert rpc.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(
    ("value", "status"),
    [(b"a" * 70_000 + b"\r\n\r\n", b"431"), (b"a" * MAX_BUFFERED_BYTES, b"400")],
    ids=["finished", "unfinished"],
)
def test_huge_headers_are_refused(scripted, value, status):
    connection = connect(scripted)
    connection.sendall(b"GET / HTTP/1.1\r\nhost: h\r\nx: " + value)
    assert read_until_dropped(connection).startswith(b"HTTP/1.1 " + status)


def test_pipelined_requests_are_answered(scripted):
    connection = connect(scripted)
    connection.sendall(PROBE * 7 + LAST_PROBE)
    assert read_until_dropped(connection).count(b"200 OK") == 8


def test_a_refusal_does_not_wait_for_a_body_that_awaits_permission(scripted):
    connection = connect(scripted)
    connection.sendall(post(b"", 1 << 30, b"expect: 100-continue\r\n"))
    assert read_until_dropped(connection).startswith(b"HTTP/1.1 413")


def test_an_offer_to_upgrade_does_not_lose_the_body(scripted):
    """Java's HttpClient and `curl --http2` offer h2c on every plain connection."""
    scripted.error = NotFound("Reached the gateway.")
    connection = connect(scripted)
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
    connection.sendall(post(b'{"inputs": "a"}', headers=offer) + LAST_PROBE)
    received = read_until_dropped(connection)
    assert b"Reached the gateway." in received
    assert b"200 OK" in received


def test_refused_bodies_are_freed_without_the_cycle_collector(scripted, scripted_channel):
    megabyte = 1 << 20
    damaged, wrong = b'{"inputs": "' + b"a" * 4 * megabyte, b'{"input": "%b"}' % (b"a" * 4 * megabyte)
    request = inference_pb2.GenerateRequest(prompt="a" * 4 * megabyte, messages=[{}])
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            for body in (damaged, wrong):
                with connect(scripted) as connection:
                    connection.sendall(post(body))
                    assert connection.recv(12) == b"HTTP/1.1 400"
            with pytest.raises(grpc.RpcError, match="exactly one"):
                InferenceServiceStub(scripted_channel).Generate(request)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/loramux/api/*")])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sum(trace.size for trace in held.traces) < 10 * megabyte  # the last call may still be ending


def test_grpc_calls_that_stall_while_sending_end(scripted, scripted_channel):
    silent, stalled = queue.Queue(), queue.Queue()
    stalled.put(UPLOAD_HEADER)
    calls = [
        scripted_channel.stream_unary("/loramux.v1.InferenceService/Classify").future(iter(silent.get, None)),
        AdapterServiceStub(scripted_channel).UploadVersion.future(iter(stalled.get, None)),
    ]
    assert [call.exception(20).code() for call in calls] == [grpc.StatusCode.DEADLINE_EXCEEDED] * 2
    assert scripted.running == scripted.commits == 0
    silent.put(None)
    stalled.put(None)


def test_an_upload_that_is_abandoned_is_never_committed(scripted, scripted_channel):
    for _ in range(20):
        messages = queue.Queue()
        messages.put(UPLOAD_HEADER)
        messages.put(adapters_pb2.UploadVersionRequest(chunk={"path": "adapter_config.json", "data": b"{}"}))
        call = AdapterServiceStub(scripted_channel).UploadVersion.future(iter(messages.get, None))
        wait_for(lambda: scripted.running)
        call.cancel()
        wait_for(lambda: not scripted.running)
        messages.put(None)

    part = b'--b\r\ncontent-disposition: form-data; name="files"; filename="a"\r\n\r\n{}\r\n--b\r\n'
    response = httpx.post(
        f"{scripted.url}/v1/adapters/a/versions?base=b",
        content=part,
        headers={"content-type": "multipart/form-data; boundary=b"},
    )
    assert "closing boundary" in response.json()["error"]
    assert scripted.commits == 0


def test_an_upload_past_the_limit_is_refused_on_the_way(scripted, scripted_channel):
    megabyte = bytes(1 << 20)
    head = b'--b\r\ncontent-disposition: form-data; name="files"; filename="a"\r\n\r\n'
    response = httpx.post(
        f"{scripted.url}/v1/adapters/a/versions?base=b",
        content=iter([head, *[megabyte] * 20]),
        headers={"content-type": "multipart/form-data; boundary=b"},
    )
    assert (response.status_code, response.json()["code"]) == (413, "too_large")

    chunk = adapters_pb2.UploadVersionRequest(chunk={"path": "a", "data": megabyte})
    with pytest.raises(grpc.RpcError) as rpc:
        AdapterServiceStub(scripted_channel).UploadVersion(iter([UPLOAD_HEADER, *[chunk] * 20]))
    assert rpc.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert f"{MAX_ADAPTER_BYTES:,}" in rpc.value.details()
    assert max(path.stat().st_size for path in scripted.folder.glob("*/a")) <= MAX_ADAPTER_BYTES

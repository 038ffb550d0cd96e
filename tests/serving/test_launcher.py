"""`loramux serve` as a process: how it starts, fails, survives and stops. Engines are toys, to start quickly."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.gateway import toy
from tests.support.certificates import make_certificate
from tests.support.server import ADMIN_KEY, Server, Tenant, living, wait_for


def toy_server(folder, model="toy", prefix=(), **config):
    (folder / model).mkdir()
    bases = {"toy": {"model": folder / model}}
    return Server(folder, {"bases": bases, **config}, arguments=["--engine", toy.ENGINE], prefix=prefix)


def classify(tenant, text="hello", **options):
    return tenant.http.post("/v1/models/intent/text-classification", json={"inputs": text}, **options)


def failure_of(server):
    """The one line with which it refuses to start."""
    process, seen = server.launch(), set()
    wait_for(lambda: seen.update(server.processes()) or process.poll() is not None, 120)
    assert process.returncode == 1
    assert not living(seen)
    assert "Traceback" not in server.output
    assert server.output.count("Error") == 1
    return server.output.splitlines()[-1]


def test_a_taken_port_is_one_clear_line(tmp_path):
    server = toy_server(tmp_path)
    with socket.create_server(("127.0.0.1", server.grpc_port), reuse_port=True):
        assert f"Port {server.grpc_port} is in use" in failure_of(server)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"bases": {"bert": {"model": "/no/such/model"}}}, "/no/such/model does not exist"),
        (
            {"bases": {"bert": {"model": "x", "quantisation": "nf4"}}},
            "Unknown setting `bases.bert.quantisation`",
        ),
        ({"store": {"database": "mysql://user:password@localhost/x"}}, "`store.database` must look like"),
    ],
)
def test_a_bad_setting_is_one_clear_line(tmp_path, config, expected):
    assert expected in failure_of(Server(tmp_path, config))


def test_an_engine_that_cannot_load_is_one_clear_line(tmp_path):
    assert (
        failure_of(toy_server(tmp_path, "too-big"))
        == "Error: Base `toy`: too-big needs 900 GiB, and 1 GiB is free."
    )


def test_ray_reaches_nothing_beyond_loopback_and_does_not_outlive_a_killed_launcher(tmp_path):
    # In a network of its own, so that a regression cannot reach anything either.
    isolate = [
        "unshare",
        "--user",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    ]
    trace = ["strace", "-DDD", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", "trace=connect,sendto,sendmsg"]
    prefix = [*isolate, *trace, "-o", str(tmp_path / "trace")]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs strace, ip, and leave to make a network namespace")
    server = toy_server(tmp_path, prefix=prefix).start()
    server.stop(signal.SIGKILL)

    found = re.findall(r'inet_addr\("(.+?)"|inet_pton\(AF_INET6, "(.+?)"', (tmp_path / "trace").read_text())
    addresses = {ipaddress.ip_address((four or six).removeprefix("::ffff:")) for four, six in found}
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server with TLS, leading its own process group. The tests that share it run in order."""
    folder = tmp_path_factory.mktemp("secure")
    tls = make_certificate(folder)
    if not shutil.which("setsid"):
        pytest.skip("needs setsid")
    with toy_server(folder, prefix=["setsid"], tls=tls, access_log=True, drain_seconds=4) as server:
        yield server


@pytest.fixture(scope="module")
def customer(secure) -> Tenant:
    tenant = secure.new_tenant()
    tenant.upload("intent", "toy", toy.write_adapter(secure.folder / "first", "first"))
    return tenant


def test_both_ports_speak_tls_and_nothing_else(secure, customer):
    def check(channel):
        with channel:
            return (
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10).status
            )

    assert f"REST     {secure.url}" in secure.output
    assert classify(customer).json()[0][0]["label"] == "first"
    with pytest.raises(httpx.TransportError):
        secure.anonymous.get(f"http://127.0.0.1:{secure.http_port}/healthz")
    trust = grpc.ssl_channel_credentials(secure.config["tls"]["certificate"].read_bytes())
    assert check(grpc.secure_channel(secure.grpc_target, trust)) == health_pb2.HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError):
        check(grpc.insecure_channel(secure.grpc_target))


def test_logs_reach_stderr_as_json_without_keys_or_text(secure, customer):
    classify(customer, "my private words", headers={"X-Request-Id": "find-me"})
    [line] = wait_for(lambda: [line for line in secure.logs if line.get("request_id") == "find-me"])
    assert (line["tenant"], line["model"], line["status"]) == (customer.name, "intent@1", "ok")
    for secret in ("my private words", customer.key, ADMIN_KEY):
        assert secret not in secure.output


def test_a_stalled_engine_fails_its_callers_and_is_replaced(secure, customer):
    [stalled] = secure.replicas("engine-toy")
    response = classify(customer, "stall")
    assert (response.status_code, "Retry-After" in response.headers) == (503, True)
    assert secure.anonymous.get("/readyz").json()["bases"] == {"toy": "unavailable"}
    wait_for(secure.is_ready, 120)
    assert classify(customer).json()[0][0]["label"] == "first"
    wait_for(lambda: not living([stalled]), 60)


def test_an_acknowledged_upload_survives_the_death_of_every_process(secure, customer):
    def evaluation():
        return customer.http.get("/v1/adapters/gated").json()["versions"][-1]["evaluation"]

    customer.upload("gated", "toy", toy.write_adapter(secure.folder / "right", "echo"))
    examples = [{"inputs": text, "expected": text} for text in ("a", "sleep 2")]
    gate = {"task": "text-classification", "examples": examples, "max_drop": 0}
    customer.http.put("/v1/adapters/gated/gate", json=gate).raise_for_status()
    customer.upload("gated", "toy", toy.write_adapter(secure.folder / "worse", "echo but a"))
    wait_for(lambda: evaluation()["scored"] == 1)  # So the kill comes during a scoring too.
    customer.upload("intent", "toy", toy.write_adapter(secure.folder / "second", "second"))
    secure.kill()
    secure.start()
    response = classify(customer)
    assert (response.headers["X-Loramux-Model"], response.json()[0][0]["label"]) == ("intent@2", "second")
    wait_for(lambda: evaluation()["state"] != "running")
    assert [evaluation()[field] for field in ("state", "score", "live_score")] == ["failed", 0.5, 1]


def test_a_signal_to_the_whole_group_drains_and_leaves_no_process(secure, customer):
    processes, [before] = secure.processes(), customer.http.get("/v1/usage").json()["items"]
    with ThreadPoolExecutor() as threads:
        short, endless = (threads.submit(classify, customer, f"sleep {seconds}") for seconds in (3.5, 600))
        wait_for(lambda: secure.metric("requests_running") == 2)
        os.killpg(secure.process.pid, signal.SIGINT)
        wait_for(lambda: not secure.is_ready())
        assert short.result().status_code == 200
        assert endless.result().status_code == 503
        assert "shutting down" in endless.result().json()["error"]
    assert secure.process.wait(60) == 0
    assert not living(processes)
    assert not list((secure.data_dir / "scratch").iterdir())
    with contextlib.closing(sqlite3.connect(secure.data_dir / "catalog.sqlite")) as catalog:
        counted = catalog.execute("SELECT sum(requests), sum(errors) FROM usage").fetchone()
    assert counted == (before["requests"] + 2, before["errors"] + 1)

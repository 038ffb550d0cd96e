"""What the shared server, with keys on, opens to a caller who has none."""

import contextlib
import ipaddress

import grpc
import httpx

from loramux.v1 import adapters_pb2, inference_pb2, tenants_pb2
from tests.support.models import make_adapter
from tests.support.server import listening_addresses

# Ours, and those of Ray's agents.
PATHS = ["/", "/metrics", "/readyz", "/v1/tenants", "/v1/models", "/v1/adapters", "/logs/", "/api/healthz"]


def over_http(host, port, paths):
    with httpx.Client(timeout=10, trust_env=False, verify=False) as client:
        for path in paths:
            # A port that speaks only gRPC hangs up.
            with contextlib.suppress(httpx.RemoteProtocolError, httpx.ReadError):
                yield client.get(httpx.URL(scheme="http", host=host, port=port, path=path)).text


def over_grpc(target):
    files = [module.DESCRIPTOR for module in (adapters_pb2, inference_pb2, tenants_pb2)]
    methods = [method for file in files for each in file.services_by_name.values() for method in each.methods]
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in methods:
            call = channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
            try:
                yield str(list(call(b"", timeout=10)))
            except grpc.RpcError as error:
                yield error.details()


def test_no_socket_of_the_process_tree_is_wider_than_host(server):
    addresses = listening_addresses(server.processes())
    assert {port for _, port in addresses} > {server.http_port, server.grpc_port, server.metrics_port}
    assert [each for each in addresses if not ipaddress.ip_address(each[0]).is_loopback] == []


def test_no_socket_of_the_process_tree_gives_a_name_without_a_key(server, tenant, base_paths, tmp_path):
    tenant.upload("merger-rumours", "bert", make_adapter(base_paths["bert"], tmp_path))
    tenant.http.post(
        "/v1/models/merger-rumours/text-classification", json={"inputs": "Hi"}
    ).raise_for_status()
    assert server.metric("adapter_requests_total", tenant=tenant.name, adapter="merger-rumours") == 1

    answers = {server.grpc_port: "".join(over_grpc(server.grpc_target))}
    for host, port in listening_addresses(server.processes()):
        local = "127.0.0.1" if ipaddress.ip_address(host).is_unspecified else host
        answers[port] = answers.get(port, "") + "".join(over_http(local, port, PATHS))
    assert "loramux_requests_total{" in answers[server.metrics_port]
    assert all("A key is needed" in answers[port] for port in (server.http_port, server.grpc_port))
    names = (tenant.name, tenant.id, "merger-rumours")
    assert [(port, name) for port, text in answers.items() for name in names if name in text] == []

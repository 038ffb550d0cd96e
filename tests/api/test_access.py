"""Walks every route in the schema and every RPC in the protos with keys that must not work."""

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from tests.api.rpcs import METHODS, Rpcs
from tests.api.zoo import CHAT, MASKED, OWN_FIELDS

OPEN_PATHS = {
    "/",
    "/openapi.json",
    "/health",
    "/healthz",
    "/readyz",
    "/v2",
    "/v2/health/live",
    "/v2/health/ready",
}
SERVICE_SCOPES = {"InferenceService": "infer", "AdapterService": "manage", "TenantService": "admin"}
# Any key may ask who it is. Usage is for `manage` and the admin.
ACCOUNT_REFUSES = {"/v1/me": [], "GetCaller": [], "/v1/usage": ["infer"], "ListUsage": ["infer"]}
# These name nothing of another tenant's: they list the caller's own, or add to them.
OWN_ROUTES = {"list_models", "list_adapters", "upload_version"}
TEXT = {"string_value": "lost"}
OWN_RPCS = {"ListModels", "ListAdapters", "UploadVersion"}
# A valid value for every field that a request needs, all aimed at the zoo's adapter `intent`.
VALUES = {
    "model": "intent",
    "name": "intent",
    "version": 1,
    "inputs": MASKED,
    "texts": [MASKED],
    "prompt": MASKED,
    "input": MASKED,
    "contexts": [MASKED],
    "text_pairs": [MASKED],
    "candidate_labels": ["a"],
    "query": MASKED,
    "documents": [MASKED],
    "tokens": [1],
    "weights": {1: 100},
    "sources": {"intent": 0.5},
    "task": "text-classification",
    "examples": [{"inputs": MASKED, "expected": "lost"}],
}


@pytest.fixture(scope="module")
def keys(server, zoo) -> dict[str, str]:
    """A key with only this scope. The tenant keys are those of the adapters' owner."""
    url = f"/v1/tenants/{zoo.tenant.name}/keys"
    made = {
        scope: server.admin.post(url, json={"scopes": [scope]}).json()["key"] for scope in ("infer", "manage")
    }
    return made | {"admin": server.admin_key}


def scope_of(path: str) -> str:
    return (
        "admin"
        if path.startswith("/v1/tenants")
        else "manage"
        if path.startswith("/v1/adapters")
        else "infer"
    )


def test_every_route_needs_the_right_key(server, zoo, keys, tenant):
    schema = server.anonymous.get("/openapi.json").json()
    before = zoo.tenant.http.get("/v1/adapters").json()
    assert len(schema["paths"]) > 20
    for path, method, operation in (
        (p, m, o) for p, item in schema["paths"].items() for m, o in item.items()
    ):
        if path in OPEN_PATHS:
            assert (operation["security"], server.anonymous.request(method, path).status_code) == ([], 200)
            continue
        if path in ACCOUNT_REFUSES:
            allowed = {key: 403 if scope in ACCOUNT_REFUSES[path] else 200 for scope, key in keys.items()}
            for key, status in ({None: 401, "wrong": 401} | allowed).items():
                assert server.client(key).get(path).status_code == status
            assert "intent" not in tenant.http.get("/v1/usage", params={"group_by": "adapter"}).text
            continue
        scope = scope_of(path)
        assert operation["security"] == [{"key": [scope]}]
        url = path.format(
            **VALUES | {"key_id": "k", "name": zoo.tenant.name if scope == "admin" else "intent"}
        )
        body = None
        if content := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            kind = content["schema"].get("anyOf", [content["schema"]])[0]  # A body may be optional.
            kind = schema["components"]["schemas"].get(kind.get("$ref", "").split("/")[-1], kind)
            values = VALUES | {"messages": CHAT} | OWN_FIELDS.get(path.split("/")[-1], {})
            required = ["weights"] if path.endswith("/traffic") else kind.get("required", [])
            body = {name: values[name] for name in required} | OWN_FIELDS.get(path, {})

        expected = {None: 401, "wrong": 401} | {key: 403 for other, key in keys.items() if other != scope}
        if operation["operationId"] not in OWN_ROUTES:
            expected[tenant.key] = 403 if scope == "admin" else 404
        for key, status in expected.items():
            headers = {"authorization": f"Bearer {key}"} if key else {}
            response = server.anonymous.request(method, url, json=body, headers=headers)
            assert response.status_code == status, (method, url, key, response.text)

    assert tenant.http.get("/v1/adapters").json()["items"] == []
    assert [model["id"] for model in tenant.http.get("/v1/models").json()["data"]] == ["bert", "llama", "t5"]
    assert (
        tenant.try_upload("intent", "bert", zoo.folders["intent"]).status_code == 201
    )  # its own, though the same
    assert zoo.tenant.http.get("/v1/adapters").json() == before


@pytest.mark.parametrize("rpc", METHODS)
def test_every_rpc_needs_the_right_key(zoo, channel, keys, tenant, rpc):
    method = METHODS[rpc]
    if rpc in ACCOUNT_REFUSES:
        assert Rpcs(channel, "wrong").refusal(rpc).code() == StatusCode.UNAUTHENTICATED
        for scope, key in keys.items():
            if scope in ACCOUNT_REFUSES[rpc]:
                assert Rpcs(channel, key).refusal(rpc).code() == StatusCode.PERMISSION_DENIED
            else:
                Rpcs(channel, key)(rpc)
        return
    scope = SERVICE_SCOPES[method.containing_service.name]
    values = VALUES | {"gate": {"task": VALUES["task"], "examples": [{"inputs": TEXT, "expected": TEXT}]}}
    values |= {"name": zoo.tenant.name} if scope == "admin" else {}
    fields = {name: values[name] for name in method.input_type.fields_by_name if name in values}
    request = GetMessageClass(method.input_type)(**fields)

    expected = dict.fromkeys((None, "wrong"), StatusCode.UNAUTHENTICATED)
    expected |= {key: StatusCode.PERMISSION_DENIED for other, key in keys.items() if other != scope}
    if rpc not in OWN_RPCS:
        expected[tenant.key] = StatusCode.PERMISSION_DENIED if scope == "admin" else StatusCode.NOT_FOUND
    elif not method.client_streaming:
        assert "intent" not in str(Rpcs(channel, tenant.key)(rpc))
    for key, code in expected.items():
        with pytest.raises(grpc.RpcError) as raised:
            Rpcs(channel, key).send(rpc, [request])
        assert raised.value.code() == code, raised.value.details()

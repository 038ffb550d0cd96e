"""Adapters, releases, tenants and keys, on both protocols."""

import io
import json
import shutil
import uuid
import zipfile
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from loramux.v1 import adapters_pb2
from tests.api.rpcs import Rpcs
from tests.api.zoo import LABELS, TEXTS, close_to
from tests.support.adapter_files import edit_config


def upload_messages(folder: Path, **header) -> list:
    messages = [adapters_pb2.UploadVersionRequest(header=header)]
    for path in folder.iterdir():
        data = path.read_bytes()
        chunks = [data[start : start + 1000] for start in range(0, len(data), 1000)]
        messages += [
            adapters_pb2.UploadVersionRequest(chunk={"path": f"top/{path.name}", "data": chunk})
            for chunk in chunks
        ]
    return messages


def test_a_release_over_rest(zoo, tenant):
    http, folder = tenant.http, zoo.folders["intent"]
    first = tenant.try_upload("a", "bert", folder)
    assert (first.status_code, first.json()["version"], first.json()["labels"]) == (201, 1, LABELS)
    again = tenant.try_upload("a", "bert", folder)
    assert (again.status_code, again.json()["digest"]) == (200, first.json()["digest"])

    archive = http.get("/v1/adapters/a/versions/1/archive")
    assert "adapter_config.json" in zipfile.ZipFile(io.BytesIO(archive.content)).namelist()
    renamed = [label.upper() + "ë" for label in LABELS]
    second = http.post(
        "/v1/adapters/a/versions?base=bert&activate=false",
        files={"files": ("a.zip", archive.content)},
        data={"labels": json.dumps(renamed), "task": "text-classification"},
    )
    assert (second.status_code, second.json()["version"], second.json()["labels"]) == (201, 2, renamed)

    seen = http.get("/v1/adapters/a")
    assert seen.json()["traffic"] == {"1": 100}
    assert first.json() == seen.json()["versions"][0] | {"traffic": {"1": 100}}
    condition = {"if-match": seen.headers["etag"]}
    moved = http.put("/v1/adapters/a/traffic", json={"weights": {"2": 100}}, headers=condition)
    assert moved.json()["traffic"] == {"2": 100}
    answer = http.post("/v1/models/a/text-classification", json={"inputs": TEXTS[0]})
    expected = [each | {"label": each["label"].upper() + "ë"} for each in zoo.expected_labels(TEXTS[0])]
    assert (answer.headers["x-loramux-model"], answer.json()) == ("a@2", close_to([expected]))

    for stale in (condition, {"if-match": "nonsense"}):
        assert http.post("/v1/adapters/a/rollback", headers=stale).status_code == 412
        assert http.delete("/v1/adapters/a", headers=stale).status_code == 412
    assert http.delete("/v1/adapters/a?version=1").status_code == 400  # must not delete every version
    assert http.post("/v1/adapters/a/rollback", json={"version": 2}).status_code == 400
    assert http.delete("/v1/adapters/a/versions/2").json()["code"] == "version_in_use"
    assert http.post("/v1/adapters/a/rollback").json()["traffic"] == {"1": 100}
    assert http.delete("/v1/adapters/a/versions/2").status_code == 204
    assert http.delete("/v1/adapters/a").status_code == 204
    assert http.get("/v1/adapters").json() == {"items": [], "next_page_token": None}

    page = http.get("/v1/adapters/a/history?page_size=2").json()
    rest = http.get("/v1/adapters/a/history", params={"page_token": page["next_page_token"]}).json()
    assert [change["action"] for change in page["items"]] == ["delete_adapter", "delete_version"]
    assert [change["action"] for change in rest["items"]] == ["rollback", "set_traffic", "upload", "upload"]


def test_a_release_over_grpc(zoo, tenant, channel):
    rpc, folder = Rpcs(channel, tenant.key), zoo.folders["intent"]
    first = rpc.send("UploadVersion", upload_messages(folder, name="a", base="bert"))
    assert (first.created, first.version.labels) == (True, LABELS)
    assert tenant.upload("a", "bert", folder)["digest"] == first.version.digest
    renamed = upload_messages(folder, name="a", base="bert", labels=LABELS[::-1], activate=False)
    assert rpc.send("UploadVersion", renamed).version.version == 2
    assert not rpc.send("UploadVersion", renamed).created

    archive = b"".join(message.data for message in rpc("DownloadVersion", name="a", version=1))
    assert archive == tenant.http.get("/v1/adapters/a/versions/1/archive").content
    seen = rpc("GetAdapter", name="a").adapter
    assert (seen.traffic, seen.versions[0]) == ({1: 100}, first.version)
    split = rpc("SetTraffic", name="a", weights={1: 90, 2: 10}, if_match=seen.revision).adapter
    assert split.traffic == {1: 90, 2: 10}
    assert list(rpc("ListAdapters").items) == [split]
    assert rpc.refusal("Rollback", name="a", if_match=seen.revision).code() == StatusCode.ABORTED
    assert rpc.refusal("DeleteVersion", name="a", version=2).code() == StatusCode.FAILED_PRECONDITION
    assert rpc("Rollback", name="a").adapter.traffic == {1: 100}
    rpc("DeleteVersion", name="a", version=2)
    rpc("DeleteAdapter", name="a")
    assert rpc.refusal("GetAdapter", name="a").code() == StatusCode.NOT_FOUND
    changes = tenant.http.get("/v1/adapters/a/history").json()["items"]
    history = rpc("ListAdapterHistory", name="a").items
    assert [(change.id, change.action) for change in history] == [
        (each["id"], each["action"]) for each in changes
    ]


def test_an_adapter_for_another_base_needs_saying_so(zoo, tenant, channel, base_paths, tmp_path):
    folder, rpc = shutil.copytree(zoo.folders["intent"], tmp_path / "copy"), Rpcs(channel, tenant.key)
    other = f"acme/{base_paths['bert'].name}-instruct"
    edit_config(folder, base_model_name_or_path=other)
    refusal = tenant.try_upload("a", "bert", folder).json()
    assert refusal["code"] == "invalid_adapter"
    assert all(part in refusal["error"] for part in (other, str(base_paths["bert"]), "allow_other_base"))
    with pytest.raises(grpc.RpcError, match="allow_other_base"):
        rpc.send("UploadVersion", upload_messages(folder, name="a", base="bert"))

    assert other in tenant.upload("a", "bert", folder, allow_other_base=True)["notices"][0]
    allowed = upload_messages(folder, name="b", base="bert", allow_other_base=True)
    assert rpc.send("UploadVersion", allowed).version.state == "ready"


@pytest.mark.parametrize(
    ("request_parts", "cause"),
    [
        ({"json": {}}, "multipart/form-data"),
        (
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            "multipart body",
        ),
        ({"files": {"file": ("a.zip", b"")}}, "The part `file` is not supported"),
        ({"files": {"files": (None, b"a")}}, "needs a file name"),
        ({"files": {"files": ("../a", b"a")}}, "leaves the upload's folder"),
        ({"files": {"files": ("/a", b"a")}}, "leaves the upload's folder"),
        ({"files": {"files": ("a" * 300, b"a")}}, "not a usable file name"),
        ({"files": [("files", ("a", b"")), ("files", ("a/b", b""))]}, "more than once"),
        ({"files": {"files": ("a", b"")}, "data": {"labels": "no, yes"}}, "`labels` is not valid JSON"),
        ({"files": {"files": ("a", b"")}, "data": {"labels": "[1]"}}, "`labels[0]` must be a string"),
        ({"files": {"files": ("a", b"")}, "params": {}}, "`base` is required"),
        (
            {"files": {"files": ("a", b"")}, "params": {"base": "bert", "activte": 0}},
            "Did you mean `activate`?",
        ),
    ],
)
def test_a_malformed_upload_is_refused(zoo, request_parts, cause):
    response = zoo.tenant.http.post("/v1/adapters/a/versions", **{"params": {"base": "bert"}} | request_parts)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_a_grpc_upload_must_be_in_order(zoo):
    header, *chunks = upload_messages(zoo.folders["intent"], name="a", base="bert")
    for messages, cause in (
        (chunks, "one `header`"),
        ([header, header], "one `header`"),
        ([header, *chunks, chunks[0]], "more than once"),
    ):
        with pytest.raises(grpc.RpcError, match=cause):
            zoo.rpc.send("UploadVersion", messages)


def test_an_archive_of_a_folder_uploads(zoo, tenant, tmp_path):
    shutil.make_archive(str(tmp_path / "adapter"), "gztar", zoo.folders["intent"])
    assert tenant.upload("a", "bert", tmp_path)["labels"] == LABELS


def test_tenants_and_keys_over_rest(server):
    admin, name = server.admin, f"t{uuid.uuid4().hex}"
    made = admin.post("/v1/tenants", json={"name": name, "limits": {"weight": 3, "max_adapters": 2}})
    assert (made.status_code, made.headers["cache-control"]) == (201, "no-store")
    assert admin.post("/v1/tenants", json={"name": name}).json()["code"] == "already_exists"
    url = f"/v1/tenants/{name}"
    limits = admin.patch(url, json={"limits": {"max_adapters": None, "max_concurrent_requests": 4}}).json()[
        "limits"
    ]
    assert {name: value for name, value in limits.items() if value} == {
        "weight": 3,
        "max_concurrent_requests": 4,
    }
    assert admin.patch(url, json={"weight": 1}).status_code == 400
    assert admin.get(url).json() in admin.get("/v1/tenants?page_size=1000").json()["items"]

    key = admin.post(f"{url}/keys", json={"scopes": ["infer"]}).json()
    assert server.client(key["key"]).get("/v1/models").status_code == 200
    listed = admin.get(f"{url}/keys").json()["items"]
    assert {each["id"] for each in listed} == {made.json()["key_id"], key["id"]}
    fields = {"id", "scopes", "created_at", "name", "expires_at", "last_used_at"}
    assert all(each.keys() == fields for each in listed)
    assert admin.delete(f"{url}/keys/{key['id']}").status_code == 204
    assert server.client(key["key"]).get("/v1/models").status_code == 401
    assert admin.get(f"{url}/history").json()["items"][0]["action"] == "delete_key"
    assert admin.delete(url).status_code == 204
    assert admin.get(url).status_code == 404


def test_tenants_and_keys_over_grpc(server, channel):
    admin, name = Rpcs(channel, server.admin_key), f"t{uuid.uuid4().hex}"
    made = admin("CreateTenant", name=name, limits={"weight": 3, "max_adapters": 2})
    assert admin.refusal("CreateTenant", name=name).code() == StatusCode.ALREADY_EXISTS
    tenant = admin(
        "UpdateTenant", name=name, limits={"max_storage_bytes": 0}, reset_limits=["max_adapters"]
    ).tenant
    assert {field.name: value for field, value in tenant.limits.ListFields()} == {
        "weight": 3,
        "max_storage_bytes": 0,
    }
    assert admin("GetTenant", name=name).tenant == tenant
    assert tenant in admin("ListTenants", page_size=1000).items

    key = admin("CreateKey", name=name, scopes=["infer"])
    assert Rpcs(channel, key.key)("ListModels").models
    assert {each.id for each in admin("ListKeys", name=name).items} == {made.key_id, key.id}
    admin("DeleteKey", name=name, key_id=key.id)
    assert Rpcs(channel, key.key).refusal("ListModels").code() == StatusCode.UNAUTHENTICATED
    assert admin("ListTenantHistory", name=name).items[0].action == "delete_key"
    admin("DeleteTenant", name=name)
    assert admin.refusal("GetTenant", name=name).code() == StatusCode.NOT_FOUND

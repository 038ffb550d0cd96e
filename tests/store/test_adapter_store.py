"""Adapters' files, in a folder and in S3 alike."""

import contextlib
import os

import pytest

from loramux.config import Config
from loramux.errors import Unavailable
from loramux.store.adapter_store import open_adapter_store
from loramux.store.blob_lifecycle import Garbage
from loramux.store.scratch import Scratch

FILES = {"adapter_config.json": b"{}", "adapter_model.safetensors": os.urandom(300_000)}


@pytest.fixture(params=["folder", "s3"])
def adapter_store(request, tmp_path, monkeypatch):
    store = {}
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        store = {"blobs": s3.new_prefix(), "s3_endpoint": s3.endpoint}
        for name, value in s3.variables.items():
            monkeypatch.setenv(name, value)
    with contextlib.closing(open_adapter_store(Config(data_dir=tmp_path / "data", store=store))) as opened:
        yield opened


def write(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def fetch(adapter_store, tenant_id, digest):
    with adapter_store.fetch(tenant_id, digest) as folder:
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_digest_depends_on_content_alone(adapter_store, tmp_path):
    other = write(tmp_path / "other", dict(reversed(FILES.items())))
    os.utime(other / "adapter_config.json", (1e9, 1e9))
    (other / "adapter_config.json").chmod(0o700)
    digest, _ = adapter_store.put_version("acme", "first", write(tmp_path / "files", FILES))
    assert adapter_store.put_version("acme", "second", other)[0] == digest
    assert (
        adapter_store.put_version(
            "acme", "third", write(tmp_path / "changed", FILES | {"config.json": b"{}"})
        )[0]
        != digest
    )
    assert fetch(adapter_store, "acme", digest) == FILES
    assert not list(adapter_store.scratch.path.iterdir())


def test_another_tenants_blob_is_not_found_by_its_digest(adapter_store, tmp_path):
    digest, _ = adapter_store.put_version("acme", "first", write(tmp_path / "files", FILES))
    with pytest.raises(Unavailable, match="missing"):
        fetch(adapter_store, "acm", digest)


@pytest.mark.parametrize(
    "damage", [lambda old: old[:-1], lambda old: b"", lambda old: old[:9000] + bytes(8) + old[9008:]]
)
def test_a_damaged_copy_is_refused_and_a_sound_one_is_preferred(adapter_store, tmp_path, damage):
    files = write(tmp_path / "files", FILES)
    digest, _ = adapter_store.put_version("acme", "first", files)
    [key] = adapter_store.blobs.keys("tenants")
    adapter_store.blobs.get(key, tmp_path / "blob")
    (tmp_path / "blob").write_bytes(damage((tmp_path / "blob").read_bytes()))
    adapter_store.blobs.put(key, tmp_path / "blob")
    with pytest.raises(Unavailable, match="damaged"):
        fetch(adapter_store, "acme", digest)
    adapter_store.put_version("acme", "second", files)
    assert fetch(adapter_store, "acme", digest) == FILES


@pytest.mark.parametrize("digest_known", [True, False])
def test_erasing_takes_one_uploads_files_and_no_others(adapter_store, tmp_path, digest_known):
    files = write(tmp_path / "files", FILES)
    with adapter_store.staged("first", adapter_store.stage("first", files)) as staged:
        digest, _ = adapter_store.put_version("acme", "first", staged)
    adapter_store.put_version("acme", "second", files)
    for _ in range(2):
        adapter_store.erase(Garbage("first", "acme", digest if digest_known else None))
    assert adapter_store.blobs.keys("uploads") + adapter_store.blobs.keys("tenants") == [
        f"tenants/acme/{digest}/second.zip"
    ]


def test_scratch_sweeps_only_what_no_living_process_holds(tmp_path):
    with contextlib.closing(Scratch(tmp_path)) as first:
        abandoned = write(tmp_path / "abandoned", FILES)
        with contextlib.closing(Scratch(tmp_path)):
            assert first.path.exists()
            assert not abandoned.exists()

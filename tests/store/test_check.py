"""`loramux check`, on the store that a release wrote."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys

import pytest
import typer
import yaml

from loramux.cli.main import app, main
from loramux.config import Config
from loramux.store import blob_lifecycle
from loramux.store.adapter_store import open_adapter_store
from loramux.store.catalog import open_catalog
from tests.cli.invoking import Outcome
from tests.gateway.toy import write_adapter
from tests.store.test_catalog import add_tenant, add_version
from tests.support.server import ROOT


@pytest.fixture
def check(capsys):
    def run(*flags):
        with pytest.raises(SystemExit) as ended:
            main(["check", *map(str, flags)])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "store-0001", tmp_path / "my data #1")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_has_the_flags_of_serve():
    commands = typer.main.get_command(app).commands
    assert [each.opts for each in commands["check"].params] == [
        each.opts for each in commands["serve"].params
    ]


def test_a_sound_store_passes_untouched_and_without_ray(data):
    before = contents(data)
    command = [sys.executable, "-X", "importtime", "-m", "loramux", "check", "--data-dir", data]
    done = subprocess.run([*command, "--quantization", "nf4"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Nothing is wrong.\n")
    assert "Read 2 versions." in done.stderr
    assert not {"ray", "torch"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert contents(data) == before


def test_every_problem_is_listed(check, data, tmp_path):
    first, second = sorted(data.rglob("*.zip"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1] + b"x")
    (tmp_path / "settings.yaml").write_text("tls: {certificate: /absent.pem, key: /absent.key}")
    before = contents(data)
    outcome = check("--data-dir", data, "--base", "a=/absent", "--config", tmp_path / "settings.yaml")
    base, tls, *versions = outcome.out.splitlines()
    assert (outcome.status, contents(data)) == (1, before)
    assert "Found 4 problems" in outcome.err and "/absent does not exist" in base and "/absent.pem" in tls
    assert sorted(line.partition(" of tenant acme: ")[::2] for line in versions) == [
        ("intent@2", "its blob is missing."),
        ("intent@3", "its blob does not match its digest."),
    ]


def test_half_a_store_is_a_problem_and_none_is_not(check, data, tmp_path):
    assert check("--data-dir", tmp_path / "new").ok and not (tmp_path / "new").exists()
    (data / "blobs").rename(tmp_path / "blobs")
    assert check("--data-dir", data).out.count("is missing") == 2 and not (data / "blobs").exists()
    alone = check("--data-dir", tmp_path)
    assert alone.status == 1 and "no catalog" in alone.out


def test_bad_settings_and_a_catalog_that_cannot_be_read(check, data):
    assert "must differ" in check("--data-dir", data, "--http-port", 8001).error
    catalog = data / "catalog.sqlite"
    whole = catalog.read_bytes()
    for damaged in (b"not a database" * 100, whole[: len(whole) // 2], whole[:-4096] + bytes(4096)):
        catalog.write_bytes(damaged)
        outcome = check("--data-dir", data)
        assert outcome.status == 1 and outcome.out.count("\n") == 1 and "catalog.sqlite" in outcome.out
    catalog.write_bytes(whole)
    with contextlib.closing(sqlite3.connect(catalog)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "newer loramux" in check("--data-dir", data).out


def test_a_bucket_that_is_not_there(check, s3, tmp_path, monkeypatch):
    store = {"LORAMUX_STORE__BLOBS": "s3://absent/prefix", "LORAMUX_STORE__S3_ENDPOINT": s3.endpoint}
    for name, value in (s3.variables | store).items():
        monkeypatch.setenv(name, value)
    outcome = check("--data-dir", tmp_path)
    assert outcome.status == 1 and "NoSuchBucket" in outcome.out


@pytest.mark.parametrize("kind", ["files", "services"])
def test_a_store_that_is_in_use(check, kind, request, tmp_path, monkeypatch):
    settings = {"data_dir": str(tmp_path / "data")}
    if kind == "services":
        s3, database = request.getfixturevalue("s3"), request.getfixturevalue("postgres").new_database()
        settings["store"] = {"database": database, "blobs": s3.new_prefix(), "s3_endpoint": s3.endpoint}
        for name, value in s3.variables.items():
            monkeypatch.setenv(name, value)
    (file := tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    assert "no catalog yet" in check("--config", file).err
    config = Config.model_validate(settings)
    with (
        contextlib.closing(open_catalog(config)) as catalog,
        contextlib.closing(open_adapter_store(config)) as adapter_store,
    ):
        tenant_id = add_tenant(catalog)
        blob_id = blob_lifecycle.reserve(catalog.database, tenant_id, 0)
        digest, _ = adapter_store.put_version(tenant_id, blob_id, write_adapter(tmp_path / "adapter", "one"))
        add_version(catalog, tenant_id, digest, blob_id=blob_id)
        assert (
            adapter_store.list_versions(None)
            == adapter_store.list_versions(tenant_id)
            == {(tenant_id, digest)}
        )
        assert check("--config", file).ok
        add_version(catalog, tenant_id, "0" * 64)
        outcome = check("--config", file)
    assert (outcome.status, outcome.out) == (1, "intent@2 of tenant acme: its blob is missing.\n")

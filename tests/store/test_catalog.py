"""The catalog, on SQLite and on PostgreSQL alike."""

import contextlib
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from loramux.config import TenantDefaults
from loramux.errors import LoramuxError, StartupError, Unavailable
from loramux.gateway.catalog_cache import CatalogCache
from loramux.gateway.keys import issue_key
from loramux.jobs import AdapterReport, BaseInfo
from loramux.store import blob_lifecycle, schema, tenants
from loramux.store.catalog import Catalog
from loramux.store.records import Limits
from loramux.store.releases import AdapterEditor, Candidate
from tests.support.server import free_port

INFO = BaseInfo("owner/model", "fingerprint", "none", "cpu", (), 512, 0)
REPORT = AdapterReport("LORA", ("text-classification",), ("Zoë", "nul\0", "\ud800"), ())


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'catalog.sqlite'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def catalog(url):
    with contextlib.closing(Catalog(url)) as opened:
        yield opened


def edit(catalog, change):
    return catalog.edit("test", change, since=0)[0]


def add_tenant(catalog, name="acme"):
    tenant = tenants.new_tenant(name, Limits())
    edit(catalog, lambda each: tenants.create(each, tenant, issue_key(tenant.id, ("infer",)).key))
    return tenant.id


def add_version(catalog, tenant_id, digest, name="intent", blob_id=None):
    candidate = Candidate(
        blob_id or blob_lifecycle.reserve(catalog.database, tenant_id, 0), digest, 2**33, REPORT, INFO
    )
    defaults = TenantDefaults(max_storage_bytes=2**50)
    return edit(
        catalog, lambda each: AdapterEditor(each, tenant_id, name).add("bert", candidate, None, defaults)
    ).version


def test_the_migrations_make_the_schema_that_the_code_uses(catalog):
    with catalog.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_gateways_that_migrate_at_once_all_succeed(url):
    script = "import sys; from alembic import command; from loramux.store.catalog import Catalog; "
    script += "print(flush=True); input(); Catalog(sys.argv[1])"
    command = [sys.executable, "-c", script, url]
    gateways = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for _ in range(3)
    ]
    for gateway in gateways:
        gateway.stdout.readline()
    for gateway in gateways:
        gateway.stdin.write(b"\n")
    assert [gateway.wait(60) for gateway in gateways] == [0, 0, 0]
    with contextlib.closing(Catalog(url)) as catalog:
        assert catalog.update_since(0).revision == 0


def test_a_store_from_a_newer_release_is_refused_untouched(url, catalog, tmp_path):
    add_tenant(catalog)
    with catalog.database.writing() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    before = catalog.update_since(0)
    catalog.close()
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(StartupError, match="9999, from a newer loramux"):
        Catalog(url)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert catalog.update_since(0) == before


def test_a_database_that_cannot_be_opened_is_named_without_its_password(tmp_path):
    (tmp_path / "junk").write_text("not a database" * 100)
    for url in (f"sqlite:///{tmp_path / 'junk'}", f"postgresql://user:hunter2@127.0.0.1:{free_port()}/name"):
        with pytest.raises(StartupError) as refusal:
            Catalog(url)
        assert "hunter2" not in str(refusal.value)
        assert "\n" not in str(refusal.value)


def test_uploads_at_once_get_distinct_numbers(catalog):
    tenant_id = add_tenant(catalog)
    with ThreadPoolExecutor(6) as threads:
        versions = list(
            threads.map(lambda index: add_version(catalog, tenant_id, f"digest-{index}"), range(24))
        )
    assert sorted(version.version for version in versions) == list(range(1, 25))
    assert {version.labels for version in versions} == {REPORT.labels}


def test_a_blob_is_garbage_only_when_every_living_gateway_has_moved_on(catalog):
    database, tenant_id = catalog.database, add_tenant(catalog)
    add_version(catalog, tenant_id, "digest")
    before = catalog.update_since(0).revision
    edit(catalog, lambda each: AdapterEditor(each, tenant_id, "intent").delete())
    blob_lifecycle.renew_lease(database, "behind", before, now=0)
    blob_lifecycle.renew_lease(database, "ahead", before + 1, now=30)
    assert blob_lifecycle.find_garbage(database, now=30) == ([], True)

    [garbage], more = blob_lifecycle.find_garbage(database, now=blob_lifecycle.LEASE_SECONDS + 1)
    assert (garbage.digest, more) == ("digest", False)
    blob_lifecycle.forget(database, [garbage])
    assert blob_lifecycle.find_garbage(database, now=30) == ([], False)


def test_a_pending_blob_is_claimed_or_collected_and_never_both(catalog):
    database, tenant_id = catalog.database, add_tenant(catalog)
    claimed, expired = (blob_lifecycle.reserve(database, tenant_id, now=0) for _ in range(2))
    add_version(catalog, tenant_id, "kept", blob_id=claimed)
    blob_lifecycle.abandon(database, claimed, "kept")  # as after a commit whose reply was lost
    later = blob_lifecycle.PENDING_SECONDS + 1
    blob_lifecycle.renew_lease(database, "gateway", 100, later)
    assert [garbage.id for garbage in blob_lifecycle.find_garbage(database, later)[0]] == [expired]
    with pytest.raises(Unavailable):
        add_version(catalog, tenant_id, "late", blob_id=expired)


def contents(cache):
    return cache.tenants, cache.tenants_by_name, cache.keys, cache.adapters


async def read_afresh(catalog):
    with contextlib.closing(CatalogCache(catalog, 60)) as cache:
        await cache.refresh()
        return contents(cache)


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(2))
async def test_following_changes_gives_what_reading_afresh_does(catalog, seed):
    chance, follower = random.Random(seed), CatalogCache(catalog, 60)
    ids, numbers = [add_tenant(catalog)], set()
    for _ in range(150):
        tenant_id, name, number = chance.choice(ids[-3:]), chance.choice("ab"), chance.randint(1, 4)

        def release(each):
            return AdapterEditor(each, tenant_id, name)  # noqa: B023

        changes = [
            lambda each: release(each).set_traffic({number: 100}),  # noqa: B023
            lambda each: release(each).rollback(),
            lambda each: release(each).delete_version(number),  # noqa: B023
            lambda each: release(each).delete(),
            lambda each: tenants.add_key(each, issue_key(tenant_id, ("infer",)).key),  # noqa: B023
            lambda each: tenants.delete(each, tenant_id),  # noqa: B023
        ]
        with contextlib.suppress(LoramuxError):
            if (roll := chance.random()) < 0.1:
                ids.append(add_tenant(catalog, chance.choice("xyz")))
            elif roll < 0.55:
                version = add_version(catalog, tenant_id, str(chance.random()), name)
                assert (tenant_id, name, version.version) not in numbers
                numbers.add((tenant_id, name, version.version))
            else:
                edit(catalog, chance.choices(changes, [4, 3, 4, 2, 2, 1])[0])
        if chance.random() < 0.2:
            await follower.refresh()
            assert contents(follower) == await read_afresh(catalog)
            for adapter in [adapter for own in follower.adapters.values() for adapter in own.values()]:
                assert adapter.traffic.keys() <= adapter.versions.keys()
    follower.close()
    assert len(numbers) > 10


@pytest.mark.anyio
async def test_a_gateway_follows_a_database_that_was_put_back(tmp_path):
    with contextlib.closing(Catalog(f"sqlite:///{tmp_path / 'live'}")) as catalog:
        tenant_id = add_tenant(catalog)
        catalog.close()
        shutil.copyfile(tmp_path / "live", tmp_path / "backup")
        add_version(catalog, tenant_id, "digest")
        add_tenant(catalog, "later")
        with contextlib.closing(CatalogCache(catalog, 60)) as follower:
            await follower.refresh()
            catalog.close()
            shutil.copyfile(tmp_path / "backup", tmp_path / "live")
            await follower.refresh()
            assert contents(follower) == await read_afresh(catalog)
            assert follower.adapters == {tenant_id: {}}

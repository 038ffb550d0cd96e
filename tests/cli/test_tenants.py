import uuid

from loramux.cli.client import Client, route
from tests.cli.invoking import Cli


def test_a_tenants_life(server, classifiers):
    admin, name = Cli(server.url, server.admin_key), f"acme-{uuid.uuid4().hex[:8]}"
    created = admin(
        "tenants", "create", name, "--weight", "2.5", "--max-storage-bytes", "5GiB", "--max-adapters", 3
    )
    owner = Cli(server.url, created.ok.splitlines()[-1])
    assert owner.json("adapters", "list") == []
    assert "LORAMUX_ADMIN_KEY" in owner("tenants", "list").error

    rates = ("--requests-per-second", 50, "--tokens-per-minute", 90_000)
    admin.json("tenants", "update", name, *rates, "--max-adapters", "default")
    assert admin.json("tenants", "show", name)["limits"] == {
        "weight": 2.5,
        "requests_per_second": 50,
        "tokens_per_minute": 90_000,
        "max_concurrent_requests": None,
        "max_adapters": None,
        "max_storage_bytes": 5 << 30,
    }
    assert any(name in line and "weight=2.5" in line for line in admin("tenants", "list").ok.splitlines())

    key = admin.json("tenants", "keys", "create", name, "--scope", "infer")
    caller = Cli(server.url, key["key"])
    assert "bert" in caller("models").ok
    assert "`manage`" in caller("adapters", "push", "a", classifiers[0], "--base", "bert").error
    listed = admin("tenants", "keys", "list", name).ok
    assert key["id"] in listed and key["key"] not in listed
    admin.json("tenants", "keys", "delete", name, key["id"])
    assert "key" in caller("models").error

    assert key["id"] in admin("tenants", "history", name).ok
    admin.json("tenants", "delete", name)
    assert name not in {tenant["name"] for tenant in admin.json("tenants", "list")}


def test_a_list_covers_every_page(server, tenant):
    made = {server.admin.post(f"/v1/tenants/{tenant.name}/keys", json={}).json()["id"] for _ in range(3)}
    with Client(server.url, server.admin_key) as client:
        assert made < {key["id"] for key in client.items(route("tenants", tenant.name, "keys"), page_size=1)}

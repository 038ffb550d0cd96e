"""What the admin key can do."""

import uuid
from datetime import datetime

from tests.console.driving import expect
from tests.support.server import Tenant


def test_a_tenant_from_creation_to_deletion(visit, server, folders):
    name = f"a-{uuid.uuid4().hex[:8]}"
    console = visit("tenants", server.admin_key)
    page = console.page
    console.field("Name").fill(name)
    console.button("Create the tenant").click()
    first = page.locator(".secret").text_content()
    tenant = Tenant("", name, first, server.client(first))
    stored = tenant.upload("intent", "bert", folders["intent"])["size_bytes"]

    console.reload()
    assert first not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")
    expect(page.locator(".tenants li", has_text=name)).to_contain_text(
        f"1 adapter on bert · {stored / 1000:.1f} kB"
    )
    expect(console.field("Bases").locator("li", has_text=name).locator("strong")).to_have_text(["bert"])
    assert console.fits_a_phone()
    console.follow(name)

    server.admin.patch(f"/v1/tenants/{name}", json={"limits": {"weight": 3}}).raise_for_status()
    console.field("Most storage (MB)").fill("1.1")
    console.button("Save the limits").click()
    expect(page.locator(".heading")).to_contain_text("of 1.1 MB")
    limits = server.admin.get(f"/v1/tenants/{name}").json()["limits"]
    assert (limits["max_storage_bytes"], limits["weight"], limits["max_adapters"]) == (1_100_000, 3, None)

    console.field("Name of the key").fill("<b>ci</b>")
    console.field("Scopes").select_option("infer")
    console.field("Expires").fill("2099-01-02T03:04")
    console.button("Create the key").dblclick()
    console.button("Copy").click()
    expect(console.button("Copied")).to_be_visible()
    client = server.client(page.evaluate("navigator.clipboard.readText()"))
    expect(page.locator(".keys li")).to_contain_text(["No use recorded · Expires", "Created"])
    [key] = [each for each in server.admin.get(f"/v1/tenants/{name}/keys").json()["items"] if each["name"]]
    assert (key["name"], key["scopes"]) == ("<b>ci</b>", ["infer"])
    assert datetime.fromisoformat(key["expires_at"]) == datetime(2099, 1, 2, 3, 4).astimezone()
    assert client.get("/v1/models").status_code == 200
    assert console.fits_a_phone()

    console.answer_next_dialog()
    console.button("Revoke <b>ci</b>").click()
    expect(page.locator(".keys li")).to_have_count(1)
    assert client.get("/v1/models").status_code == 401

    console.answer_next_dialog(typed="another")
    console.button("Delete this tenant").click()
    expect(console.alert).to_contain_text("nothing was deleted")
    console.answer_next_dialog(typed=name)
    console.button("Delete this tenant").click()
    expect(page.locator("h1")).to_have_text("Tenants")
    expect(console.field("Results")).to_contain_text(f"Deleted {name}.")
    assert server.admin.get(f"/v1/tenants/{name}").status_code == 404

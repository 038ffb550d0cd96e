"""Keys, the keyboard, small screens and the dark theme."""

from tests.console.driving import AWKWARD, expect


def test_it_asks_for_a_key_until_it_has_a_good_one(visit, tenant):
    console = visit("adapters")
    expect(console.page.get_by_text("This server needs a tenant's key, or the admin key.")).to_be_visible()
    expect(console.field("API key")).to_be_focused()
    console.page.keyboard.type("wrong\n")
    expect(console.alert).to_have_text("The key is not known. It may have been deleted.")

    console.field("API key").fill(f" {tenant.key} ")
    console.button("Use this key").click()
    expect(console.page.get_by_text("You have no adapters yet.")).to_be_visible()
    console.page.reload()
    expect(console.page.locator("h1")).to_have_text("Adapters")
    assert tenant.key not in console.page.url + console.page.content()

    console.follow("Key")
    console.button("Forget the key").click()
    expect(console.page.get_by_text("This server needs a tenant's key, or the admin key.")).to_be_visible()
    assert console.page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_key_gets_what_its_scopes_allow(visit, server, stocked):
    key = server.admin.post(f"/v1/tenants/{stocked.name}/keys", json={"scopes": ["infer"]}).json()["key"]
    console = visit("try/text-classification", key)
    assert console.field("Model").locator("option").all_text_contents() == ["entailment", "intent"]
    expect(console.run().locator(".bars li")).to_have_count(3)
    expect(console.field("Views").get_by_role("link")).to_have_text(["Try", "Attention", "Key"])
    expect(visit("adapters", key).alert).to_contain_text("This key lacks the manage scope.")


def test_the_tenant_is_named_and_the_first_view_is_one_that_the_key_can_use(visit, server, stocked):
    key = server.admin.post(f"/v1/tenants/{stocked.name}/keys", json={"scopes": ["manage"]}).json()["key"]
    console = visit("try")
    for secret, owner, views in [
        (key, f"Tenant {stocked.name}", ["Adapters", "Usage", "Key"]),
        (server.admin_key, "Admin key", ["Tenants", "Usage", "Key"]),
    ]:
        console.field("API key").fill(secret)
        console.button("Use this key").click()
        expect(console.page.locator("h1")).to_have_text(views[0])
        expect(console.page.locator(".owner")).to_have_text(owner)
        expect(console.field("Views").get_by_role("link")).to_have_text(views)
        console.follow("Key")
    expect(visit("", key).page.locator("h1")).to_have_text("Adapters")


def test_a_view_that_could_not_load_can_be_tried_again(visit, tenant):
    console = visit("key", tenant.key)
    console.page.route("**/v1/models", lambda route: route.abort(), times=1)
    console.link("Try").click()
    expect(console.alert).to_contain_text("The server cannot be reached.")
    console.button("Try again").click()
    expect(console.page.locator("h1")).to_have_text("Fill a mask")


def test_a_task_runs_by_keyboard_alone(visit, stocked):
    console = visit("", stocked.key)
    keyboard = console.page.keyboard

    def tab_to(target):
        for _ in range(30):
            keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab never reaches {target}")

    tab_to(console.link("Classify text"))
    keyboard.press("Enter")
    expect(console.page.get_by_role("heading", name="Classify text")).to_be_focused()
    tab_to(console.field("Text"))
    keyboard.press("Control+Enter")
    expect(console.page.locator(".bars li")).to_have_count(3)


def test_each_view_fits_a_small_phone_in_the_dark(visit, stocked):
    console = visit("try/text-classification?model=intent@1&versus=intent@2", stocked.key)
    page = console.page
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    console.field("Text").fill(AWKWARD + "x" * 200)
    console.run()
    for step in [(), ("Attention",), ("Adapters",), ("intent",), ("Usage",), ("Key",)]:
        if step:
            console.follow(*step)
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, step
    red, green, blue = page.evaluate(
        "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number)"
    )
    assert max(red, green, blue) < 64

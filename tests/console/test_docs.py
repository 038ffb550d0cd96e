"""The interactive API docs."""

from tests.console.driving import expect


def test_a_route_can_be_tried_with_a_key_and_nothing_is_loaded_from_elsewhere(browser, server, tenant):
    urls, errors = [], []
    with browser.new_page() as page:
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(f"{server.url}/docs")
        page.get_by_role("button", name="Authorize").click()
        page.locator(".modal-ux input").fill(tenant.key)
        page.keyboard.press("Enter")
        page.locator(".modal-ux .btn-done").click()
        page.get_by_text("List the bases and the caller's adapters").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"bert"')
    assert errors == []
    assert [url for url in urls if not url.startswith((server.url, "data:"))] == []

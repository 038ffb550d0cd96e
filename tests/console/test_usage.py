"""The usage view."""

import pytest

from tests.console.driving import answer, expect

_HEIGHTS = """bars => {
    const heights = {};
    for (const bar of bars) {
        const name = bar.textContent.split(",")[0];
        heights[name] = (heights[name] ?? 0) + bar.getBBox().height;
    }
    return heights;
}"""


def test_the_chart_and_the_table_show_what_was_used_to_the_tenant_and_the_admin(
    visit, server, tenant, folders
):
    tenant.upload("intent", "bert", folders["intent"])
    for _ in range(3):
        answer(tenant, "intent", "text-classification", "Hello")
    answer(tenant, "llama", "text-generation", "Hello", max_new_tokens=4)
    [bare] = tenant.http.get("/v1/usage?group_by=base").json()["items"][1:]

    console = visit("usage", tenant.key)
    page = console.page
    assert [row[:3] for row in console.rows("Totals")] == [
        ["intent", "3", "0"],
        ["No adapter", "1", "0"],
        ["In all", "4", "0"],
    ]
    heights = page.locator(".chart rect").evaluate_all(_HEIGHTS)
    assert heights["intent"] == pytest.approx(3 * heights["No adapter"]) != 0
    assert console.fits_a_phone()

    console.field("Measure").select_option("Generated tokens")
    console.field("Period").select_option("Last 30 days")
    console.field("Group by").select_option("Base")
    expect(console.reload().page.locator("h2")).to_have_text("Generated tokens by day")
    expect(page.locator(".chart rect")).to_have_count(1)
    assert console.rows("Totals")[0][:5] == [
        "llama",
        "1",
        "0",
        str(bare["prompt_tokens"]),
        str(bare["generated_tokens"]),
    ]

    assert [tenant.name, "4"] in [row[:2] for row in visit("usage", server.admin_key).rows("Totals")]
    page.goto(f"{server.url}/#/usage?tenant={tenant.name}&adapter=intent&group=version")
    expect(console.link("Show all")).to_be_visible()
    assert [row[:2] for row in console.rows("Totals")] == [
        [f"{tenant.name} / intent@1", "3"],
        ["In all", "3"],
    ]

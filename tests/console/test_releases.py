"""An adapter's releases: rollbacks, gates, shadows and guards, through the page."""

import json
import re

import pytest

from tests.console.driving import AWKWARD, LABELS, answer, expect, set_traffic, traffic_of

TASK = "text-classification"


@pytest.fixture
def three(tenant, folders):
    """`intent@2` has all the traffic, `@1` had it before, and `@3` has had none."""
    for name in ("intent", "retrained", "entailment"):
        tenant.upload("intent", "bert", folders[name], activate=name != "entailment")
    return tenant


def adapter_of(tenant):
    return tenant.http.get("/v1/adapters/intent").json()


def release(console, number):
    return console.page.locator(".versions > li", has=console.page.locator("h3", has_text=f"@{number}"))


def figure(item, label):
    return item.locator(".figures div", has_text=label).locator("dd").first


def outcome(console):
    return console.page.locator(".outcome").first


def test_a_lowered_share_goes_to_the_version_that_had_it_and_a_double_click_rolls_back_once(visit, three):
    console = visit("adapters/intent", three.key)
    console.field("Percent for intent@2").fill("10")
    console.button("Apply").click()
    expect(outcome(console)).to_have_text("Traffic is now @1 90%, @2 10%.")

    # The second half comes after the page has been drawn again, as it does when the server is quick.
    console.button("Roll back to @2 100%").click()
    expect(outcome(console)).to_have_text("Rolled back to @2 100%.")
    console.button("Roll back to @1 100%").hover()
    console.page.mouse.down(click_count=2)
    console.page.mouse.up(click_count=2)
    console.button("Promote intent@3").click()
    expect(outcome(console)).to_have_text("Traffic is now @3 100%.")
    assert adapter_of(three)["previous_traffic"] == {"2": 100}


def test_a_change_is_shown_as_done_when_the_refresh_fails(visit, tenant, folders):
    tenant.upload("intent", "bert", folders["intent"], activate=False)
    tenant.upload("intent", "bert", folders["retrained"], activate=False)
    tenant.upload("lone", "bert", folders["intent"], activate=False)
    console = visit("adapters/lone", tenant.key)
    console.answer_next_dialog()
    console.button("Delete lone@1").click()
    expect(console.field("Results")).to_contain_text("Deleted lone@1, and with it lone.")
    console.follow("intent")
    expect(console.field("Results")).to_be_empty()

    console.fail_reads("/v1/adapters/")
    console.button("Promote intent@2").click()
    expect(outcome(console)).to_contain_text("Traffic is now @2 100%.")
    expect(console.page.locator(".versions .badge")).to_have_text(["100% of traffic", "No traffic"])
    console.answer_next_dialog()
    console.button("Delete intent@1").click()
    expect(outcome(console)).to_contain_text("Deleted intent@1.")
    expect(outcome(console)).to_contain_text("could not be refreshed")
    expect(console.page.locator(".versions h3")).to_have_text(["intent@2"])
    expect(console.alert).to_have_count(0)


def test_a_shadow_and_a_guard_outlast_a_change_of_weights_and_their_end_is_told(visit, server, three):
    key = server.admin.post(f"/v1/tenants/{three.name}/keys", json={"name": "<b>Zoë</b>"}).json()["key"]
    console = visit("adapters/intent", key)
    console.field("Percent for intent@2").fill("10")
    console.field("Shadow").select_option("3")
    console.field("Guard: roll back a failing canary").check()
    console.field("Most errors (%)").fill("7")
    console.button("Apply").click()
    expect(outcome(console)).to_contain_text("@2 10%")
    expect(release(console, 2).locator(".badge")).to_have_text(["10% of traffic", "Guarded"])
    expect(console.page.locator(".history li").first).to_contain_text(
        re.compile("@3 as a shadow on 10%, with a guard on @2 at 7% errors.*<b>Zoë</b>")
    )

    console.field("Percent for intent@2").fill("0")
    expect(console.field("Traffic")).to_contain_text("there will be no guard")
    console.field("Percent for intent@2").fill("50")
    console.button("Apply").click()
    expect(outcome(console)).to_have_text("Traffic is now @1 50%, @2 50%.")
    adapter = adapter_of(three)
    assert adapter["shadow"] == {"version": 3, "percent": 10}
    assert adapter["guard"] == {
        "version": 2,
        "max_error_rate": 0.07,
        "max_latency_ratio": 2,
        "restores": {"1": 100},
    }

    console.button("Promote intent@2").click()
    expect(outcome(console)).to_have_text("Traffic is now @2 100%. The guard has ended.")
    expect(release(console, 3).locator(".badge")).to_have_text(["No traffic", "Shadows 10%"])
    console.button("Promote intent@3").click()
    expect(outcome(console)).to_have_text("Traffic is now @3 100%. The shadow has ended.")


def test_figures_and_a_guards_rollback_reach_an_open_page(visit, three):
    set_traffic(three, {2: 100}, shadow={"version": 3, "percent": 100})
    for _ in range(3):
        answer(three, "intent", TASK, "Hello")
    console = visit("adapters/intent", three.key)
    expect(figure(release(console, 2), "Requests")).to_have_text("3")
    expect(figure(release(console, 2), "Errors")).to_have_text("0%")
    expect(figure(release(console, 2), "Median latency")).to_have_text(re.compile(r"\d\sm?s"))
    expect(figure(release(console, 3), "Agreement")).to_have_text("0%")  # Its labels are others.

    def as_the_guards(route):
        body = route.fetch().json()
        body["items"][0]["actor"] = "server"
        body["items"][0]["detail"] |= {"version": 2, "reason": "9 of 20 failed.", "measured": {"errors": 9}}
        route.fulfill(json=body)

    console.page.route("**/history?*", as_the_guards)
    three.http.post("/v1/adapters/intent/rollback").raise_for_status()
    console.page.evaluate(
        "document.dispatchEvent(new Event('visibilitychange'))"
    )  # as on a return to the tab
    expect(console.page.locator(".news")).to_contain_text("out of date. The guard rolled back version 2.")
    expect(console.page.locator(".history li").first).to_contain_text("9 of 20 failed.")
    expect(console.button("Roll back to @1 100%")).to_be_visible()  # It has not changed under the pointer.
    console.button("Show it").click()
    expect(release(console, 1).locator(".badge")).to_have_text(["100% of traffic"])


def test_a_gate_from_its_file_to_a_forced_promotion(visit, tenant, folders, tmp_path):
    tenant.upload("intent", "bert", folders["intent"])
    examples = [
        {"inputs": text, "expected": answer(tenant, "intent", TASK, text)[0][0]["label"]}
        for text in (AWKWARD, "Hello", "Where is my card?")
    ]
    console = visit("adapters/intent", tenant.key)
    page = console.page
    page.get_by_text("Add a gate").click()

    def choose(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        console.field("Gate").locator("[type=file]").set_input_files(tmp_path / name)

    for name, text, complaint in [
        ("a.csv", "text,label", "Attach it with the command below."),
        ("b.jsonl", json.dumps(examples[0]) + "\n{", "Line 2 is not JSON"),
        ("c.json", '[{"inputs": "a"}]', "Example 1 has no expected."),
    ]:
        choose(name, text)
        expect(console.alert).to_contain_text(complaint)
    choose("gate.jsonl", "".join(json.dumps(each) + "\r\n" for each in examples), "utf-16")
    expect(console.field("Gate")).to_contain_text("gate.jsonl: 3 examples")
    console.button("Save the gate").click()
    expect(console.field("Gate")).to_contain_text("is scored on 3 examples")
    console.field("Lowest score").fill("0.5")
    console.button("Save the gate").click()
    expect(page.locator(".history li")).to_have_count(3)
    gate = tenant.http.get("/v1/adapters/intent/gate").json()
    assert (gate["examples"], gate["min_score"], gate["max_drop"]) == (examples, 0.5, 0.01)

    # Scoring three examples is too quick to see, so the page is told that it goes on.
    revision = adapter_of(tenant)["revision"]

    def still_scoring(route):
        body = route.fetch().json()
        body["versions"][-1]["evaluation"] |= {"state": "running", "scored": 1, "total": 3}
        route.fulfill(json=body | {"revision": revision + 1})

    page.route("**/v1/adapters/intent", still_scoring)
    page.locator("input[multiple]").set_input_files(list(folders["entailment"].iterdir()))
    console.button("Upload").click()
    expect(release(console, 2)).to_contain_text("Scored 1 of 3.")
    expect(console.field("Upload")).to_contain_text("intent@2 is uploaded. Traffic is now @1 100%.")
    page.unroute_all(behavior="wait")
    expect(outcome(console)).to_contain_text("Version 2 failed the gate: accuracy 0.000, against 1.000 live")
    expect(figure(release(console, 2), "Score")).to_have_text("0.000")
    page.get_by_text("3 examples newly wrong").click()
    wrong = adapter_of(tenant)["versions"][-1]["evaluation"]["regressions"]
    assert console.rows("Examples newly wrong") == [
        [each["inputs"], each["expected"], each["answer"], each["live_answer"]] for each in wrong
    ]
    assert wrong[0]["expected"] in LABELS
    assert console.fits_a_phone()

    with page.expect_event("dialog"):
        asked = console.answer_next_dialog(accept=False)
        console.button("Promote intent@2").click()
    assert "intent@2 failed its gate" in asked[0]
    assert traffic_of(tenant) == {"1": 100}
    console.answer_next_dialog()
    console.button("Promote intent@2").click()
    expect(page.locator(".history li").first).to_contain_text("Forced the traffic @2 100%")

    console.answer_next_dialog()
    console.button("Remove the gate").click()
    expect(outcome(console)).to_have_text("The gate is removed.")
    assert adapter_of(tenant)["gate"] is None

"""What the page shows for each task, against what the API answers."""

import re

import numpy as np
import pytest

from tests.console.driving import AWKWARD, LABELS, answer, as_bars, bars_in, expect, marks_in
from tests.support.server import wait_for


def test_each_mask_has_its_bars(visit, stocked):
    console = visit("", stocked.key)
    for text in ("Paris is the [MASK] of France.", f"[MASK] {AWKWARD} <mask>"):
        console.field("Text").fill(text)
        found = answer(stocked, "bert", "fill-mask", text)
        candidates = found[0] + found[1] if "<mask>" in text else found
        assert bars_in(console.run()) == as_bars(candidates, "token_str")


def test_two_versions_answer_side_by_side_and_their_labels_stay_text(visit, stocked):
    console = visit("try/text-classification", stocked.key)
    console.field("Model").select_option("intent")
    console.field("Compare with").select_option("intent@2")
    console.field("Text").fill(AWKWARD)
    left, right = console.run().all()
    expected = [answer(stocked, f"intent@{version}", "text-classification", AWKWARD)[0] for version in (1, 2)]
    assert bars_in(left) != bars_in(right)
    assert [bars_in(left), bars_in(right)] == list(map(as_bars, expected))
    assert {label for label, _, _ in bars_in(left)} == set(LABELS)
    expect(left.get_by_role("heading")).to_have_text("intent → intent@1")
    assert left.bounding_box()["y"] == right.bounding_box()["y"]

    console.follow("Fill a mask")
    console.follow("Classify text")
    expect(console.field("Text")).to_have_value(AWKWARD)
    expect(console.field("Compare with")).to_have_value("intent@2")


def test_highlights_keep_their_place_among_emoji_and_markup(visit, stocked):
    console = visit("try/token-classification", stocked.key)
    console.field("Text").fill(AWKWARD)
    for strategy, label in (("first", "entity_group"), ("none", "entity")):
        console.field("Aggregation").select_option(strategy)
        found = answer(stocked, "entities", "token-classification", AWKWARD, aggregation_strategy=strategy)
        assert any(entity["start"] > AWKWARD.index("🎉") for entity in found)
        assert marks_in(console.run()) == (
            AWKWARD,
            [(each["start"], each["end"], each[label]) for each in found],
        )


def test_an_answer_is_highlighted_in_its_passage(visit, stocked):
    console = visit("try/question-answering", stocked.key)
    console.field("Question").fill("Where?")
    console.field("Passage").fill(AWKWARD)
    for top_k in (3, 1):
        console.field("Answers").fill(str(top_k))
        inputs = {"question": "Where?", "context": AWKWARD}
        found = answer(stocked, "reader", "question-answering", inputs, top_k=top_k)
        found = found if top_k > 1 else [found]
        pane = console.run()
        assert marks_in(pane) == (AWKWARD, [(found[0]["start"], found[0]["end"], None)])
        assert bars_in(pane) == as_bars(found, "answer")


def test_zero_shot_labels_next_sentences_and_vectors(visit, stocked):
    console = visit("try/zero-shot-classification", stocked.key)
    console.field("Text").fill(AWKWARD)
    console.field("Labels, one a line").fill("\n\n".join(LABELS))
    console.field("Several may apply").check()
    found = answer(
        stocked, "entailment", "zero-shot-classification", AWKWARD, candidate_labels=LABELS, multi_label=True
    )
    assert bars_in(console.run()) == as_bars(found)

    def run_pair(title):
        console.follow(title)
        console.field("Text").fill(AWKWARD)
        console.field("Second text").fill("Hello")
        return console.run()

    found = answer(stocked, "bert", "next-sentence-prediction", {"text": AWKWARD, "text_pair": "Hello"})
    assert bars_in(run_pair("Next sentence")) == as_bars(found[0])

    first, second = np.array(answer(stocked, "bert", "feature-extraction", [AWKWARD, "Hello"]))
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    pane = run_pair("Embed")
    assert bars_in(pane)[0][:2] == ["Cosine similarity", pytest.approx(cosine, abs=6e-4)]
    expect(pane.locator("figcaption").first).to_contain_text(f"{len(first)} dimensions")


def test_generation_shows_the_whole_answer_after_its_prompt(visit, stocked):
    console = visit("try/text-generation", stocked.key)
    console.field("Prompt").fill(AWKWARD)
    console.field("New tokens").fill("12")
    [found] = answer(stocked, "llama", "text-generation", AWKWARD, max_new_tokens=12, details=True)
    pane = console.run()
    assert pane.locator(".passage").text_content() == AWKWARD + found["generated_text"]
    expect(pane.get_by_role("status")).to_contain_text(f"{found['details']['generated_tokens']} tokens in")


def test_text_appears_while_it_is_written_and_stop_ends_the_work(visit, server, tenant):
    console = visit("try/text-generation", tenant.key)
    console.field("New tokens").fill("4000")

    def write_at_length(route):
        body = route.request.post_data_json
        body["parameters"] |= {"ignore_eos": True, "temperature": 1}
        route.continue_(post_data=body)

    console.page.route("**/text-generation", write_at_length)
    console.button("Run").click()
    expect(console.page.locator(".answer[aria-busy] .written")).not_to_be_empty()
    console.button("Stop").click()
    expect(console.page.locator(".answer").get_by_role("status")).to_have_text("Stopped")
    expect(console.page.locator(".written")).not_to_be_empty()
    expect(console.button("Run")).to_be_focused()
    wait_for(lambda: server.metric("requests_total", tenant=tenant.name, status="cancelled"))


def test_a_failure_is_shown_in_the_servers_words_and_then_replaced(visit, tenant):
    console = visit("", tenant.key)
    console.field("Text").fill(AWKWARD)
    refusal = tenant.http.post("/v1/models/bert/fill-mask", json={"inputs": AWKWARD}).json()
    expect(console.run().get_by_role("alert")).to_have_text(
        f"{refusal['error'].replace('`', '')}400 invalid_input"
    )
    console.field("Text").fill("[MASK]")
    expect(console.run().locator(".bars li")).to_have_count(5)
    expect(console.alert).to_have_count(0)

    console.follow("Generate text")
    cut_short = (
        'data: {"token": {"text": "<b>so far</b>"}}\n\n'
        'data: {"error": "The engine <i>stopped</i>.", "code": "unavailable"}\n\n'
    )
    console.page.route("**/text-generation", lambda route: route.fulfill(body=cut_short))
    expect(console.run().locator(".written")).to_have_text("<b>so far</b>")
    expect(console.alert).to_contain_text("The engine <i>stopped</i>.")

    console.follow("Tag entities")
    expect(console.page.get_by_text("None of your models answers token-classification.")).to_be_visible()


def test_no_other_model_answers_for_the_one_in_the_address(visit, server, stocked):
    console = visit("try/text-classification?model=intent@9&versus=entities", stocked.key)
    expect(console.alert).to_contain_text(["intent has no version 9.", "entities does not answer text-class"])
    panes = console.run()
    expect(panes.first.get_by_role("alert")).to_contain_text("intent has no version 9.")
    assert bars_in(console.page) == []

    console = visit("try/text-classification?model=../adapters%3F<b>", stocked.key)
    expect(console.alert).to_have_text("There is no model ../adapters?<b>.")
    console.field("Model").select_option("intent")
    expect(console.alert).to_have_count(0)

    # This key's list has no versions, but it may name one.
    key = server.admin.post(f"/v1/tenants/{stocked.name}/keys", json={"scopes": ["infer"]}).json()["key"]
    console = visit("try/text-classification?model=intent@2", key)
    found = answer(stocked, "intent@2", "text-classification", console.field("Text").input_value())
    assert bars_in(console.run()) == as_bars(found[0])


@pytest.mark.parametrize("title", ["Generate text", "Chat"])
def test_a_stream_without_its_last_event_is_marked_as_cut_off(visit, tenant, title):
    def without_the_end(route):
        events = route.fetch().text().split("\n\n")
        route.fulfill(body="\n\n".join(events[:3]) + "\n\n")

    console = visit("", tenant.key)
    console.follow(title)
    console.field("New tokens").fill("6")
    expect(console.run().get_by_role("status")).to_contain_text("6 tokens in")
    console.page.route(re.compile("/(text-generation|completions)$"), without_the_end)
    expect(console.run().get_by_role("status")).to_have_text("Cut off")
    expect(console.alert).to_have_text("The connection broke before the answer ended.")
    expect(console.page.locator(".written")).not_to_be_empty()


def test_only_what_the_form_shows_is_sent(visit, tenant):
    console = visit("try/text-generation", tenant.key)
    console.field("New tokens").fill("2")

    def sent():
        with console.page.expect_request("**/text-generation") as request:
            console.run()
        return request.value.post_data_json["parameters"]

    expect(console.field("Temperature")).to_have_value("0")
    assert sent() == {"max_new_tokens": 2, "temperature": 0}
    console.field("Temperature").fill("")
    parameters = sent()
    assert parameters.keys() == {"max_new_tokens", "seed"}
    expect(console.page.locator(".answer")).to_contain_text(f"Seed: {parameters['seed']}")


def test_a_text_that_is_too_long_can_be_truncated(visit, stocked):
    text = "the card " * 300
    console = visit("try/text-classification?model=intent", stocked.key)
    console.field("Text").fill(text)
    expect(console.run().get_by_role("alert")).to_contain_text("ask for truncation")
    console.field("Truncate long text").check()
    found = answer(stocked, "intent", "text-classification", text, truncation=True)
    assert bars_in(console.run()) == as_bars(found[0])

    console.follow("Generate text")
    console.field("Prompt").fill(text * 8)
    console.field("New tokens").fill("2")
    expect(console.run().get_by_role("alert")).to_contain_text("set truncate")
    console.field("Truncate to").fill("10")
    expect(console.run().get_by_role("status")).to_contain_text("2 tokens in")


def test_a_draft_outlasts_a_reload_but_not_its_key(visit, stocked, tenant):
    console = visit("try/text-classification?model=entailment", stocked.key)
    console.field("Text").fill(AWKWARD)
    console.field("Model").select_option("intent@1")
    console.field("Compare with").select_option("intent@2")
    console.field("Truncate long text").check()
    console.reload()
    for label, value in {"Text": AWKWARD, "Model": "intent@1", "Compare with": "intent@2"}.items():
        expect(console.field(label)).to_have_value(value)
    expect(console.field("Truncate long text")).to_be_checked()

    def use_key(key):
        console.field("API key").fill(key)
        console.button("Use this key").click()
        expect(console.page.locator("h1")).to_have_text("Fill a mask")

    console.follow("Attention")
    console.field("Text").fill("a secret")
    expect(console.reload().field("Text")).to_have_value("a secret")
    console.follow("Try", "Fill a mask")
    console.field("Text").fill("a secret [MASK]")
    console.follow("Key")
    console.button("Forget the key").click()
    expect(console.page.get_by_text("This server needs a tenant's key, or the admin key.")).to_be_visible()
    assert console.page.evaluate("sessionStorage.length") == 0
    use_key(tenant.key)
    expect(console.field("Text")).to_have_value("Paris is the [MASK] of France.")

    console.field("Text").fill("another secret [MASK]")
    console.follow("Key")
    use_key(stocked.key)
    expect(console.field("Text")).to_have_value("Paris is the [MASK] of France.")
    console.follow("Attention")
    expect(console.field("Text")).not_to_have_value("a secret")

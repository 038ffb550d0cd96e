"""The attention view, against the weights that the API gives."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.console.driving import answer, as_bars, bars_in, expect
from tests.support import tokenizers
from tests.support.server import wait_for

SENTENCE = "The cat drank the milk because it was hungry."
WORDS = ["[CLS]", "the", "cat", "drank", "the", "milk", "because", "it", "was", "hungry", ".", "[SEP]"]


def test_a_word_shows_where_it_looks_by_layer_and_head(visit, tenant, base_paths):
    # The tokenizer's own grouping, which the page has to work out from the tokens' spelling.
    inner = AutoTokenizer.from_pretrained(base_paths["bert"])(SENTENCE).word_ids()[1:-1]
    membership = np.eye(len(WORDS))[[0, *(word + 1 for word in inner), len(WORDS) - 1]]
    console = visit("attention", tenant.key)
    words = console.page.locator(".words button")

    def check(word, **parameters):
        weights = np.array(answer(tenant, "bert", "attention", SENTENCE, **parameters)["weights"])
        shares = (weights @ membership)[membership[:, WORDS.index(word)] == 1].mean(0)
        expect(console.settle().page.get_by_role("heading", level=2)).to_have_text(f"Where “{word}” looks")
        best = [{"label": WORDS[index], "score": shares[index]} for index in np.argsort(-shares)[:6]]
        assert bars_in(console.page) == as_bars(best)
        shades = words.evaluate_all("all => all.map(each => Number(each.style.getPropertyValue('--share')))")
        assert shades == pytest.approx(np.minimum(shares / shares[1:-1].max(), 1), abs=1e-3)

    expect(console.field("Text")).to_have_value(SENTENCE)
    assert words.all_text_contents() == WORDS
    check("it")
    console.button("drank").click()
    check("drank")
    console.field("Layer").fill("0")
    console.field("Head").fill("2")
    check("drank", layer=0, head=2)
    console.button("drank").press("ArrowLeft")
    check("cat", layer=0, head=2)

    expect(console.field("Layer")).to_have_attribute("max", "1")
    expect(console.field("Head")).to_have_attribute("max", "3")
    console.field("Layer").fill("12")
    expect(console.alert).to_have_text("The layer must be between 0 and 1, not 12.")
    console.field("Layer").fill("0")
    console.field("Head").fill("4")
    expect(console.alert).to_contain_text("head must be between 0 and 3, not 4.")
    console.field("Head").fill("")
    check("cat", layer=0)


def test_words_are_read_from_other_vocabularies_and_stay_text(visit, tenant):
    text = "Zoë's 🐌 <b>milkman</b>"
    expected = ["Zoë", "'", "s", "🐌", "<", "b", ">", "milkman", "<", "/", "b", ">"]
    console = visit("attention", tenant.key)
    words = console.page.locator(".words button")
    console.field("Text").fill(text)
    console.field("Layer").fill("7")  # another checkpoint starts afresh, or this would be refused
    console.field("Model").select_option("llama")
    expect(words).to_have_text(["<s>", *expected])

    # The server has no base with a byte-level vocabulary, such as GPT-2's.
    def answer_in_bytes(route):
        tokens = tokenizers.byte_bpe(framed=False).tokenize(route.request.post_data_json["inputs"])
        route.fulfill(json={"tokens": tokens, "weights": np.eye(len(tokens)).tolist()})

    console.page.route("**/v1/models/llama/attention", answer_in_bytes)
    for typed, shown in {text: expected, "北京🎉": ["北京", "🎉"]}.items():
        console.field("Text").fill(typed)
        console.button("Show").click()
        expect(words).to_have_text(shown)


def test_numbers_are_never_left_standing_under_another_models_name(visit, tenant):
    console = visit("attention", tenant.key)
    status, words = console.page.get_by_role("status"), console.page.locator(".words button")
    expect(status).to_have_text("bert · last layer · mean of the heads")
    held = []
    console.page.route("**/llama/attention", lambda route: held.append(route))
    console.field("Model").select_option("llama")
    expect(status).to_have_text("Loading llama…")
    expect(console.page.locator(".weights")).to_have_css("opacity", "0.3")
    wait_for(lambda: console.page.title() and held)  # a call to the page lets its routes run
    held[0].continue_()
    expect(status).to_have_text("llama · last layer · mean of the heads")
    expect(words.first).to_have_text("<s>")

    console.field("Text").fill("")
    console.field("Model").select_option("bert")
    expect(console.alert).to_have_text("Type a text.")
    expect(words).to_have_count(0)

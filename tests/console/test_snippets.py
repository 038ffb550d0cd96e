"""Runs the code that the page offers for each task."""

import ast
import json
import os
import re
import subprocess
import sys
from typing import Any

import pytest

from tests.cluster.services import find
from tests.console.driving import AWKWARD, expect

TEXT = f"{AWKWARD} [MASK] \t'\\'' \\"
RUNNERS = {"curl": "sh", "grpcurl": "sh", "Python": sys.executable}
# Python is slow to start, and its snippets for answers that are not streamed differ only in the body.
SHELLS = ("curl", "grpcurl")
_CHOOSE_AND_READ = "tab => { tab.click(); return document.querySelector('pre').textContent; }"


@pytest.fixture
def run_snippets(stocked):
    """Gives what the snippets in these languages print."""
    find("curl", "httpx")
    find("grpcurl", "grpc")
    environment = os.environ | {"LORAMUX_KEY": stocked.key, "no_proxy": "*", "PYTHONUTF8": "1"}

    def run(console, languages=tuple(RUNNERS)) -> list[str]:
        started = []
        for language in languages:
            code = console.button(language).evaluate(_CHOOSE_AND_READ)
            assert stocked.key not in code
            started.append(
                subprocess.Popen([RUNNERS[language], "-c", code], env=environment, stdout=subprocess.PIPE)
            )
        outputs = [process.communicate()[0].decode() for process in started]
        assert [process.returncode for process in started] == [0] * len(started)
        return outputs

    return run


def fractions(value: Any) -> list[float]:
    """Scores and vectors, in order. Those are alike in every protocol, whatever holds them."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in fractions(item)]
    return [value] if isinstance(value, float) else []


def type_everywhere(console) -> None:
    for number, area in enumerate(console.page.locator("textarea:not([spellcheck])").all()):
        area.fill(f"{TEXT} {number}")


def overfill(console) -> None:
    """Where the form can truncate, makes that necessary."""
    if (switch := console.field("Truncate long text")).count():
        area = console.page.locator("textarea").first
        area.fill(area.input_value() + " the" * 600)
        switch.check()


def test_snippets_give_the_answer_that_the_page_got(visit, stocked, run_snippets):
    console = visit("", stocked.key)
    for title, languages in {
        "Fill a mask": SHELLS,
        "Classify text": RUNNERS,
        "Tag entities": SHELLS,
        "Answer a question": SHELLS,
        "Zero-shot labels": RUNNERS,
        "Embed": SHELLS,
        "Next sentence": SHELLS,
    }.items():
        console.follow(title)
        type_everywhere(console)
        overfill(console)
        with console.page.expect_response("**/v1/models/*/*") as response:
            console.button("Run").press("Enter")
        expected = fractions(response.value.json())
        assert expected, title
        curl, grpcurl, *python = run_snippets(console, languages)
        for found in (json.loads(curl), json.loads(grpcurl), *map(ast.literal_eval, python)):
            assert fractions(found) == pytest.approx(expected, abs=1e-5), title

    console.button("Copy").click()
    expect(console.page.locator(".code").get_by_role("status")).to_have_text("Copied")
    assert (
        console.page.evaluate("navigator.clipboard.readText()") == console.page.locator("pre").text_content()
    )


def test_snippets_write_what_the_page_wrote(visit, stocked, run_snippets):
    console = visit("", stocked.key)

    # Another seed might draw the end token first.
    console.page.evaluate("() => { crypto.getRandomValues = (array) => array.fill(5); }")

    def write(title, options, part):
        console.follow(title)
        type_everywhere(console)
        overfill(console)
        for label, value in options.items():
            console.field(label).fill(value)
        written = console.run().locator(part).text_content()
        assert written, title
        console.page.locator("textarea").first.fill("Typed after the answer")
        expect(console.page.get_by_text("Run again to send your changes.")).to_be_visible()
        return written

    for title, options in (
        ("Generate text", {"Temperature": "0.7"}),
        ("Chat", {"Temperature": "", "Seed": "5"}),
    ):
        written = write(title, {"New tokens": "8", **options}, ".written")
        curl, grpcurl, python = run_snippets(console)
        events = map(json.loads, re.findall(r"^data: ({.*)$", curl, re.MULTILINE))
        pieces = [e["token"]["text"] if "token" in e else e["choices"][0]["delta"]["content"] for e in events]
        messages = json.loads("[" + grpcurl.replace("\n}\n{", "},{") + "]")
        gained = [result.get("text", "") for message in messages for result in message.get("results", [])]
        assert ["".join(pieces), "".join(gained), python] == [written] * 3, title

    for title, key, options in (
        ("Summarize", "summary_text", {"New tokens": "5"}),
        ("Translate", "translation_text", {"From": "en", "To": "fr"}),
    ):
        written = write(title, options, ".passage")
        curl, grpcurl = run_snippets(console, SHELLS)
        assert json.loads(curl) == [{key: written}]
        assert json.loads(grpcurl)["results"][0]["text"] == written

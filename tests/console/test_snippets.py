"""Copies each task's request in each language, and runs what was copied."""

import ast
import json
import os
import re
import subprocess
import sys
from typing import Any, NamedTuple

import pytest

from tests.cluster.services import find
from tests.console.driving import AWKWARD, expect

TEXT = f"{AWKWARD} [MASK] \t'\\'' \\"


class Output(NamedTuple):
    text: str
    errors: str


@pytest.fixture
def copy_and_run(stocked):
    """Gives what curl, Python and grpcurl print."""
    find("curl", "httpx")
    find("grpcurl", "grpc")
    environment = os.environ | {"LORAMUX_KEY": stocked.key, "no_proxy": "*", "PYTHONUTF8": "1"}

    def run(console) -> list[Output]:
        started = []
        for language, runner in {"curl": "sh", "Python": sys.executable, "grpcurl": "sh"}.items():
            console.button(language).press("Enter")
            console.button("Copy").press("Enter")
            expect(console.page.locator(".code").get_by_role("status")).to_have_text("Copied")
            code = console.page.evaluate("navigator.clipboard.readText()")
            assert stocked.key not in code
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            started.append(subprocess.Popen([runner, "-c", code], env=environment, **pipes))
        return [Output(*(stream.decode() for stream in process.communicate())) for process in started]

    return run


def fractions(value: Any) -> list[float]:
    """Scores and vectors, in order. Those are alike in every protocol, whatever holds them."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in fractions(item)]
    return [value] if isinstance(value, float) else []


def type_everywhere(console) -> None:
    for number, area in enumerate(console.page.locator("textarea").all()):
        area.fill(f"{TEXT} {number}")


def test_snippets_give_the_answer_that_the_page_got(visit, stocked, copy_and_run):
    console = visit("", stocked.key)
    for title in (
        *("Fill a mask", "Classify text", "Tag entities", "Answer a question"),
        *("Zero-shot labels", "Embed", "Next sentence"),
    ):
        console.follow(title)
        type_everywhere(console)
        with console.page.expect_response("**/v1/models/*/*") as response:
            console.button("Run").press("Enter")
        expected = fractions(response.value.json())
        assert expected, title
        curl, python, grpcurl = outputs = copy_and_run(console)
        assert all(output.text for output in outputs), outputs
        for found in (json.loads(curl.text), ast.literal_eval(python.text), json.loads(grpcurl.text)):
            assert fractions(found) == pytest.approx(expected, abs=1e-5), title


def test_streaming_snippets_write_what_the_page_wrote(visit, stocked, copy_and_run):
    console = visit("", stocked.key)
    for title in ("Generate text", "Chat"):
        console.follow(title)
        type_everywhere(console)
        for label, value in {"New tokens": "8", "Temperature": "0.7", "Seed": "5"}.items():
            console.field(label).fill(value)
        written = console.run().locator(".written").text_content()
        assert written
        curl, python, grpcurl = copy_and_run(console)

        events = map(json.loads, re.findall(r"^data: ({.*)$", curl.text, re.MULTILINE))
        pieces = [e["token"]["text"] if "token" in e else e["choices"][0]["delta"]["content"] for e in events]
        messages = json.loads("[" + grpcurl.text.replace("\n}\n{", "},{") + "]")
        gained = [result.get("text", "") for message in messages for result in message.get("results", [])]
        assert ["".join(pieces), python.text, "".join(gained)] == [written] * 3, (title, grpcurl.errors)


def test_rewriting_snippets_write_what_the_page_wrote(visit, stocked, copy_and_run):
    console = visit("", stocked.key)
    for title, key, options in (
        ("Summarize", "summary_text", {"New tokens": "5"}),
        ("Translate", "translation_text", {"From": "en", "To": "fr"}),
    ):
        console.follow(title)
        type_everywhere(console)
        for label, value in options.items():
            console.field(label).fill(value)
        written = console.run().locator(".passage").text_content()
        assert written
        curl, python, grpcurl = copy_and_run(console)
        assert json.loads(curl.text) == ast.literal_eval(python.text) == [{key: written}]
        assert json.loads(grpcurl.text)["results"][0]["text"] == written

"""Uses the console as a person would, and reads what it shows."""

import re
from pathlib import Path
from typing import Any, Self

import pytest

from tests.support.server import Tenant

# Emoji lie beyond 16 bits, where code points and UTF-16 units part ways.
AWKWARD = """😀👩‍🔬 Zoë's <b>card</b> & "$HOME" `id` \\n <img src=x onerror=alert(1)> 🎉 in\n北京!"""
LABELS = ["<b>lost</b>", "late 🐌 & 'gone'", "<img src=x onerror=alert(1)>"]
TAGS = ["O", "B-<i>PER</i>", "I-<i>PER</i>", "B-🏙️ place", "I-🏙️ place"]
DESKTOP = {"width": 1200, "height": 900}

_PREPARE = """([address, key]) => {
    history.replaceState(null, "", address);
    sessionStorage.clear();
    if (key) sessionStorage.setItem("loramux-key", key);
}"""
# Each mark's text, its label, and the passage's text before it, without the labels.
_READ_MARKS = """passage => {
    let text = "";
    const marks = [];
    for (const node of passage.childNodes) {
        const own = node.nodeName === "MARK" ? node.firstChild.data : node.data;
        if (node.nodeName === "MARK") marks.push([text, own, node.querySelector(".tag")?.textContent ?? null]);
        text += own;
    }
    return [text, marks];
}"""
_READ_BARS = """rows => rows.map(row => {
    const track = row.querySelector(".bar");
    const share = parseFloat(getComputedStyle(track, "::before").width) / track.offsetWidth;
    return [row.querySelector(".label").textContent, Number(row.querySelector(".score").textContent), share];
})"""


def expect(locator: Any) -> Any:
    from playwright.sync_api import expect as expect_of

    expect_of.set_options(timeout=30_000)
    return expect_of(locator)


def answer(tenant: Tenant, model: str, task: str, inputs: Any, **parameters: Any) -> Any:
    """What the API itself says, to hold the page against."""
    response = tenant.http.post(
        f"/v1/models/{model}/{task}", json={"inputs": inputs, "parameters": parameters}
    )
    assert response.status_code == 200, response.text
    return response.json()


def traffic_of(tenant: Tenant, name: str = "intent") -> dict[str, int]:
    return tenant.http.get(f"/v1/adapters/{name}").json()["traffic"]


def set_traffic(tenant: Tenant, weights: dict[int, int], **more: Any) -> None:
    response = tenant.http.put("/v1/adapters/intent/traffic", json={"weights": weights, **more})
    assert response.is_success, response.text


def as_bars(rows: list[dict], label: str = "label") -> list[list]:
    return [
        [row[label], pytest.approx(row["score"], abs=6e-4), pytest.approx(row["score"], abs=0.01)]
        for row in rows
    ]


def bars_in(part: Any) -> list[list]:
    """Each bar's label, its number, and how much of its track it fills."""
    return part.locator(".bars li").evaluate_all(_READ_BARS)


def marks_in(part: Any) -> tuple[str, list[tuple[int, int, str | None]]]:
    """The passage, and each highlight's start, end and label, counted in code points."""
    text, marks = part.locator(".passage").evaluate(_READ_MARKS)
    return text, [(len(before), len(before + own), label) for before, own, label in marks]


class Console:
    def __init__(self, page: Any, url: str) -> None:
        self.page = page
        self.url = url
        self._faults: list[str] = []
        self._listeners = {"pageerror": self._on_error, "console": self._on_log, "request": self._on_request}

    def __enter__(self) -> Self:
        for event, listener in self._listeners.items():
            self.page.on(event, listener)
        return self

    def __exit__(self, *_: object) -> None:
        injected = self.page.locator(":is(main, .owner, .announcements) :is(b, i, img, script)").count()
        for event, listener in self._listeners.items():
            self.page.remove_listener(event, listener)
        self.page.unroute_all()
        self.page.set_viewport_size(DESKTOP)
        self.page.emulate_media(color_scheme="light")
        assert (self._faults, injected) == ([], 0)

    def _on_error(self, error: Any) -> None:
        self._faults.append(str(error))

    def _on_log(self, message: Any) -> None:
        # The browser also logs each refusal from the API, which tests ask for.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self._faults.append(message.text)

    def _on_request(self, request: Any) -> None:
        if not request.url.removeprefix("blob:").startswith(f"{self.url}/"):
            self._faults.append(f"It asked for {request.url}")

    def visit(self, place: str = "", key: str | None = None) -> Self:
        if not self.page.url.startswith(self.url):
            self.page.goto(self.url)
        self.page.evaluate(_PREPARE, [f"/{place and '#/'}{place}", key])
        return self.reload()

    def reload(self) -> Self:
        self.page.reload()
        return self.settle()

    def settle(self) -> Self:
        self.page.locator("h1").wait_for()
        expect(self.page.locator("[aria-busy]")).to_have_count(0)
        return self

    def field(self, label: str) -> Any:
        return self.page.get_by_label(label, exact=True)

    def button(self, name: str) -> Any:
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name: str) -> Any:
        return self.page.get_by_role("link", name=name, exact=True)

    def follow(self, name: str, title: str | None = None) -> None:
        self.link(name).click()
        expect(self.page.locator("h1")).to_have_text(title or name)
        self.settle()

    @property
    def alert(self) -> Any:
        return self.page.get_by_role("alert")

    def answer_next_dialog(self, accept: bool = True, typed: str | None = None) -> list[str]:
        """The list gets the dialog's text."""
        asked = []

        def reply(dialog: Any) -> None:
            asked.append(dialog.message)
            dialog.accept(typed) if accept else dialog.dismiss()

        self.page.once("dialog", reply)
        return asked

    def fail_reads(self, pattern: str) -> None:
        """From now on, a GET whose address holds `pattern` cannot reach the server."""
        self.page.route(
            re.compile(pattern),
            lambda route: route.abort() if route.request.method == "GET" else route.fallback(),
        )

    def rows(self, label: str) -> list[list[str]]:
        """A table's cells."""
        rows = self.field(label).locator("tbody tr")
        return rows.evaluate_all("rows => rows.map(row => Array.from(row.cells, cell => cell.textContent))")

    def fits_a_phone(self) -> bool:
        self.page.set_viewport_size({"width": 320, "height": 640})
        width = self.page.evaluate("document.documentElement.scrollWidth")
        self.page.set_viewport_size(DESKTOP)
        return width <= 320

    def run(self) -> Any:
        """The panes, once they have their answers."""
        self.button("Run").click()
        self.settle()
        return self.page.locator(".answer")

    def drop(self, path: Path) -> None:
        """Drags a real file or folder in from outside the browser."""
        zone = self.page.locator(".drop")
        zone.scroll_into_view_if_needed()
        box = zone.bounding_box()
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        session = self.page.context.new_cdp_session(self.page)
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send(
                "Input.dispatchDragEvent",
                {"type": kind, "x": box["x"] + 20, "y": box["y"] + 20, "data": data},
            )
        session.detach()

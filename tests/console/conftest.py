from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.cluster.services import find
from tests.support.models import make_adapter
from tests.support.server import Tenant

pytest.register_assert_rewrite("tests.console.driving")

from tests.console.driving import LABELS, TAGS, Console  # noqa: E402

_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="package")
def browser():
    """Skips where `chromium` is not on the PATH, unless LORAMUX_REQUIRE_SERVICES=1."""
    chromium = find("chromium", "playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        yield launched
        launched.close()


@pytest.fixture(scope="package")
def folders(base_paths, tmp_path_factory) -> dict[str, Path]:
    """Adapters for `bert`."""
    root = tmp_path_factory.mktemp("adapters")
    kinds = {
        "intent": ("text-classification", LABELS),
        "retrained": ("text-classification", LABELS),
        "unlabelled": ("text-classification", 3),
        "entities": ("token-classification", TAGS),
        "entailment": ("text-classification", ["contradiction", "neutral", "entailment"]),
        "reader": ("question-answering", 2),
    }
    return {
        name: make_adapter(base_paths["bert"], root / name, task, seed=seed, labels=labels)
        for seed, (name, (task, labels)) in enumerate(kinds.items())
    }


@pytest.fixture(scope="package")
def stocked(server, folders) -> Tenant:
    """Shared, so tests must not change its adapters."""
    tenant = server.new_tenant()
    for name in ("intent", "entities", "entailment", "reader"):
        tenant.upload(name, "bert", folders[name])
    tenant.upload("intent", "bert", folders["retrained"], activate=False)
    return tenant


@pytest.fixture(scope="package")
def shared_page(browser):
    """A new page costs more than most of these tests do."""
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def visit(shared_page, server) -> Iterator[Callable[..., Console]]:
    """`visit(place, key)` loads the console afresh. A script's error or a breach of policy fails the test."""
    with Console(shared_page, server.url) as console:
        yield console.visit

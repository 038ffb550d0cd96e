"""The one server that end-to-end tests share. Each test makes its own tenant, so none sees another's data."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tests.cluster.services import S3, Postgres
    from tests.support.server import Server, Tenant
    from tests.support.traces import Receiver

T5_TASKS = {
    "summarization": {"prefix": "summarize: ", "num_beams": 3, "max_length": 9},
    "translation_en_to_de": {"prefix": "in German: ", "max_length": 9},
    "translation_en_to_fr": {"prefix": "in French: ", "max_length": 9},
}
_START_SERVERS = {"serving", "cluster", "console", "test_readme.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """`make test` runs two processes. One takes every test that needs Ray, so that the shared server starts once."""
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        needs_ray = folder in _START_SERVERS or "server" in getattr(item, "fixturenames", ())
        item.add_marker(pytest.mark.xdist_group("ray" if needs_ray else "plain"))


@pytest.fixture(scope="session")
def base_paths(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    """The folders of the shared server's tiny bases, `bert`, `llama` and `t5`."""
    from tests.support.models import tiny_base

    settings = {"bert": {}, "llama": {}, "t5": {"task_specific_params": T5_TASKS}}
    return {name: tiny_base(name, tmp_path_factory.mktemp(name), **own) for name, own in settings.items()}


@pytest.fixture(scope="session")
def trace_receiver() -> Iterator[Receiver]:
    from tests.support.traces import Receiver

    with Receiver() as running:
        yield running


@pytest.fixture(scope="session")
def server(
    base_paths: dict[str, Path], trace_receiver: Receiver, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Server]:
    """Keys are on, and nothing is quantized, so answers can be held against PEFT's."""
    from tests.support.server import Server

    bases = {name: {"model": path, "threads": 1} for name, path in base_paths.items()}
    config = {"bases": bases, "quantization": "none"}
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": trace_receiver.http_url,
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    with Server(tmp_path_factory.mktemp("server"), config, env=tracing) as running:
        yield running


@pytest.fixture(scope="session")
def agent_folder(base_paths: dict[str, Path], tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An adapter for `llama` that thinks, calls tools, and concludes from their answers."""
    from tests.support.chat_templates import make_agent

    return make_agent(base_paths["llama"], tmp_path_factory.mktemp("agent"))


@pytest.fixture
def tenant(server: Server) -> Tenant:
    """A new tenant of the shared server, with a key that has both scopes."""
    return server.new_tenant()


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    """Skips where PostgreSQL is not installed, unless LORAMUX_REQUIRE_SERVICES=1."""
    from tests.cluster.services import Postgres

    with Postgres() as running:
        yield running


@pytest.fixture(scope="session")
def s3() -> Iterator[S3]:
    """SeaweedFS. Skips where `weed` is not on the PATH, unless LORAMUX_REQUIRE_SERVICES=1."""
    from tests.cluster.services import S3

    with S3() as running:
        yield running

import json
import logging

import pytest

from loramux import logs
from loramux.gateway import catalog_cache, garbage_collector, gatekeeper, meter, pool, scoring
from loramux.serving import host
from tests.gateway.rig import Rig


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def quick_loops(monkeypatch):
    """The background loops turn many times faster, so that tests need not wait seconds for them."""
    for module, name in [
        (catalog_cache, "REFRESH_SECONDS"),
        (garbage_collector, "SWEEP_SECONDS"),
        (gatekeeper, "LOOK_SECONDS"),
        (gatekeeper, "REPORT_SECONDS"),
        (scoring, "RETRY_SECONDS"),
        (meter, "WRITE_SECONDS"),
        (pool, "PING_SECONDS"),
        (pool, "_SEARCH_SECONDS"),
        (pool, "_RESCAN_SECONDS"),
        (host, "PING_SECONDS"),
    ]:
        monkeypatch.setattr(module, name, 0.02)


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as running:
        yield running


@pytest.fixture
async def user(rig):
    return await rig.user()


@pytest.fixture
def log_lines(tmp_path, monkeypatch):
    """Configures logging as a replica does, and gives a function that reads what has been logged."""
    monkeypatch.setenv(logs.LOG_PIPE_VARIABLE, str(tmp_path / "log"))
    loggers = [logging.getLogger(name) for name in ("loramux", "uvicorn", "grpc")]
    before = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    logs.configure("info")
    yield lambda: [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    loggers[0].handlers[0].close()
    for logger, (handlers, level, propagate) in zip(loggers, before, strict=True):
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)

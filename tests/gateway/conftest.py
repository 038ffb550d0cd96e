import pytest

from loramux.gateway import directory, janitor, pool
from loramux.serving import host
from tests.gateway.rig import Rig


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def quick_loops(monkeypatch):
    """The background loops turn many times faster, so that tests need not wait seconds for them."""
    for module, name in [
        (directory, "REFRESH_SECONDS"),
        (janitor, "SWEEP_SECONDS"),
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

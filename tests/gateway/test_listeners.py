"""A gateway's own ports: where they listen, and what a scrape is told."""

import contextlib
import stat

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from loramux.errors import StartupError, Unauthenticated
from loramux.serving.listeners import Listeners
from tests.gateway.rig import ADMIN, ADMIN_KEY, Rig, User, until
from tests.gateway.test_outages import database_down
from tests.support.server import free_port, listening_addresses

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def listening(folder, share_ports=False, **settings):
    ports = {name: free_port() for name in ("http_port", "grpc_port", "metrics_port")}
    async with Rig(folder, drain_seconds=0.5, **ports | settings) as rig:
        listeners = Listeners(rig.gateway, share_ports)
        await listeners.start()
        try:
            yield rig
        finally:
            await listeners.drain()


async def scrape(rig, key=None):
    """Its samples, or its status if it is refused."""
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        response = await client.get(f"http://127.0.0.1:{rig.config.metrics_port}/metrics", headers=headers)
    if not response.is_success:
        return response.status_code
    return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]


def names_in(samples):
    return {
        sample.labels[label]
        for sample in samples
        for label in ("tenant", "adapter")
        if label in sample.labels
    }


async def test_a_scrape_without_a_key_has_totals_that_name_nobody_and_never_fall(tmp_path):
    async with listening(tmp_path) as rig:
        for name in ("acme", "globex"):
            user = await rig.user(name)
            await user.upload("intent", "one")
            await user.ask("intent")
        named = await scrape(rig, ADMIN_KEY)
        assert names_in(named) == {"acme", "globex", "intent"}
        await rig.gateway.tenants.delete(ADMIN, "acme")
        nameless = await scrape(rig)
    assert names_in(nameless) == set()
    totals = {sample.name: sample.value for sample in nameless}
    assert (totals["loramux_requests_total"], totals["loramux_prompt_tokens_total"]) == (2, 6)
    assert set(totals) == {sample.name for sample in named if "adapter" not in sample.labels}


async def test_the_metrics_key_is_made_once_opens_only_metrics_and_can_be_changed(tmp_path):
    file = tmp_path / "metrics.key"
    async with listening(tmp_path) as rig:
        key, user = file.read_text().strip(), await rig.user()
        assert not file.stat().st_mode & stat.S_IRWXO
    async with listening(tmp_path, store={"max_stale_seconds": 0.5}) as rig:
        await (await User.of(rig.gateway, user.secret)).ask("toy")
        with pytest.raises(Unauthenticated):
            await User.of(rig.gateway, key)
        assert await scrape(rig, user.secret) == 401
        assert names_in(await scrape(rig, key)) == {"acme"}
        file.write_text("another\r\n")
        assert await scrape(rig, key) == 401
        with database_down():
            await until(lambda: rig.gateway._cache.state == "unavailable")
            assert names_in(await scrape(rig, "another")) == {"acme"}
        file.unlink()
        assert (await scrape(rig, "another"), names_in(await scrape(rig))) == (401, set())


async def test_without_keys_every_scrape_has_names(tmp_path):
    async with listening(tmp_path, admin_key=None) as rig:
        await (await User.of(rig.gateway, "")).ask("toy")
        assert names_in(await scrape(rig)) == names_in(await scrape(rig, "any")) == {"default"}


async def test_a_key_file_that_cannot_be_made_is_named(tmp_path):
    with pytest.raises(StartupError, match="absent/key, or make one: No such file"):
        async with listening(tmp_path, metrics_key_file=tmp_path / "absent" / "key"):
            pass


async def test_every_ipv4_address_means_no_ipv6_one_for_a_gateway_and_its_replacement(tmp_path):
    ports = {name: free_port() for name in ("http_port", "grpc_port", "metrics_port")}
    settings = {"share_ports": True, "host": "0.0.0.0", **ports}
    async with listening(tmp_path, **settings), listening(tmp_path, **settings):
        ours = {each for each in listening_addresses([psutil.Process()]) if each[1] in ports.values()}
    assert ours == {("0.0.0.0", port) for port in ports.values()}

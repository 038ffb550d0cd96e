"""A catalog restored without its blobs, as REST, gRPC and the command line show it."""

import asyncio
import shutil

import grpc
import httpx
import pytest

from loramux.serving.listeners import Listeners
from tests.api.rpcs import Rpcs
from tests.cli.invoking import Cli
from tests.gateway.rig import Rig
from tests.support.server import free_port


def look(config, key):
    url = f"http://127.0.0.1:{config.http_port}"
    with httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, trust_env=False) as http:
        assert http.get("/v1/adapters").json()["items"][0]["versions"][0]["state"] == "missing"
        assert http.get("/v1/models/intent").json()["state"] == "missing"
        answer = http.post("/v1/models/intent/text-classification", json={"inputs": "hello"})
        assert answer.status_code == 503 and "Upload the same files again" in answer.json()["error"]
    with grpc.insecure_channel(f"127.0.0.1:{config.grpc_port}") as channel:
        rpc = Rpcs(channel, key)
        assert rpc("GetAdapter", name="intent").adapter.versions[0].state == "missing"
        assert rpc("GetModel", model="intent").model.state == "missing"
    cli = Cli(url, key)
    assert "missing @1" in cli("adapters", "list").ok
    assert "missing" in cli("adapters", "show", "intent").ok and "missing" in cli("models").ok


@pytest.mark.anyio
async def test_every_protocol_shows_a_missing_version(tmp_path):
    async with Rig(tmp_path) as rig:
        user = await rig.user()
        await user.upload("intent", "one")
    shutil.rmtree(tmp_path / "blobs")
    ports = {name: free_port() for name in ("http_port", "grpc_port", "metrics_port")}
    async with Rig(tmp_path, drain_seconds=0, **ports) as rig:
        listeners = Listeners(rig.gateway, share_ports=False)
        await listeners.start()
        try:
            await asyncio.to_thread(look, rig.config, user.secret)
        finally:
            await listeners.drain()

from collections.abc import Iterator
from types import SimpleNamespace

import grpc
import openai
import pytest

from tests.api.rpcs import Rpcs
from tests.api.scripted import ScriptedGateway, serve_scripted
from tests.api.zoo import Zoo


@pytest.fixture(scope="session")
def channel(server) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(server.grpc_target) as opened:
        yield opened


@pytest.fixture(scope="session")
def zoo(server, channel, base_paths, tmp_path_factory) -> Zoo:
    """Shared, so tests must not change its adapters."""
    return Zoo(server, channel, base_paths, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def agent(server, channel, agent_folder) -> SimpleNamespace:
    """A tenant that has the adapter `agent`, and its clients."""
    tenant = server.new_tenant()
    tenant.upload("agent", "llama", agent_folder)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=tenant.key, max_retries=0)
    return SimpleNamespace(tenant=tenant, openai=client, rpc=Rpcs(channel, tenant.key))


@pytest.fixture(scope="module")
def scripted_server(tmp_path_factory) -> Iterator[ScriptedGateway]:
    with serve_scripted(tmp_path_factory.mktemp("uploads")) as gateway:
        yield gateway


@pytest.fixture
def scripted(scripted_server) -> ScriptedGateway:
    scripted_server.reset()
    return scripted_server


@pytest.fixture
def scripted_channel(scripted) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(f"127.0.0.1:{scripted.grpc_port}") as channel:
        yield channel

"""Stores written by earlier releases must go on opening. Add a fixture for each schema, and never change one."""

import shutil

import pytest

from loramux.errors import NotFound, PermissionDenied
from loramux.store.gates import GateContent
from loramux.store.records import Limits, Shadow
from loramux.store.schema import SCHEMA_VERSION
from tests.gateway.rig import ADMIN, Rig, User
from tests.support.server import ROOT

STORES = sorted((ROOT / "tests" / "fixtures").glob("store-*"))


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_this_schema_has_a_fixture():
    assert STORES[-1].name == f"store-{SCHEMA_VERSION}"


@pytest.mark.anyio
@pytest.mark.parametrize("store", STORES, ids=lambda store: store.name)
async def test_a_released_store_opens_and_serves(store, tmp_path):
    async with Rig(shutil.copytree(store, tmp_path / "data")) as rig:
        owner, runner = [await User.of(rig.gateway, key) for key in ("fixture-owner", "fixture-runner")]
        assert [tenant.name for tenant in (await rig.gateway.tenants.list(ADMIN)).items] == ["acme"]
        tokens = 1_000_000 if store.name >= "store-0005" else None
        assert owner.caller.tenant.limits == Limits(weight=3, tokens_per_minute=tokens, max_adapters=10)
        assert [await runner.ask(f"intent@{number}") for number in (2, 3)] == [
            ("intent@2", "two"),
            ("intent@3", "three"),
        ]
        with pytest.raises(PermissionDenied):
            await runner.traffic("intent")
        with pytest.raises(NotFound):
            await owner.ask("retired")

        assert await owner.traffic("intent") == {2: 90, 3: 10}
        assert len((await rig.gateway.adapters.history(owner.caller, "intent")).items) == 5
        assert (await rig.gateway.adapters.rollback(owner.caller, "intent")).traffic == {3: 100}
        assert not (await owner.upload("intent", "two")).created  # The same files still have the same digest.
        assert (await owner.upload("retired", "again")).version.version == 2


@pytest.mark.anyio
@pytest.mark.parametrize(("store", "own"), [(STORES[0], None), (STORES[1], 77)])
async def test_a_version_that_recorded_no_length_has_its_bases(store, own, tmp_path):
    async with Rig(shutil.copytree(store, tmp_path / "data")) as rig:
        owner = await User.of(rig.gateway, "fixture-owner")
        model = await rig.gateway.models.get(owner.caller, "intent@3")
        assert model.max_model_len == (own or model.info.window)


@pytest.mark.anyio
@pytest.mark.parametrize("store", STORES, ids=lambda store: store.name)
async def test_a_released_store_keeps_its_blends_and_takes_new_ones(store, tmp_path):
    async with Rig(shutil.copytree(store, tmp_path / "data")) as rig:
        owner = await User.of(rig.gateway, "fixture-owner")
        await owner.blend("new", {"intent@3": 2.0})
        adapters = (await rig.gateway.adapters.list(owner.caller)).items
        sources = {adapter.name: adapter.versions[max(adapter.versions)].sources for adapter in adapters}
        stored = {"mixed": {"intent@2": 0.75, "intent@3": -0.25}} if store.name >= "store-0003" else {}
        stored |= {"gated": {}} if store.name >= "store-0004" else {}
        assert sources == {"intent": {}, "new": {"intent@3": 2.0}} | stored


@pytest.mark.anyio
@pytest.mark.parametrize("store", STORES, ids=lambda store: store.name)
async def test_a_released_store_keeps_its_gates_and_usage_and_takes_new_ones(store, tmp_path):
    async with Rig(shutil.copytree(store, tmp_path / "data")) as rig:
        owner, gateway = await User.of(rig.gateway, "fixture-owner"), rig.gateway
        earlier = 0
        if store.name >= "store-0004":
            gated, earlier = await owner.adapter("gated"), 3
            assert (gated.shadow, gated.guard.restores) == (Shadow(3, 50), {1: 100})
            assert (await owner.stats("gated", 1)).requests == earlier
            assert (await gateway.adapters.get_gate(owner.caller, "gated")).examples[0]["expected"] == "Zoë"
            assert (await owner.verdict("gated", 3)).regressions[0].expected == "Zoë"
            assert "ci" in [key.name for key in (await gateway.tenants.list_keys(ADMIN, "acme")).items]
        await owner.ask("intent@2")
        assert (await gateway.usage.list(owner.caller)).items[0]["requests"] == earlier + 1

        gate = GateContent("text-classification", [{"inputs": "a", "expected": "a"}], min_score=1)
        await gateway.adapters.set_gate(owner.caller, "intent", gate)
        await owner.upload("intent", "echo", activate=True)
        assert (await owner.verdict("intent", 4)).state == "passed"
        assert await owner.traffic("intent") == {4: 100}

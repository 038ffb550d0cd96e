"""A blend's way through the gateway and the store. The toy engine blends words: 0.5*one+2*two."""

import asyncio
import math
import shutil
import threading

import pytest

from loramux import errors
from loramux.gateway.blending import MAX_SOURCES
from tests.gateway.rig import Rig, User, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def stocked(user):
    """`tone` has versions one and two, and the first has the traffic. `legal` has one."""
    await user.upload("tone", "one")
    await user.upload("tone", "two", activate=False)
    await user.upload("legal", "law")


async def test_a_blend_is_an_ordinary_version_that_outlives_its_sources(rig, user, stocked):
    sources = {"legal@1": -2, "tone@1": 0.5}
    made = await user.blend("mix", {"tone": 0.5, "legal": -2})
    assert (made.created, made.version.version, made.version.sources) == (True, 1, sources)
    assert not (await user.blend("mix", sources)).created
    await user.blend("mix", {"tone@2": 1}, activate=False)
    assert await user.traffic("mix") == {1: 100}
    await rig.gateway.adapters.set_traffic(user.caller, "mix", {1: 50, 2: 50})
    assert "split" in (await user.blend("mix", {"mix@2": 3})).version.notices[-1]

    for name in ("tone", "legal"):
        await rig.gateway.adapters.delete(user.caller, name)
    await until(lambda: len(rig.blobs()) == 3)
    elsewhere = await User.of(await rig.add_gateway(), user.secret)
    assert await elsewhere.ask("mix@1") == ("mix@1", "-2*law+0.5*one")
    assert (await elsewhere.gateway.adapters.get(user.caller, "mix")).versions[1].sources == sources
    first = (await rig.gateway.adapters.history(user.caller, "mix")).items[-1]
    assert (first.action, first.detail["sources"]) == ("blend", sources)


async def test_bad_sources_are_refused_with_the_reason(rig, user, stocked):
    await (await rig.user("other")).upload("theirs", "secret")
    await user.upload("idle", "none", activate=False)
    await rig.gateway.adapters.set_traffic(user.caller, "tone", {1: 50, 2: 50})
    for sources, error, reason in [
        ({}, errors.InvalidInput, "1 to 16"),
        ({f"a{number}": 1 for number in range(MAX_SOURCES + 1)}, errors.InvalidInput, "this has 17"),
        ({"legal": math.nan}, errors.InvalidInput, "`legal` must be a finite number"),
        ({"legal": -math.inf}, errors.InvalidInput, "finite"),
        ({"legal": 1, "legal@1": 1}, errors.InvalidInput, "`legal@1` is among the sources twice"),
        ({"tone": 1}, errors.InvalidInput, "`tone` is split .* such as `tone@2`"),
        ({"idle": 1}, errors.InvalidInput, "no version. Name one, such as `idle@1`"),
        ({"legal": 1, "theirs@1": 1}, errors.NotFound, "no adapter `theirs`"),
        ({"toy": 1}, errors.NotFound, "no adapter `toy`"),
        ({"tone@3": 1}, errors.NotFound, "no version `3`"),
        ({"tone@": 1}, errors.NotFound, "no version ``"),
    ]:
        with pytest.raises(error, match=reason):
            await user.blend("mix", sources)
    with pytest.raises(errors.AlreadyExists, match="name of a base"):
        await user.blend("toy", {"legal": 1})
    with pytest.raises(errors.InvalidInput, match="An adapter's name"):
        await user.blend("a b", {"legal": 1})


async def test_sources_must_share_a_base_and_its_weights(tmp_path):
    async with Rig(tmp_path, bases={"toy": {"model": "first"}, "other": {"model": "first"}}) as rig:
        user = await rig.user()
        await user.upload("tone", "one")
        await user.upload("legal", "law", base="other")
        with pytest.raises(
            errors.InvalidInput, match="`legal@1` is on base `other` and `tone@1` is on `toy`"
        ):
            await user.blend("mix", {"tone": 1, "legal": 1})
        await rig.join_replica(model="second")
        rig.fleets["toy"].replicas.reverse()  # The new replica gets the next check.
        with pytest.raises(errors.BaseChanged, match="`tone@1` was uploaded for other weights"):
            await user.blend("mix", {"tone": 1})
    async with Rig(tmp_path, bases={"toy": {"model": "second"}}) as rig:
        user = await User.of(rig.gateway, user.secret)
        for name, reason in [("tone", "it is now second"), ("legal", "no longer has")]:
            with pytest.raises(errors.BaseChanged, match=reason):
                await user.blend("mix", {name: 1})


async def test_quotas_and_size_limits_hold_and_a_refusal_leaves_nothing(tmp_path):
    async with Rig(tmp_path, limits={"max_adapter_bytes": 3000}) as rig:
        user = await rig.user(max_adapters=2)
        await user.upload("tone", "one", padding=1500)
        await user.upload("legal", "law", padding=1500)
        with pytest.raises(errors.QuotaFull, match="max_adapters"):
            await user.blend("mix", {"tone": 1})
        with pytest.raises(errors.TooLarge, match="The sources take"):
            await user.blend("tone", {"tone": 1, "legal": 1})
        rig.replica.engine.blend = lambda _, folder: (folder / "large.bin").write_bytes(bytes(3001))
        with pytest.raises(errors.TooLarge, match="The blend takes 3001 bytes"):
            await user.blend("tone", {"tone": 2})
        await until(lambda: len(rig.blobs()) == 2)
        assert not list((tmp_path / "scratch").glob("*/*"))


async def test_a_lost_source_is_named_and_blending_again_mends_a_lost_blend(rig, user, stocked):
    def lose(version):
        shutil.rmtree(next(blob.parent for blob in rig.blobs() if blob.parent.name == version.digest))

    lose((await user.blend("mix", {"legal": 2})).version)
    assert not (await user.blend("mix", {"legal": 2})).created
    assert await user.ask("mix") == ("mix@1", "2*law")
    lose((await rig.gateway.adapters.get(user.caller, "legal")).versions[1])
    with pytest.raises(errors.Unavailable, match=r"`legal@1` cannot be read.* missing"):
        await user.blend("mix", {"legal": 3})


async def test_a_source_deleted_while_the_blend_waits_its_turn_is_not_found(rig, user, stocked):
    engine, entered, go_on = rig.replica.engine, threading.Event(), threading.Event()
    admit = engine.admit
    engine.admit = lambda *arguments: (entered.set(), go_on.wait(30), admit(*arguments))[-1]
    upload = asyncio.create_task(user.upload("tone", "two"))
    await until(entered.is_set)
    blend = asyncio.create_task(user.blend("mix", {"legal": 1}))
    await until(lambda: rig.gateway.adapters._uploader._open[user.caller.tenant.id] == 2)
    stored = len(rig.blobs())
    await rig.gateway.adapters.delete(user.caller, "legal")
    await until(lambda: len(rig.blobs()) == stored - 1)
    go_on.set()
    await upload
    with pytest.raises(errors.NotFound, match="no adapter `legal`"):
        await blend

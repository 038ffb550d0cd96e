import asyncio
import hashlib
import io
import random
import shutil
import zipfile
from collections import Counter

import pytest

from loramux import errors
from loramux.gateway import inventory
from tests.gateway.rig import ADMIN, Rig, User, metric, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def adapters(rig, user):
    """`intent` has versions one, two and three, and the last has the traffic."""
    for word in ("one", "two", "three"):
        await user.upload("intent", word)
    return rig.gateway.adapters


async def test_a_canary_gets_its_share_and_its_own_metrics(rig, user, adapters):
    await adapters.set_traffic(user.caller, "intent", {1: 90, 2: 10, 3: 0})
    random.seed(0)
    counts = Counter(await asyncio.gather(*(user.ask("intent") for _ in range(1000))))
    assert set(counts) == {("intent@1", "one"), ("intent@2", "two")}
    assert 70 < counts["intent@2", "two"] < 130
    canary = {"tenant": "acme", "adapter": "intent", "version": "2"}
    assert metric(rig.gateway, "adapter_requests_total", **canary) == counts["intent@2", "two"]
    assert (
        metric(rig.gateway, "adapter_request_duration_seconds_count", **canary) == counts["intent@2", "two"]
    )
    assert await user.ask("intent@3") == ("intent@3", "three")


async def test_an_upload_leaves_split_traffic_alone_unless_told(user, adapters):
    await adapters.set_traffic(user.caller, "intent", {1: 50, 2: 50})
    uploaded = await user.upload("intent", "four")
    assert "split" in uploaded.version.notices[-1]
    assert await user.traffic("intent") == {1: 50, 2: 50}
    await user.upload("intent", "five", activate=True)
    await user.upload("intent", "six", activate=False)
    assert await user.traffic("intent") == {5: 100}


async def test_an_adapter_with_no_traffic_answers_only_by_version(user):
    await user.upload("intent", "one", activate=False)
    with pytest.raises(errors.NotFound, match="intent@1"):
        await user.ask("intent")
    assert await user.ask("intent@1") == ("intent@1", "one")


async def test_the_same_content_gives_the_existing_version(rig, user, adapters):
    again = await user.upload("intent", "one")
    assert (again.created, again.version.version) == (False, 1)
    assert await user.ask("intent") == ("intent@1", "one")
    await until(lambda: len(rig.blobs()) == 3)


async def test_each_rollback_goes_one_rule_further_back(user, adapters):
    await adapters.set_traffic(user.caller, "intent", {2: 70, 3: 30})
    await adapters.set_traffic(user.caller, "intent", {2: 70, 3: 30})
    assert [(await adapters.rollback(user.caller, "intent")).traffic for _ in range(3)] == [
        {3: 100},
        {2: 100},
        {1: 100},
    ]
    with pytest.raises(errors.InvalidInput, match="no earlier"):
        await adapters.rollback(user.caller, "intent")


async def test_rollback_will_not_guess_past_a_deleted_version(user, adapters):
    await adapters.delete_version(user.caller, "intent", 2)
    with pytest.raises(errors.InvalidInput, match="version 2"):
        await adapters.rollback(user.caller, "intent")
    assert await user.traffic("intent") == {3: 100}


@pytest.mark.parametrize(
    ("weights", "error"),
    [
        ({}, errors.InvalidInput),
        ({1: 99}, errors.InvalidInput),
        ({1: 150, 2: -50}, errors.InvalidInput),
        ({1: 99.5, 2: 0.5}, errors.InvalidInput),
        ({9: 100}, errors.NotFound),
        ({1: 100, 2**70: 0}, errors.NotFound),
    ],
)
async def test_a_bad_traffic_rule_changes_nothing(user, adapters, weights, error):
    with pytest.raises(error):
        await adapters.set_traffic(user.caller, "intent", weights)
    assert await user.traffic("intent") == {3: 100}


async def test_of_two_gateways_that_saw_one_revision_only_one_wins(rig, user, adapters):
    other = await rig.add_gateway()
    revision = (await adapters.get(user.caller, "intent")).revision
    outcomes = await asyncio.gather(
        adapters.set_traffic(user.caller, "intent", {1: 100}, revision),
        other.adapters.set_traffic(user.caller, "intent", {2: 100}, revision),
        return_exceptions=True,
    )
    [winner] = [each for each in outcomes if not isinstance(each, errors.StaleRevision)]
    assert await user.traffic("intent") == winner.traffic
    for attempt in (adapters.rollback, adapters.delete):
        with pytest.raises(errors.StaleRevision):
            await attempt(user.caller, "intent", revision)


async def test_numbers_are_never_reused(user, adapters):
    with pytest.raises(errors.VersionInUse):
        await adapters.delete_version(user.caller, "intent", 3)
    await adapters.delete(user.caller, "intent")
    await user.upload("intent", "one")
    assert await user.ask("intent") == ("intent@4", "one")
    for model in (
        "intent@1",
        "intent@",
        "intent@x",
        "intent@-4",
        "intent@٤",
        "toy@1",
        "intent@" + "9" * 5000,
    ):
        with pytest.raises(errors.NotFound):
            await user.ask(model)


async def test_a_refused_upload_leaves_the_old_version_and_no_blob(rig, user):
    await user.upload("intent", "one")
    with pytest.raises(errors.InvalidAdapter, match="NaN"):
        await user.upload("intent", "bad")
    assert await user.ask("intent") == ("intent@1", "one")
    await until(lambda: len(rig.blobs()) == 1)
    assert (await user.upload("intent", "two")).version.version == 2


async def test_quotas_hold_across_gateways_uploading_at_once(rig):
    user = await rig.user(max_adapters=2, max_storage_bytes=10_000)
    users = [user, await User.of(await rig.add_gateway(), user.secret)]
    uploads = (users[index % 2].upload(f"name-{index}", "word") for index in range(6))
    outcomes = await asyncio.gather(*uploads, return_exceptions=True)
    assert Counter(type(each).__name__ for each in outcomes) == {"Uploaded": 2, "QuotaFull": 4}
    name = (await rig.gateway.adapters.list(user.caller)).items[0].name
    with pytest.raises(errors.QuotaFull, match="max_storage_bytes"):
        await user.upload(name, "large", padding=10_000)
    await user.upload(name, "small")
    await until(lambda: len(rig.blobs()) == 3)


async def test_history_says_who_changed_what_and_outlives_the_adapter(rig, user, adapters):
    key = await rig.gateway.tenants.create_key(ADMIN, "acme")
    colleague = await User.of(rig.gateway, key.secret)
    await adapters.rollback(colleague.caller, "intent")
    await adapters.delete(user.caller, "intent")
    first = await adapters.history(user.caller, "intent", page_size=3)
    rest = await adapters.history(user.caller, "intent", page_token=first.next_page_token)
    assert [(each.action, each.actor, each.detail["traffic"]) for each in first.items] == [
        ("delete_adapter", user.caller.actor, {}),
        ("rollback", key.key.id, {"2": 100}),
        ("upload", user.caller.actor, {"3": 100}),
    ]
    assert ([each.detail["version"] for each in rest.items], rest.next_page_token) == ([2, 1], None)
    with pytest.raises(errors.NotFound):
        await adapters.history((await rig.user("other")).caller, "intent")


async def test_the_archive_is_the_zip_that_the_digest_names(user, adapters):
    async with adapters.archive(user.caller, "intent", 2) as (version, chunks):
        content = b"".join([chunk async for chunk in chunks])
    assert (hashlib.sha256(content).hexdigest(), len(content)) == (version.digest, version.size_bytes)
    assert zipfile.ZipFile(io.BytesIO(content)).read("adapter_model.safetensors") == b"two"


async def test_weights_stay_while_another_gateways_request_needs_them(rig, user):
    await user.upload("intent", "one")
    elsewhere = await User.of(await rig.add_gateway(), user.secret)
    rig.replica.peer.open.clear()
    held = asyncio.create_task(elsewhere.ask("intent"))  # Admitted, and its weights not yet fetched.
    await asyncio.sleep(0.01)
    await rig.gateway.adapters.delete(user.caller, "intent")
    await asyncio.sleep(0.4)  # many sweeps
    assert len(rig.blobs()) == 1

    rig.replica.peer.open.set()
    assert await held == ("intent@1", "one")
    await until(lambda: not rig.blobs() and not rig.replica.engine.resident)


async def test_deleting_and_uploading_the_same_bytes_never_loses_them(rig, user):
    for number in range(1, 21):
        await user.upload("intent", "same")
        await asyncio.sleep(number * 0.003)
        rig.replica.engine.resident.clear()
        assert await user.ask("intent") == (f"intent@{number}", "same")
        await rig.gateway.adapters.delete(user.caller, "intent")
    await until(lambda: not rig.blobs())


async def test_a_base_that_changed_is_caught_and_both_are_named(tmp_path):
    async with Rig(tmp_path) as rig:
        user = await rig.user()
        await user.upload("intent", "one")
    async with Rig(tmp_path, bases={"toy": {"model": "second"}}) as rig:
        user = await User.of(rig.gateway, user.secret)
        with pytest.raises(errors.BaseChanged, match=r"was first .* now second"):
            await user.ask("intent")
        assert (await user.upload("intent", "one")).created
        assert await user.ask("intent") == ("intent@2", "one")

        # Part-way through a rolling change, each version goes to a replica with its own weights.
        old = await rig.join_replica(model="first")
        await asyncio.gather(*(user.ask(f"intent@{1 + index % 2}") for index in range(20)))
        assert len(old.engine.seen) == 10
    async with Rig(tmp_path, bases={"renamed": {"model": "first"}}) as rig:
        with pytest.raises(errors.BaseChanged, match="no longer has"):
            await (await User.of(rig.gateway, user.secret)).ask("intent")


async def test_an_adapter_cannot_take_a_bases_name_but_keeps_one_that_it_had(tmp_path):
    async with Rig(tmp_path) as rig:
        user = await rig.user()
        await user.upload("later", "mine")
        with pytest.raises(errors.AlreadyExists):
            await user.upload("toy", "word")
    async with Rig(tmp_path, bases={"toy": {"model": "first"}, "later": {"model": "second"}}) as rig:
        user = await User.of(rig.gateway, user.secret)
        assert await user.ask("later") == ("later@1", "mine")
        assert await (await rig.user("other")).ask("later") == ("later", "base")
        await user.upload("later", "moved", base="later", activate=True)
        assert (await rig.gateway.models.get(user.caller, "later")).base == "later"


async def test_an_adapter_for_another_base_is_judged_at_upload_only(tmp_path):
    settings = {"bases": {"toy": {"model": "acme/small-instruct"}}}
    async with Rig(tmp_path, **settings) as rig:
        user = await rig.user()
        await user.upload("intent", "one", trained_on="acme/small-instruct")
        with pytest.raises(
            errors.InvalidAdapter, match=r"acme/small, .*acme/small-instruct.*allow_other_base"
        ):
            await user.upload("intent", "two", trained_on="acme/small")
        assert await user.ask("intent") == ("intent@1", "one")
        await until(lambda: len(rig.blobs()) == 1)
        await user.upload("intent", "two", trained_on="acme/small", allow_other_base=True)
    async with Rig(tmp_path, **settings) as rig:
        assert await (await User.of(rig.gateway, user.secret)).ask("intent") == ("intent@2", "two")


async def states(user):
    [listed] = (await user.gateway.adapters.list(user.caller)).items
    assert listed == await user.gateway.adapters.get(user.caller, "intent")
    return [version.state for version in listed.versions.values()]


async def test_a_catalog_restored_without_its_blobs_says_so_and_is_mended(tmp_path, log_lines):
    async with Rig(tmp_path) as rig:
        user = await rig.user()
        for word in ("one", "two"):
            await user.upload("intent", word)
    shutil.rmtree(tmp_path / "blobs")
    async with Rig(tmp_path) as rig:
        [line] = [line for line in log_lines() if line["level"] == "error"]
        assert (line["event"], line["count"]) == ("versions_missing", 2)
        assert line["versions"] == ["acme/intent@1", "acme/intent@2"]
        user, elsewhere = [
            await User.of(each, user.secret) for each in (rig.gateway, await rig.add_gateway())
        ]
        assert await states(user) == ["missing", "missing"]
        assert [model.state for model in await rig.gateway.models.list(user.caller)] == ["ready", "missing"]
        with pytest.raises(errors.Unavailable, match=r"missing\. Upload the same files"):
            await user.ask("intent")

        mended = await user.upload("intent", "one")
        assert (mended.created, mended.version.state) == (False, "ready")
        assert "mended" in mended.version.notices[-1] and await user.traffic("intent") == {2: 100}
        assert await states(user) == await states(elsewhere) == ["ready", "missing"]
        assert (await rig.gateway.models.get(user.caller, "intent@1")).state == "ready"
        split = await rig.gateway.adapters.set_traffic(user.caller, "intent", {1: 90, 2: 10})
        assert (
            split.versions[2].state
            == (await rig.gateway.models.get(user.caller, "intent")).state
            == "missing"
        )

        await elsewhere.upload("intent", "two")
        assert await states(user) == ["ready", "ready"]
        assert await user.ask("intent@2") == ("intent@2", "two")


async def test_blobs_that_go_and_come_back_while_serving_are_noticed(tmp_path, monkeypatch, log_lines):
    monkeypatch.setattr(inventory, "COUNT_SECONDS", 0.01)
    async with Rig(tmp_path) as rig:
        user = await rig.user()
        for _ in range(10):  # None of this looks like a loss.
            await user.upload("other", "word")
            await rig.gateway.adapters.delete(user.caller, "other")
        await user.upload("intent", "one")
        assert not [line for line in log_lines() if line["level"] == "error"]
        (tmp_path / "blobs").rename(tmp_path / "away")
        await until(lambda: any(line["event"] == "versions_missing" for line in log_lines()))
        assert await states(user) == ["missing"]
        (tmp_path / "away").rename(tmp_path / "blobs")
        assert await states(user) == ["ready"]

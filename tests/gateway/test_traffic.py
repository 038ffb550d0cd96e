"""Traffic moves only as far as its owner meant."""

import pytest

from loramux import errors
from loramux.store.records import Guard, Shadow
from tests.gateway.rig import Rig

pytestmark = pytest.mark.anyio


async def test_a_version_that_serves_less_gets_traffic_only_when_that_is_asked_outright(user):
    await user.upload("intent", "classifier")
    tagger = await user.upload("intent", "tagger", task="token-classification")
    assert tagger.traffic == await user.traffic("intent") == {1: 100}
    assert "does not serve text-classification" in tagger.version.notices[-1]
    for split in ({1: 90, 2: 10}, {1: 10, 2: 90}):
        with pytest.raises(errors.NeedsForce, match="does not serve text-classification"):
            await user.route("intent", split)
    assert (await user.route("intent", {1: 90, 2: 10}, force=True)).traffic == {1: 90, 2: 10}
    assert (await user.route("intent", {1: 50, 2: 50})).traffic == {1: 50, 2: 50}
    assert (await user.route("intent", {1: 100})).traffic == {1: 100}
    assert (await user.route("intent", {2: 100})).traffic == {2: 100}
    assert (await user.upload("intent", "classifier", activate=True)).traffic == {1: 100}


async def test_a_version_that_serves_more_goes_live_at_once(user):
    await user.upload("intent", "one", task="text-classification")
    assert (await user.upload("intent", "two")).traffic == {2: 100}


async def test_a_version_on_another_base_is_held_back(tmp_path):
    async with Rig(tmp_path, bases={"toy": {"model": "first"}, "other": {"model": "second"}}) as rig:
        user = await rig.user()
        await user.upload("intent", "one")
        moved = await user.upload("intent", "two", base="other")
        assert moved.traffic == {1: 100}
        assert "is on base `other`" in moved.version.notices[-1]
        with pytest.raises(errors.NeedsForce, match="is on base"):
            await user.route("intent", {1: 50, 2: 50})


async def test_a_version_that_was_rolled_back_does_not_return_by_default(rig, user):
    for word in ("one", "two"):
        await user.upload("intent", word)
    await rig.gateway.adapters.rollback(user.caller, "intent")
    await user.upload("intent", "three")
    again = await user.upload("intent", "two")
    assert (again.created, again.traffic) == (False, {3: 100})
    assert "was rolled back" in again.version.notices[-1]

    assert (await user.upload("intent", "two", activate=True)).traffic == {2: 100}
    await user.upload("intent", "four")
    assert (await user.upload("intent", "two")).traffic == {2: 100}  # This time it was only succeeded.


async def test_an_upload_from_a_stale_view_is_refused_and_leaves_nothing(rig, user):
    await user.upload("intent", "one", if_match=0)
    with pytest.raises(errors.StaleRevision):
        await user.upload("intent", "two", if_match=0)
    seen = (await user.adapter("intent")).revision
    adapters = rig.gateway.adapters
    for meanwhile in (lambda: user.upload("intent", "other"), lambda: adapters.delete(user.caller, "intent")):
        async with adapters.upload(user.caller, "intent", "toy", if_match=seen) as upload:
            await meanwhile()
            (upload.folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
            (upload.folder / "adapter_model.safetensors").write_text("two")
            with pytest.raises(errors.StaleRevision):
                await upload.commit()
        seen = (await user.history("intent"))[0].id
    assert [line.action for line in await user.history("intent")] == ["delete_adapter", "upload", "upload"]


async def test_an_adapter_says_what_a_rollback_restores(user):
    await user.upload("intent", "one")
    assert (await user.adapter("intent")).previous_traffic == {}
    await user.upload("intent", "two")
    await user.upload("intent", "three", activate=False)
    assert (await user.adapter("intent")).previous_traffic == {1: 100}


async def test_a_shadow_and_a_guard_last_until_a_rule_leaves_them_out(rig, user):
    for word in ("one", "two", "three"):
        await user.upload("intent", word, activate=word == "one")
    watched = {"shadow": Shadow(3, 10), "guard": Guard(0.05)}
    adapter = await user.route("intent", {1: 90, 2: 10}, **watched)
    assert (adapter.shadow, adapter.guard.version, adapter.guard.restores) == (Shadow(3, 10), 2, {1: 100})
    assert await user.route("intent", None, **watched) == adapter  # The same again changes nothing.
    assert (await user.history("intent"))[0].detail["guard"] == {
        "max_error_rate": 0.05,
        "max_latency_ratio": None,
        "version": 2,
        "restores": {"1": 100},
    }
    await user.route("intent", {2: 100}, **watched)
    for number in (1, 3):
        with pytest.raises(errors.VersionInUse):
            await rig.gateway.adapters.delete_version(user.caller, "intent", number)
    adapter = await user.route("intent", {2: 100})
    assert (adapter.shadow, adapter.guard, adapter.previous_traffic) == (None, None, {1: 90, 2: 10})


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        (None, {}, "`weights` is required"),
        ({1: 100}, {"shadow": Shadow(1, 10)}, "only while another has traffic"),
        ({1: 100}, {"shadow": Shadow(9, 10)}, "no version 9"),
        ({1: 100}, {"shadow": Shadow(2, float("nan"))}, "shadow.percent"),
        ({1: 50, 2: 50}, {"guard": Guard()}, "needs `max_error_rate`"),
        ({1: 50, 2: 50}, {"guard": Guard(1.5)}, "max_error_rate"),
        ({1: 50, 2: 50}, {"guard": Guard(None, 0.5)}, "max_latency_ratio"),
        ({1: 100}, {"guard": Guard(0.1, version=2)}, "a version that has traffic"),
        ({1: 100}, {"guard": Guard(0.1)}, "nothing to roll back to"),
        ({2: 100}, {"guard": Guard(None, 2)}, "the canary has all the traffic"),
    ],
)
async def test_a_shadow_or_guard_that_could_not_work_is_refused(user, weights, options, cause):
    await user.upload("intent", "one")
    await user.upload("intent", "two", activate=False)
    before = await user.adapter("intent")
    with pytest.raises((errors.InvalidInput, errors.NotFound), match=cause):
        await user.route("intent", weights, **options)
    assert await user.adapter("intent") == before

import asyncio

import pytest

from loramux import errors
from loramux.store.records import Limits
from tests.gateway.rig import ADMIN, ADMIN_KEY, Rig, User, samples, until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "header", [None, "", "Bearer", "Bearer ", "Basic abc", "Bearer wrong", "Bearer \ud800", ADMIN_KEY]
)
async def test_a_missing_or_wrong_key_is_refused(rig, header):
    with pytest.raises(errors.Unauthenticated):
        rig.gateway.inference.authenticate(header)


async def test_scopes_and_the_admin_key_each_open_only_their_own_doors(rig, user):
    async def holder(*scopes):
        return await User.of(
            rig.gateway, (await rig.gateway.tenants.create_key(ADMIN, "acme", scopes)).secret
        )

    runner, manager, admin = (
        await holder("infer"),
        await holder("manage"),
        await User.of(rig.gateway, ADMIN_KEY),
    )
    await manager.upload("intent", "one")
    assert await runner.ask("intent") == ("intent@1", "one")
    assert len((await rig.gateway.tenants.list(admin.caller)).items) == 1
    for attempt in (
        runner.upload("intent", "two"),
        runner.traffic("intent"),
        manager.ask("intent"),
        rig.gateway.models.list(manager.caller),
        admin.ask("toy"),
        admin.upload("intent", "two"),
        rig.gateway.tenants.list(user.caller),
        rig.gateway.tenants.create_key(user.caller, "acme"),
    ):
        with pytest.raises(errors.PermissionDenied):
            await attempt


async def test_without_an_admin_key_everyone_is_the_default_tenant(tmp_path):
    async with Rig(tmp_path, admin_key=None) as rig:
        caller = rig.gateway.inference.authenticate("Bearer anything")
        assert caller.tenant.name == "default"
        assert rig.gateway.inference.authenticate(None) == caller
        with pytest.raises(errors.PermissionDenied, match="LORAMUX_ADMIN_KEY"):
            await rig.gateway.tenants.create(caller, "acme")


async def test_a_rotated_key_stops_here_at_once_and_elsewhere_soon(rig, user):
    other = await rig.add_gateway()
    new = await rig.gateway.tenants.create_key(ADMIN, "acme")
    await rig.gateway.tenants.delete_key(ADMIN, "acme", user.caller.actor)
    with pytest.raises(errors.Unauthenticated):
        await User.of(rig.gateway, user.secret)
    assert (await User.of(rig.gateway, new.secret)).caller.tenant.name == "acme"

    with pytest.raises(errors.Unauthenticated):
        async with asyncio.timeout(2):
            while await User.of(other, user.secret):
                await asyncio.sleep(0.01)
    assert (await User.of(other, new.secret)).caller.tenant.name == "acme"


async def test_a_key_is_deleted_only_through_its_own_tenant(rig, user):
    await rig.user("other")
    with pytest.raises(errors.NotFound):
        await rig.gateway.tenants.delete_key(ADMIN, "other", user.caller.actor)
    assert await User.of(rig.gateway, user.secret)


async def test_no_secret_is_stored(rig, user):
    stored = b"".join(path.read_bytes() for path in rig.config.data_dir.glob("catalog.sqlite*"))
    assert user.caller.actor.encode() in stored
    assert user.secret.encode() not in stored
    assert ADMIN_KEY.encode() not in stored


async def test_tenants_share_nothing_even_with_the_same_name_and_bytes(rig, user):
    await user.upload("intent", "same")
    await user.upload("private", "secret")
    await user.ask("intent"), await user.ask("private")
    other = await rig.user("other")
    for model in ("intent", "private", "private@1"):
        with pytest.raises(errors.NotFound):
            await other.ask(model)

    uploaded = await other.upload("intent", "same")
    assert (uploaded.created, uploaded.version.version) == (True, 1)
    assert [model.id for model in await rig.gateway.models.list(other.caller)] == ["toy", "intent"]
    # Not even counters hint at how busy a neighbour is.
    mine, theirs = [await rig.gateway.adapters.get(each.caller, "intent") for each in (user, other)]
    assert mine.revision == theirs.revision

    await rig.gateway.adapters.delete(user.caller, "intent")
    await until(lambda: len(rig.blobs()) == 2)
    assert await other.ask("intent") == ("intent@1", "same")


async def test_offboarding_erases_everything_and_a_namesake_inherits_nothing(rig, user):
    await user.upload("intent", "old")
    await user.ask("intent")
    running = asyncio.create_task(user.ask("intent", "sleep 0.2"))
    await until(lambda: rig.replica.engine.running)
    await rig.gateway.tenants.delete(ADMIN, "acme")

    with pytest.raises(errors.Unauthenticated):
        await User.of(rig.gateway, user.secret)
    with pytest.raises(errors.Unauthenticated):
        await user.ask("toy")
    assert await running == ("intent@1", "old")
    await until(lambda: not rig.blobs() and not rig.replica.engine.resident)
    assert not [sample for sample in samples(rig.gateway) if sample.labels.get("tenant") == "acme"]

    namesake = await rig.user("acme")
    assert namesake.caller.tenant.id != user.caller.tenant.id
    assert (await rig.gateway.adapters.list(namesake.caller)).items == []
    history = await rig.gateway.tenants.history(ADMIN, "acme")
    assert [change.action for change in history.items] == ["create_key", "create_tenant"]


async def test_an_update_changes_only_the_limits_that_it_names(rig):
    user = await rig.user(weight=3, max_adapters=5)
    tenant = await rig.gateway.tenants.update(ADMIN, "acme", {"max_adapters": None, "requests_per_second": 9})
    assert tenant.limits == Limits(weight=3, requests_per_second=9)
    await user.ask("toy")
    assert rig.replica.engine.seen[-1].weight == 3


@pytest.mark.parametrize(
    "limits",
    [
        {"weight": 0},
        {"weight": float("nan")},
        {"max_adapters": 1.5},
        {"max_storage_bytes": 2**70},
        {"wieght": 1},
    ],
)
async def test_a_bad_limit_is_refused_by_name(rig, user, limits):
    with pytest.raises(errors.InvalidInput, match=next(iter(limits))):
        await rig.gateway.tenants.update(ADMIN, "acme", limits)


@pytest.mark.parametrize("name", ["", "-a", "a/b", "a@1", "a\n", "a\0", "é", "\ud800", "a" * 64])
async def test_bad_names_are_refused(rig, user, name):
    with pytest.raises(errors.InvalidInput):
        await rig.gateway.tenants.create(ADMIN, name)
    with pytest.raises(errors.InvalidInput):
        await user.upload(name, "word")
    for attempt in (rig.gateway.adapters.delete(user.caller, name), user.ask(name)):
        with pytest.raises(errors.NotFound) as refusal:
            await attempt
        str(refusal.value).encode()


async def test_pages_cover_everything_once(rig):
    names = [f"tenant-{index}" for index in range(7)]
    for name in reversed(names):
        await rig.user(name)
    seen, token = [], None
    for _ in range(3):
        page = await rig.gateway.tenants.list(ADMIN, 3, token)
        seen, token = seen + [tenant.name for tenant in page.items], page.next_page_token
    assert (seen, token) == (names, None)
    with pytest.raises(errors.AlreadyExists):
        await rig.user("tenant-0")

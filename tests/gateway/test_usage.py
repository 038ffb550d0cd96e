import asyncio
import contextlib
import random
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

import pytest

from loramux import errors
from loramux.gateway import meter
from loramux.store import counts, usage
from loramux.store.catalog import open_catalog
from loramux.store.usage import DAY, HOUR, Amounts, UsageKey
from tests.gateway.rig import ADMIN, Rig, User, until
from tests.gateway.test_outages import database_down

pytestmark = pytest.mark.anyio

COUNTED = ("requests", "errors", "prompt_tokens", "generated_tokens")


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return (
        {"database": request.getfixturevalue("postgres").new_database()}
        if request.param == "postgres"
        else {}
    )


async def every_row(gateway, caller, *groups, **options):
    rows, token = [], None
    while True:
        page = await gateway.usage.list(caller, groups, page_size=7, page_token=token, **options)
        rows += page.items
        if not (token := page.next_page_token):
            return rows


async def test_after_10000_requests_two_gateways_and_a_restart_it_equals_the_clients_counts(
    tmp_path, store, monkeypatch
):
    monkeypatch.setattr(meter, "WRITE_SECONDS", 0.2)
    chance, counted, secrets = random.Random(0), defaultdict(Counter), []

    async def call(user):
        model = chance.choice(["toy", "intent@1", "intent@2", "intent", "unknown"])
        name, _, number = {"intent": "intent@2"}.get(model, model).partition("@")
        task = "text-generation" if chance.random() < 0.2 else "text-classification"
        own = counted[
            user.caller.tenant.name, name if number else None, int(number) if number else None, task
        ]
        own["requests"] += 1
        try:
            if task == "text-generation":
                async with user.stream(model, chance.randint(1, 3)) as stream:
                    assert [deltas async for deltas in stream]
                    answer = stream.answer
            else:
                answer = await user.infer(model, chance.choice(["", *"abcdefghi"]))
            own.update(prompt_tokens=answer.prompt_tokens, generated_tokens=answer.generated_tokens)
        except (errors.InvalidInput, errors.NotFound, errors.RateLimited):
            own["errors"] += 1

    for _ in range(2):
        async with Rig(tmp_path, store=store) as rig:
            for name, most in () if secrets else (("a", None), ("b", None), ("c", 30)):
                user = await rig.user(name, max_concurrent_requests=most)
                secrets.append(user.secret)
                await user.upload("intent", "one")
                await user.upload("intent", "two")
            gateways = [rig.gateway, await rig.add_gateway()]
            users = [await User.of(gateway, secret) for gateway in gateways for secret in secrets]
            for _ in range(10):
                await asyncio.gather(*(call(chance.choice(users)) for _ in range(500)))

    async with Rig(tmp_path, store=store) as rig:
        groups = ("tenant", "adapter", "version", "task")
        rows = await every_row(rig.gateway, ADMIN, *groups)
        found = {
            tuple(row[group] for group in groups): Counter({name: row[name] for name in COUNTED})
            for row in rows
        }
        assert found == counted
        assert sum(row["requests"] for row in rows) == 10_000
        user = await User.of(rig.gateway, secrets[1])
        assert await every_row(rig.gateway, user.caller, *groups) == [
            row for row in rows if row["tenant"] == "b"
        ]
        assert (await user.stats("intent", 1)).requests == sum(
            own["requests"] for key, own in counted.items() if key[:3] == ("b", "intent", 1)
        )


async def test_counts_outlast_an_outage_and_a_lost_reply_adds_nothing_twice(rig, user, monkeypatch):
    def lose_the_reply(*arguments):
        add(*arguments)
        lost.append(True)
        raise errors.Unavailable

    with database_down():
        await user.ask("toy")
        await asyncio.sleep(0.1)
    add, lost = counts.add, []
    with monkeypatch.context() as patch:
        patch.setattr(counts, "add", lose_the_reply)
        await user.ask("toy")
        await until(lambda: len(lost) > 2)
    assert [row["requests"] for row in await every_row(rig.gateway, user.caller)] == [2]


async def test_counts_are_written_without_being_asked_for(rig, user):
    await user.ask("toy")
    with contextlib.closing(open_catalog(rig.config)) as catalog:
        await until(lambda: usage.report(catalog.database, usage.UsageFilter(), ["tenant"], None, 1))


async def test_a_caller_that_leaves_is_charged_what_was_generated(rig, user):
    async with user.stream("toy", 1000) as stream:
        await anext(aiter(stream))
    await until(lambda: not any(client.charges for client in rig.gateway._pools["toy"].clients.values()))
    [row] = await every_row(rig.gateway, user.caller)
    assert (row["requests"], row["errors"]) == (1, 1)
    assert 0 < row["generated_tokens"] < 1000


async def test_old_hours_fold_into_days_and_no_sum_changes(tmp_path, store, monkeypatch):
    monkeypatch.setattr(usage, "_FOLDED_AT_ONCE", 30)
    monkeypatch.setattr(meter, "WRITE_SECONDS", 60)
    today = int(time.time()) // DAY * DAY
    first = today - (usage.HOURLY_DAYS + 2) * DAY
    async with Rig(tmp_path, store=store) as rig:
        user = await rig.user()
        used = {
            UsageKey(user.caller.tenant.id, first + hour * HOUR, "toy", name, 1, "fill-mask"): Amounts(
                2**31, 1, 2, 3, 0.5
            )
            for hour in range(3 * 24)
            for name in "ab"
        }
        with contextlib.closing(open_catalog(rig.config)) as catalog:
            counts.add(catalog.database, "test", 1, counts.Counts(used))
            before = await every_row(rig.gateway, user.caller, "day", "adapter")
            for _ in range(4):
                counts.tidy(catalog.database, today + 1)
                assert await every_row(rig.gateway, user.caller, "day", "adapter") == before
        hours = await every_row(rig.gateway, user.caller, "hour", adapter="a")
        assert [row["requests"] // 2**31 for row in hours] == [24, 24, *[1] * 24]

        start = datetime.fromtimestamp(first + 2 * DAY, UTC) + timedelta(minutes=90)
        within = await every_row(
            rig.gateway, user.caller, "hour", start=start, end=start + timedelta(minutes=90)
        )
        assert [row["hour"].hour for row in within] == [1, 2]


async def test_usage_outlives_an_adapter_and_goes_with_its_tenant(rig, user):
    await user.upload("intent", "one")
    await user.ask("intent")
    await rig.gateway.adapters.delete(user.caller, "intent")
    assert [row["adapter"] for row in await every_row(rig.gateway, ADMIN, "adapter")] == ["intent"]
    await user.ask("toy")
    await rig.gateway.tenants.delete(ADMIN, "acme")
    await rig.user("acme")
    assert await every_row(rig.gateway, ADMIN) == []


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"group_by": ["tenant,colour"]}, errors.InvalidInput),
        ({"start": datetime(2026, 2, 1), "end": datetime(2026, 1, 1)}, errors.InvalidInput),
        ({"page_token": "x"}, errors.InvalidInput),
        ({"page_token": "WzFd"}, errors.InvalidInput),  # [1]
        ({"adapter": "a\0"}, errors.InvalidInput),
        ({"tenant": "other"}, errors.PermissionDenied),
    ],
)
async def test_a_bad_question_is_refused(rig, user, options, error):
    with pytest.raises(error):
        await rig.gateway.usage.list(user.caller, **options)


async def test_a_key_has_a_name_an_expiry_and_a_time_of_last_use(rig, user, monkeypatch):
    async def listed():
        return next(key for key in (await tenants.list_keys(ADMIN, "acme")).items if key.name == "ci: Zoë")

    tenants, now = rig.gateway.tenants, datetime.now(UTC)
    issued = await tenants.create_key(ADMIN, "acme", None, "ci: Zoë", now + timedelta(hours=1))
    assert (await listed()).last_used_at is None
    ci = await User.of(rig.gateway, issued.secret)
    assert now <= (await listed()).last_used_at <= datetime.now(UTC)
    await ci.upload("intent", "one")

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now.timestamp() + 3601)
        with pytest.raises(errors.Unauthenticated, match="expired"):
            await User.of(rig.gateway, issued.secret)
    await tenants.delete_key(ADMIN, "acme", issued.key.id)
    [line] = await user.history("intent")
    assert (line.actor, line.actor_name) == (issued.key.id, "ci: Zoë")
    for name, expiry in (("a\nb", None), (" ", None), ("a" * 101, None), ("ok", now)):
        with pytest.raises(errors.InvalidInput):
            await tenants.create_key(ADMIN, "acme", None, name, expiry)

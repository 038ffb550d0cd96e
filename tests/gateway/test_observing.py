"""Metrics and logs."""

import asyncio
import contextlib
import json

import pytest

from loramux import errors
from loramux.gateway.types import InferenceRequest
from tests.gateway.rig import ADMIN, Rig, User, metric, samples, until

pytestmark = pytest.mark.anyio


async def test_a_thousand_unknown_models_make_no_new_series(rig, user):
    async def ask_for(names):
        for name in names:
            with pytest.raises(errors.NotFound):
                await user.ask(name)
            refusal = errors.InvalidInput("Not JSON.")
            rig.gateway.inference.count_refusal(
                user.caller, InferenceRequest(name, "", [], None, "rest"), refusal
            )
        return {(sample.name, *sample.labels.values()) for sample in samples(rig.gateway)}

    await until(lambda: metric(rig.gateway, "engine_replicas"))
    assert await ask_for(["first"]) == await ask_for([f"unknown-{index}" for index in range(1000)])
    assert metric(rig.gateway, "requests_total", status="not_found", tenant="acme", base="") == 1001


async def test_a_versions_series_go_with_it_and_a_late_request_does_not_bring_them_back(rig, user):
    await user.upload("intent", "one")
    await user.ask("intent")
    late = asyncio.create_task(user.ask("intent", "sleep 0.3"))
    await user.upload("intent", "two")
    await user.ask("intent")
    await rig.gateway.adapters.delete_version(user.caller, "intent", 1)
    assert await late == ("intent@1", "one")
    assert {sample.labels["version"] for sample in samples(rig.gateway) if "version" in sample.labels} == {
        "2"
    }
    assert metric(rig.gateway, "requests_total", tenant="acme", base="toy", status="ok") == 3


async def test_a_name_that_is_taken_again_is_counted_from_zero(rig):
    for requests in (2, 1):
        user = await rig.user("again")
        await user.upload("intent", "one")
        for _ in range(requests):
            await user.ask("intent")
        for name in ("requests_total", "adapter_requests_total", "adapter_request_duration_seconds_count"):
            assert metric(rig.gateway, name, tenant="again") == requests
        await rig.gateway.tenants.delete(ADMIN, "again")


async def test_sums_over_gateways_count_everything_once(rig, user):
    await user.upload("intent", "one")
    await rig.join_replica()
    users = [user, await User.of(await rig.add_gateway(), user.secret)]
    await asyncio.gather(*(users[index % 2].ask("intent") for index in range(40)))

    def total(name):
        return sum(metric(each.gateway, name) for each in users)

    await until(lambda: total("batch_requests_sum") >= 40)
    await asyncio.sleep(0.1)
    names = (
        "requests_total",
        "batch_requests_sum",
        "prompt_tokens_total",
        "adapters_resident",
        "engine_replicas",
    )
    assert [total(name) for name in names] == [40, 40, 120, 2, 2]

    await rig.gateway.close()
    await until(lambda: metric(users[1].gateway, "engine_replicas") == 2)


async def test_logs_carry_the_request_id_and_no_key_or_text(tmp_path, log_lines, monkeypatch):
    private = "my-private-words"

    def crash(job, emit):
        raise KeyError(job.inputs[0])

    async with Rig(tmp_path, access_log=True) as rig:
        user = await rig.user()
        await user.ask("toy", private, request_id="first")
        with contextlib.suppress(errors.NotFound):
            await user.ask(private, private, request_id="second")
        monkeypatch.setattr(rig.replica.engine, "submit", crash)
        with pytest.raises(errors.LoramuxError) as failure:
            await user.ask("toy", private, request_id="third \ud800\n")

    lines = log_lines()
    requests = [line for line in lines if line["event"] == "request"]
    assert [(line["request_id"], line["status"], line["tenant"]) for line in requests] == [
        ("first", "ok", "acme"),
        ("second", "not_found", "acme"),
        ("third \ud800\n", "internal", "acme"),
    ]
    assert any(line.get("exception") == "KeyError" and "crash" in line["stack"][-1] for line in lines)
    for secret in (private, user.secret):
        assert secret not in json.dumps(lines) + str(failure.value)


async def test_a_flood_of_refusals_does_not_flood_the_log(user, log_lines):
    for _ in range(2000):
        with contextlib.suppress(errors.NotFound):
            await user.ask("unknown")
    await asyncio.sleep(1)
    with contextlib.suppress(errors.NotFound):
        await user.ask("unknown")
    lines = [line for line in log_lines() if line["event"] == "request"]
    assert len(lines) < 200
    assert len(lines) + sum(line.get("skipped", 0) for line in lines) == 2001

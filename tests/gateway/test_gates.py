import asyncio
import contextlib
import shutil
import sqlite3

import pytest

from loramux import errors
from loramux.gateway import gate_examples, scoring
from loramux.store import gates
from loramux.store.gates import GateContent
from tests.gateway.rig import ADMIN, Rig, User, until

pytestmark = pytest.mark.anyio

TEXTS = "abcdefghij"
SLOW = ["sleep 0.3"]


async def attach(user, texts=TEXTS, **bounds):
    examples = [{"inputs": text, "expected": text} for text in texts]
    return await user.gateway.adapters.set_gate(
        user.caller, "intent", GateContent("text-classification", examples, **bounds)
    )


@pytest.fixture
async def live(user):
    """`intent@1` has the traffic, and scores 0.9."""
    await user.upload("intent", "echo but a")


@pytest.mark.parametrize(
    ("word", "bounds", "state", "score"),
    [
        ("echo but b", {"max_drop": 0}, "passed", 0.9),
        ("echo but a b", {"max_drop": 0.1}, "passed", 0.8),
        ("echo but a b c", {"max_drop": 0.1}, "failed", 0.7),
        ("echo but a b c", {"min_score": 0.7}, "passed", 0.7),
        ("echo", {"min_score": 1, "max_drop": 0}, "passed", 1),
        ("echo but b", {"min_score": 0.95, "max_drop": 0.5}, "failed", 0.9),
        ("wrong", {}, "passed", 0),
    ],
)
async def test_the_verdict_follows_the_bounds(user, live, word, bounds, state, score):
    await attach(user, **bounds)
    uploaded = await user.upload("intent", word)
    assert (uploaded.version.evaluation.state, uploaded.traffic) == ("running", {1: 100})
    verdict = await user.verdict("intent", 2)
    assert (verdict.state, verdict.score, verdict.live_score) == (state, pytest.approx(score), 0.9)
    assert await user.traffic("intent") == {2 if state == "passed" else 1: 100}
    line = (await user.history("intent"))[0]
    assert (line.action, line.actor, line.detail["score"]) == (f"gate_{state}", "server", verdict.score)


async def test_a_failed_version_shows_what_it_lost_and_gets_traffic_only_by_force(user, live):
    await attach(user, max_drop=0)
    await user.upload("intent", "echo but a c d", activate=True)
    verdict = await user.verdict("intent", 2)
    assert [(each.index, each.inputs, each.answer, each.live_answer) for each in verdict.regressions] == [
        (2, "c", "echo but a c d", "c"),
        (3, "d", "echo but a c d", "d"),
    ]
    assert "0.7000 against version 1's 0.9000" in verdict.reason
    assert await user.ask("intent@2", "b") == ("intent@2", "b")
    with pytest.raises(errors.NeedsForce, match="failed its gate"):
        await user.route("intent", {1: 99, 2: 1})
    assert (await user.route("intent", {2: 100}, force=True)).traffic == {2: 100}
    assert (await user.history("intent"))[0].detail["forced"]


async def test_the_same_files_again_are_scored_again(user, live):
    await attach(user, min_score=1)
    await user.upload("intent", "echo but b")
    assert (await user.verdict("intent", 2)).state == "failed"
    await attach(user, min_score=0.5)
    assert not (await user.upload("intent", "echo but b")).created
    assert (await user.verdict("intent", 2)).state == "passed"
    assert await user.traffic("intent") == {2: 100}


async def test_passing_moves_no_more_traffic_than_the_upload_would_have(user, live):
    await attach(user, SLOW, min_score=1)
    await user.upload("intent", "echo", activate=False)
    await user.upload("intent", "echo 3")
    with pytest.raises(errors.NeedsForce, match="still being scored"):
        await user.route("intent", {3: 100})
    await user.verdict("intent", 2)
    assert await user.traffic("intent") == {1: 100}

    await user.route("intent", {2: 100})  # The owner acts while version 3 is being scored.
    verdict = await user.verdict("intent", 3)
    assert (verdict.state, verdict.live_version, await user.traffic("intent")) == ("passed", 2, {2: 100})
    assert "changed while it was being scored" in verdict.reason

    await user.route("intent", {2: 50, 3: 50})
    await user.upload("intent", "echo 4")
    assert "split" in (await user.verdict("intent", 4)).reason
    assert await user.traffic("intent") == {2: 50, 3: 50}


async def test_two_gateways_score_each_version_once_and_in_order(rig, user, live):
    await rig.add_gateway()
    await attach(user, [*TEXTS, *SLOW], max_drop=0)
    for word in ("echo", "echo but j"):  # The second is as good as version 1, and worse than version 2.
        await user.upload("intent", word)
    verdict = await user.verdict("intent", 3)
    assert (verdict.state, verdict.live_version, await user.traffic("intent")) == ("failed", 2, {2: 100})
    jobs = rig.replica.engine.seen
    assert len(jobs) == 2 * 2 * 11
    assert {(job.tenant, job.background) for job in jobs} == {(user.caller.tenant.id, "gate")}


async def test_a_kill_during_scoring_ends_in_the_same_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(gates, "HOLD_SECONDS", 0.3)
    async with Rig(tmp_path / "first") as rig:
        user = await rig.user()
        await user.upload("intent", "echo")
        await attach(user, [*TEXTS, *SLOW], max_drop=0)
        await user.upload("intent", "echo but b")
        await until(lambda: len(rig.replica.engine.seen) == 22)
        # What a power cut would leave:
        shutil.copytree(tmp_path / "first" / "blobs", tmp_path / "cut" / "blobs")
        with (
            contextlib.closing(sqlite3.connect(tmp_path / "first" / "catalog.sqlite")) as source,
            contextlib.closing(sqlite3.connect(tmp_path / "cut" / "catalog.sqlite")) as copy,
        ):
            source.backup(copy)
        whole = await user.verdict("intent", 2)
    async with Rig(tmp_path / "cut") as rig:
        user = await User.of(rig.gateway, user.secret)
        again = await user.verdict("intent", 2)
        assert rig.replica.engine.seen
        assert (again.state, again.score, again.regressions) == ("failed", whole.score, whole.regressions)
        assert await user.traffic("intent") == {1: 100}


async def test_a_lost_replica_delays_a_verdict_and_does_not_change_it(rig, user, live):
    await attach(user, SLOW, min_score=1)
    await user.upload("intent", "echo")
    await until(lambda: rig.replica.engine.running)
    rig.replica.kill()
    await until(lambda: rig.gateway._pools["toy"].state != "ready")
    rig.add_replica()
    assert (await user.verdict("intent", 2)).state == "passed"


async def test_what_cannot_be_scored_or_compared_does_not_pass(rig, user, monkeypatch):
    monkeypatch.setattr(scoring, "PATIENCE_SECONDS", 0)
    await user.upload("intent", "echo")
    await attach(user, max_drop=1)
    await user.upload("intent", "broken")
    assert "could not be scored. The model failed" in (await user.verdict("intent", 2)).reason

    rig.replica.engine.resident.clear()
    for blob in rig.blobs():
        blob.unlink()
    await user.upload("intent", "echo 3")
    verdict = await user.verdict("intent", 3)
    assert (verdict.state, verdict.score, verdict.live_score) == ("failed", 1, None)
    assert "Version 1 could not be scored" in verdict.reason


async def test_changing_the_gate_begins_again_and_deleting_it_releases_nothing(rig, user, live):
    await attach(user, SLOW, min_score=1)
    await user.upload("intent", "echo but b")
    await until(lambda: rig.replica.engine.running)
    await attach(user, "b", min_score=1)
    assert (await user.verdict("intent", 2)).state == "failed"

    await attach(user, SLOW, min_score=1)
    await user.upload("intent", "echo")
    await rig.gateway.adapters.delete_gate(user.caller, "intent")
    await asyncio.sleep(0.4)
    adapter = await user.adapter("intent")
    assert (adapter.gate, adapter.versions[3].evaluation, adapter.traffic) == (None, None, {1: 100})
    assert (await user.upload("intent", "echo but b")).traffic == {1: 100}  # It is still the one that failed.
    assert (await user.upload("intent", "four")).traffic == {4: 100}


@pytest.mark.parametrize("deleted", ["gate", "adapter", "tenant"])
async def test_examples_are_kept_apart_and_erased(rig, user, deleted):
    def stored():
        with contextlib.closing(sqlite3.connect(rig.config.data_dir / "catalog.sqlite")) as database:
            return "\n".join(database.iterdump())

    other, adapters = await rig.user("other"), rig.gateway.adapters
    for owner in (user, other):
        await owner.upload("intent", "echo")
    await attach(user, ["a-secret"], min_score=1)
    await user.upload("intent", "wrong")
    assert (await user.verdict("intent", 2)).regressions[0].inputs == "a-secret"
    with pytest.raises(errors.NotFound, match="no gate"):
        await adapters.get_gate(other.caller, "intent")
    assert (await other.upload("intent", "wrong")).traffic == {2: 100}

    assert "a-secret" in stored()
    await {
        "gate": lambda: adapters.delete_gate(user.caller, "intent"),
        "adapter": lambda: adapters.delete(user.caller, "intent"),
        "tenant": lambda: rig.gateway.tenants.delete(ADMIN, "acme"),
    }[deleted]()
    assert "a-secret" not in stored()
    if deleted == "adapter":
        assert (await user.upload("intent", "wrong")).version.evaluation is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"task": "attention"}, "cannot judge `attention`"),
        ({"task": "fill-mask"}, "No version of `intent` serves fill-mask"),
        ({"examples": []}, "at least one"),
        (
            {"examples": [{"inputs": "a", "expected": "a"}] * (gate_examples.MAX_EXAMPLES + 1)},
            "limit is 10,000",
        ),
        ({"examples": [{"inputs": "a" * gate_examples.MAX_BYTES, "expected": "a"}]}, "limit is 4,194,304"),
        (
            {"examples": [{"inputs": "a", "expected": "a"}, {"inputs": " ", "expected": "a"}]},
            "Example 1: `inputs`",
        ),
        ({"examples": [{"inputs": ["a", "b"], "expected": "a"}]}, "one text"),
        ({"examples": [{"inputs": "a", "expected": None}]}, "Example 0: `expected`"),
        (
            {"task": "text-generation", "examples": [{"inputs": [{"role": "user"}], "expected": "a"}]},
            "message",
        ),
        ({"parameters": {"tgt_lang": "de"}}, "does not apply"),
        ({"min_score": 90}, "between 0 and 1"),
        ({"max_drop": float("nan")}, "between 0 and 1"),
    ],
)
async def test_a_bad_gate_is_refused_and_leaves_the_old_one(rig, user, live, content, cause):
    old = await attach(user, min_score=1)
    with pytest.raises((errors.InvalidInput, errors.TooLarge), match=cause):
        await rig.gateway.adapters.set_gate(
            user.caller, "intent", GateContent(**{"task": old.task, "examples": old.examples} | content)
        )
    assert await rig.gateway.adapters.get_gate(user.caller, "intent") == old

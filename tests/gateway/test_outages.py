"""A store that is down, a disk that is full, and a server killed in the middle of an upload."""

import asyncio
import contextlib
import shutil
import subprocess
import sys
import time
import types

import pytest
import sqlalchemy

from loramux import errors
from loramux.gateway import catalog_cache
from loramux.store import blob_lifecycle
from tests.gateway.rig import ADMIN, Rig, User, metric, until
from tests.support.server import ROOT

pytestmark = pytest.mark.anyio


@contextlib.contextmanager
def database_down():
    def refuse(*_):
        raise sqlalchemy.exc.OperationalError("", None, ConnectionRefusedError())

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", refuse)
    try:
        yield
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", refuse)


async def test_without_the_database_it_serves_for_a_bounded_time(tmp_path):
    async with Rig(tmp_path, store={"max_stale_seconds": 2}) as rig:
        user = await rig.user()
        await user.upload("intent", "one")
        with database_down():
            await until(lambda: not metric(rig.gateway, "catalog_up"))
            assert await (await User.of(rig.gateway, user.secret)).ask("intent") == ("intent@1", "one")
            assert await user.traffic("intent") == {1: 100}
            readiness = await rig.gateway.readiness()
            assert (readiness.ready, readiness.store) == (True, "stale")
            for change in (
                user.upload("intent", "two"),
                rig.gateway.adapters.delete(user.caller, "intent"),
                rig.gateway.tenants.create_key(ADMIN, "acme"),
            ):
                with pytest.raises(errors.Unavailable):
                    await change

            await asyncio.sleep(2)
            with pytest.raises(errors.Unavailable, match="more than 2 seconds"):
                await User.of(rig.gateway, user.secret)
            assert not (await rig.gateway.readiness()).ready
        await until(lambda: metric(rig.gateway, "catalog_up"))
        assert await (await User.of(rig.gateway, user.secret)).ask("intent") == ("intent@1", "one")
        rig.gateway.check_health()


async def test_by_default_a_gateway_that_is_cut_off_honours_a_revoked_key_for_a_minute(
    rig, user, monkeypatch
):
    def cut(_since):
        raise errors.Unavailable("Cut off.")

    def later_by(seconds):
        monkeypatch.setattr(catalog_cache, "time", types.SimpleNamespace(monotonic=lambda: lost_at + seconds))

    lost_at = time.monotonic()
    later_by(0)
    far = await rig.add_gateway()
    monkeypatch.setattr(far._cache._catalog, "update_since", cut)
    await until(lambda: not metric(far, "catalog_up"))
    await rig.gateway.tenants.delete_key(ADMIN, "acme", user.caller.actor)
    later_by(59)
    assert (await User.of(far, user.secret)).caller == user.caller
    later_by(61)
    with pytest.raises(errors.Unavailable, match="more than 60 seconds"):
        await User.of(far, user.secret)


async def test_an_upload_whose_caller_leaves_is_whole_or_absent(rig, user):
    for step in range(15):
        upload = asyncio.create_task(user.upload("intent", f"word-{step}"))
        await asyncio.sleep(step * 0.003)
        upload.cancel()
        await asyncio.wait([upload])
    await user.upload("intent", "last")
    versions = (await rig.gateway.adapters.get(user.caller, "intent")).versions
    assert len({(await user.ask(f"intent@{number}"))[1] for number in versions}) == len(versions)
    await until(lambda: len(rig.blobs()) == len(versions))


def run_script(*arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", "tests.gateway.disasters", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


async def test_killed_at_each_step_of_an_upload_it_has_the_old_version_or_the_whole_new_one(
    tmp_path, monkeypatch
):
    async with Rig(tmp_path / "before") as rig:
        user = await rig.user()
        await user.upload("intent", "old")
    steps = int(run_script("kill", tmp_path, user.secret))

    later = time.time() + blob_lifecycle.PENDING_SECONDS + 600
    monkeypatch.setattr(time, "time", lambda: later)
    answers = []
    for step in range(steps):
        async with Rig(tmp_path / str(step)) as rig:
            user = await User.of(rig.gateway, user.secret)
            answers.append(await user.ask("intent"))
            count = len((await rig.gateway.adapters.get(user.caller, "intent")).versions)
            assert (count, answers[-1]) in [(1, ("intent@1", "old")), (2, ("intent@2", "new"))]
            await until(lambda: len(rig.blobs()) == count)  # noqa: B023
            assert not list((rig.config.data_dir / "scratch").glob("*/*"))
    # The last was killed just after its upload was acknowledged.
    assert answers == sorted(answers)
    assert answers[-1] == ("intent@2", "new")
    assert answers.count(("intent@1", "old")) > 15


def test_a_full_disk_leaves_the_old_version_or_the_whole_new_one(tmp_path):
    mount = f'mount -t tmpfs -o size=8m tmpfs {tmp_path} && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small private disk")
    outcomes = run_script("fill", tmp_path, prefix=prefix).split()
    assert outcomes.count("refused") >= 3
    assert outcomes[-1] == "stored"

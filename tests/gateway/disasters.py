"""The parts of `test_outages.py` that need a process of their own."""

import asyncio
import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from loramux.errors import Unavailable
from tests.gateway.rig import Rig, User

_STORE_FILES = (
    "blobs.py",
    "adapter_store.py",
    "blob_lifecycle.py",
    "releases.py",
    "transaction.py",
    "catalog.py",
)
_ACKNOWLEDGED = 3


def kill_at_each_step(folder: Path, secret: str) -> None:
    """Upload to copy N of `folder/before`, dying at the Nth step. Prints how many copies it took."""
    for step in itertools.count():
        shutil.copytree(folder / "before", folder / str(step))
        if (child := os.fork()) == 0:
            asyncio.run(_upload_and_die(folder / str(step), secret, step))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == _ACKNOWLEDGED:
            print(step + 1)
            return
        assert status == -signal.SIGKILL


async def _upload_and_die(folder: Path, secret: str, step: int) -> None:
    steps = None

    def watch(frame, event, argument):
        """A step is a return from one of the store's functions."""
        code = frame.f_code
        ours = event == "return" and "/store/" in code.co_filename and code.co_filename.endswith(_STORE_FILES)
        if steps and ours and code.co_name[0] != "<" and "key" not in code.co_name and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(watch)
    async with Rig(folder) as rig:
        user = await User.of(rig.gateway, secret)
        steps = itertools.count()
        await user.upload("intent", "new")
        os._exit(_ACKNOWLEDGED)


async def fill(disk: Path) -> None:
    """Upload with ever more room left, so that the disk runs out at one step after another."""
    async with Rig(disk / "data") as rig:
        user = await rig.user()
        await user.upload("intent", "word-0")
        expected = ("intent@1", "word-0")
        for room in range(0, 1_500_000, 50_000):
            await user.ask("intent")
            (disk / "filler").write_bytes(bytes(max(shutil.disk_usage(disk).free - room, 0)))
            try:
                uploaded = await user.upload("intent", f"word-{room}", padding=150_000)
                expected = (f"intent@{uploaded.version.version}", f"word-{room}")
                print("stored")
            except Unavailable:
                assert await user.ask("intent") == expected  # even while the disk is full
                print("refused")
            (disk / "filler").unlink()
            rig.replica.engine.resident.clear()
            assert await user.ask("intent") == expected
            if expected[0] == "intent@3":
                break
        rig.gateway.check_health()


if __name__ == "__main__":
    if sys.argv[1] == "kill":
        kill_at_each_step(Path(sys.argv[2]), sys.argv[3])
    else:
        asyncio.run(fill(Path(sys.argv[2])))

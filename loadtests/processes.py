"""Runs a server as a child process, and accounts for everything that it starts."""

import asyncio
import os
import random
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from loadtests.http_client import LOOPBACK

START_SECONDS = 300
STOP_SECONDS = 40


def free_ports(count: int) -> list[int]:
    """From below the range that the kernel hands out, where Ray might take one before the server binds it."""
    ports = []
    for port in random.sample(range(20_000, 30_000), 100):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("Found no free port.")


class ServerProcess:
    def __init__(self, command: Sequence[object], log: Path, environment: dict[str, str]) -> None:
        """`environment` is the child's whole environment."""
        self.log = log
        # Ray's workers import `loadtests` too.
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with log.open("wb") as output:
            self.child = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,  # Ctrl-C reaches only the benchmark, which stops it in order
            )
        self.family: list[psutil.Process] = []

    async def wait_until_ready(self, port: int, path: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        async with httpx.AsyncClient(trust_env=False) as client:
            while self.child.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if (await client.get(f"http://{LOOPBACK}:{port}{path}")).is_success:
                        self._find_family()
                        return
                await asyncio.sleep(0.25)
        raise RuntimeError(f"The server did not start. See {self.log}.")

    def cpu_seconds(self) -> float:
        self._find_family()
        seconds = 0.0
        for process in self.family:
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                seconds += times.user + times.system
        return seconds

    def memory_bytes(self) -> int:
        """Resident memory, summed over the processes. Shared pages count once for each that maps them."""
        total = 0
        for process in self.family:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def stop(self) -> None:
        self._find_family()
        self.child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(STOP_SECONDS)
        for process in self.family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.child.wait()

    def _find_family(self) -> None:
        if self.child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.child.pid)
                self.family = [parent, *parent.children(recursive=True)]

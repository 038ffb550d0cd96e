"""The two Unix sockets between the leader and each other worker.

    steps   leader to worker: a `Batch`, and its adapters' keys by slot
            worker to leader: once, the bytes of its layers when it has loaded; or why it has failed
    calls   leader to worker: the name of a method of `Worker` and its arguments, which the worker answers

Tensors travel as arrays, since torch would pass a tensor through shared memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection
from pathlib import Path

from loramux.engine_settings import EngineSettings


@dataclass(frozen=True)
class WorkerSpec:
    """All that a process needs to become a worker."""

    rank: int
    settings: EngineSettings
    folder: Path  # where the process group meets
    address: str  # of the leader's socket
    key: bytes = field(repr=False)

    def connect(self) -> Connection:
        return Client(self.address, "AF_UNIX", authkey=self.key)


# Calls `worker.run_worker` in a new process on this machine, whose only device is the worker's. Returns a function that
# blocks until that process has ended.
StartWorker = Callable[[WorkerSpec], Callable[[], object]]

"""Adapters that have no room on the device: in pinned host memory if it is a GPU, and then on local disk.

Both hold the flat buffer, so bringing one back is a single copy or read.
"""

import contextlib
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import torch

from loramux.engine.attention.pages import Owner
from loramux.engine.lora.table import AdapterSpec, FlatAdapter


class _Record(NamedTuple):
    start: int
    size: int
    # Kept alive for the next request, unless it holds a tokenizer, which may be larger than the weights.
    spec: AdapterSpec | None


class Spill:
    """Safe on any thread. Every method but `add` may wait for the disk."""

    def __init__(self, memory_bytes: int, disk_bytes: int, pinned: bool) -> None:
        self._memory_bytes, self._disk_bytes, self._pinned = memory_bytes, disk_bytes, pinned
        self._memory: OrderedDict[Owner, FlatAdapter] = OrderedDict()  # the longest unused first
        self._held = 0
        self._memory_lock = threading.Lock()
        # The file has no name, so it goes with the process. New records wrap round, and overwrite the oldest.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - open until `close`
        self._records: dict[Owner, _Record] = {}
        self._end = 0
        self._disk_lock = threading.Lock()  # acquired first, when both locks are held

    def add(self, owner: Owner, adapter: FlatAdapter) -> None:
        """`trim` must follow."""
        with self._memory_lock:
            self._drop(owner)
            self._memory[owner] = adapter
            self._held += _allocated(adapter)

    def trim(self) -> None:
        """Moves what memory has no room for to disk."""
        while self._held > self._memory_bytes:
            with self._disk_lock:
                with self._memory_lock:
                    if self._held <= self._memory_bytes:
                        return
                    owner, adapter = next(iter(self._memory.items()))
                self._write(owner, adapter)
                with self._memory_lock:
                    self._drop(owner)

    def get(self, owner: Owner, spec: AdapterSpec) -> FlatAdapter | None:
        if adapter := self._memory.get(owner):
            return FlatAdapter(spec, adapter.buffer)
        with self._disk_lock:
            if (record := self._records.get(owner)) is None:
                return None
            buffer = torch.empty(record.size, dtype=torch.uint8, pin_memory=self._pinned)
            self._file.seek(record.start)
            whole = self._file.readinto(buffer.numpy().data) == record.size
        return FlatAdapter(spec, buffer) if whole else None

    def forget(self, matches: Callable[[Owner], bool]) -> None:
        with self._disk_lock:
            with self._memory_lock:
                for owner in list(filter(matches, self._memory)):
                    self._drop(owner)
            for owner in list(filter(matches, self._records)):
                record = self._records.pop(owner)
                with contextlib.suppress(OSError):
                    os.pwrite(self._file.fileno(), bytes(record.size), record.start)
            if not self._records:
                self._end = self._file.truncate(0)

    def close(self) -> None:
        with self._disk_lock:
            self._file.close()

    def _drop(self, owner: Owner) -> None:
        if adapter := self._memory.pop(owner, None):
            self._held -= _allocated(adapter)

    def _write(self, owner: Owner, adapter: FlatAdapter) -> None:
        spec, size = adapter.spec, adapter.buffer.nbytes
        if owner in self._records or size > self._disk_bytes:
            return
        start = self._end if self._end + size <= self._disk_bytes else 0
        self._end = start + size
        self._records = {
            k: r for k, r in self._records.items() if r.start >= self._end or r.start + r.size <= start
        }
        with contextlib.suppress(OSError):  # On a full disk, the adapter just comes from the store.
            self._file.seek(start)
            if self._file.write(adapter.buffer.numpy().data) == size:
                self._records[owner] = _Record(start, size, None if spec.traits.vocabulary else spec)


def _allocated(adapter: FlatAdapter) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (adapter.buffer.nbytes - 1).bit_length()

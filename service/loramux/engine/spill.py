"""Evicted adapters, kept on local disk in the form that runs, so that bringing one back is a single read.

The file has no name, so it goes with the process. It is written round and round: new records overwrite the oldest.
"""

import contextlib
import io
import os
import pickle
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loramux.adapters.adapter import Adapter
from loramux.engine.pages import Owner


class _Record(NamedTuple):
    start: int
    size: int
    outline: bytes  # the adapter pickled with its tensors left out; it never leaves this process
    tensors: list[tuple[torch.Size, torch.dtype]]


class Spill:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity, self._end = capacity_bytes, 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - open until `close`
        self._records: dict[Owner, _Record] = {}  # oldest first
        self._lock = threading.Lock()

    def put(self, owner: Owner, adapter: Adapter) -> None:
        size = adapter.nbytes
        if owner in self._records or adapter.vocabulary or size > self._capacity:
            return
        tensors = list(dict.fromkeys(adapter.tensors()))
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}

        class Outliner(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return numbers.get(id(value))

        Outliner(outline := io.BytesIO()).dump(adapter)
        # On a full disk, the adapter just comes from the store.
        with self._lock, contextlib.suppress(OSError):
            start = self._end if self._end + size <= self._capacity else 0
            self._end = start + size
            self._records = {
                k: r for k, r in self._records.items() if r.start >= self._end or r.start + r.size <= start
            }
            self._file.seek(start)
            if sum(self._file.write(_memory(tensor.cpu())) for tensor in tensors) == size:
                self._records[owner] = _Record(
                    start, size, outline.getvalue(), [(t.shape, t.dtype) for t in tensors]
                )

    def get(self, owner: Owner, device: torch.device) -> Adapter | None:
        with self._lock:
            if (record := self._records.get(owner)) is None:
                return None
            tensors = [torch.empty(shape, dtype=dtype) for shape, dtype in record.tensors]
            self._file.seek(record.start)
            if sum(self._file.readinto(_memory(tensor)) or 0 for tensor in tensors) != record.size:
                return None
        tensors = [tensor.to(device) for tensor in tensors]

        class Filler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Tensor:
                return tensors[number]

        adapter: Adapter = Filler(io.BytesIO(record.outline)).load()
        return adapter

    def forget(self, matches: Callable[[Owner], bool]) -> None:
        with self._lock:
            for owner in [owner for owner in self._records if matches(owner)]:
                record = self._records.pop(owner)
                with contextlib.suppress(OSError):
                    os.pwrite(self._file.fileno(), bytes(record.size), record.start)
            if not self._records:
                self._end = self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


def _memory(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data

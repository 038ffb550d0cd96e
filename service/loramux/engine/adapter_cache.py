"""Resident adapters, bounded in bytes. Loading happens on other threads, and never holds up a step."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

import torch

from loramux.adapters.adapter import Adapter
from loramux.engine.pages import Owner
from loramux.engine.spill import Spill
from loramux.errors import Unavailable

Callback = Callable[[Adapter | Exception], None]


@dataclass
class _Entry:
    adapter: Adapter
    nbytes: int
    pins: int = 0
    forgotten: bool = False
    # Those who came while it was loading, or while the cache was draining.
    latecomers: list[Callback] = field(default_factory=list)


class AdapterCache:
    """`load` must refuse an adapter that is larger than the whole cache."""

    def __init__(
        self,
        load: Callable[[Owner], Adapter],
        capacity_bytes: int,
        spill: Spill,
        device: torch.device,
        loaders: Executor,
        on_load: Callable[[float], None],
    ) -> None:
        self.capacity_bytes, self.used_bytes = capacity_bytes, 0
        self._load, self._spill, self._device = load, spill, device
        self._loaders, self._on_load = loaders, on_load
        self._entries: OrderedDict[Owner, _Entry] = OrderedDict()  # least recently used first
        self._loading: dict[Owner, list[Callback]] = {}
        self._changed = threading.Condition()
        self._turn = threading.Lock()  # held by the one loader that is making room
        # While every adapter is pinned and another waits, none takes new pins, or steady traffic would starve it.
        self._draining = False
        self._closed = False

    def __len__(self) -> int:
        return len(self._entries)

    def acquire(self, owner: Owner, callback: Callback) -> None:
        """Calls back, at once or from a loader thread, with an error or with the adapter, pinned."""
        with self._changed:
            entry = self._entries.get(owner)
            if entry is None:
                self._request(owner, [callback])
                return
            if self._draining:
                entry.latecomers.append(callback)
                return
            entry.pins += 1
            entry.forgotten = False
            self._entries.move_to_end(owner)
        callback(entry.adapter)

    def release(self, owner: Owner) -> None:
        with self._changed:
            entry = self._entries[owner]
            entry.pins -= 1
            if not entry.pins:
                if entry.forgotten:
                    self._drop(owner)
                self._changed.notify_all()

    def forget(self, matches: Callable[[Owner], bool]) -> None:
        with self._changed:
            for owner, entry in list(self._entries.items()):
                if matches(owner):
                    entry.forgotten = True
                    if not entry.pins:
                        self._drop(owner)
            self._changed.notify_all()
        self._spill.forget(matches)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _request(self, owner: Owner, callbacks: list[Callback]) -> None:
        if owner not in self._loading:
            self._loaders.submit(self._bring, owner)
        self._loading.setdefault(owner, []).extend(callbacks)

    def _bring(self, owner: Owner) -> None:
        try:
            started = time.monotonic()
            adapter = self._spill.get(owner, self._device) or self._load(owner)
            self._on_load(time.monotonic() - started)
            entry = _Entry(adapter, adapter.nbytes)
            with self._turn, self._changed:
                evicted = self._make_room(entry.nbytes)
                entry.latecomers = self._loading.pop(owner)
                self._entries[owner] = entry
                self.used_bytes += entry.nbytes
                admitted = self._reopen()
        except Exception as error:
            with self._changed:
                callbacks = self._loading.pop(owner)
            for callback in callbacks:
                callback(error)
            return
        for callback, adapter in admitted:
            callback(adapter)
        for name, adapter in evicted.items():
            self._spill.put(name, adapter)

    def _make_room(self, needed: int) -> dict[Owner, Adapter]:
        evicted = {}
        while self.used_bytes + needed > self.capacity_bytes:
            if self._closed:
                raise Unavailable("The engine is shutting down.")
            unused = next((owner for owner, entry in self._entries.items() if not entry.pins), None)
            if unused is not None:
                evicted[unused] = self._drop(unused)
                continue
            self._draining = True
            self._changed.wait()
        return evicted

    def _reopen(self) -> list[tuple[Callback, Adapter]]:
        admitted = []
        self._draining = False
        for entry in self._entries.values():
            if entry.latecomers:
                entry.pins += len(entry.latecomers)
                admitted += [(callback, entry.adapter) for callback in entry.latecomers]
                entry.latecomers = []
        return admitted

    def _drop(self, owner: Owner) -> Adapter:
        entry = self._entries.pop(owner)
        self.used_bytes -= entry.nbytes
        if entry.latecomers:
            self._request(owner, entry.latecomers)
        return entry.adapter

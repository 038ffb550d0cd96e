"""Moves adapters to where the pool says that they should be. Loads run on other threads, and never hold up a step.

    the store ─► host memory ─► the device (`resident`)
                    ▲   ▼
                 local disk

On a CPU the device's memory is the host's, so an adapter is resident or on disk. A split base's adapter has all its
shards in host memory and on disk, and one on each device.
"""

import functools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable

from loramux.engine.attention.pages import Owner
from loramux.engine.fair_pool import FairPool
from loramux.engine.lora.pool import AdapterPool
from loramux.engine.lora.spill import Spill
from loramux.engine.lora.table import AdapterSpec, FlatAdapter
from loramux.engine.transfer import SideStream

Described = Callable[[AdapterSpec | Exception], None]


class AdapterCache:
    """`acquire` is for any thread, and the rest for the step loop's, which `post` runs a function on.

    `load` must refuse an adapter that is larger than `capacity`. `on_loaded` is told when a pinned adapter has
    become resident, or why it has not.
    """

    def __init__(
        self,
        load: Callable[[Owner], FlatAdapter],
        capacity: int,
        spill: Spill,
        stream: SideStream,
        loaders: FairPool,
        post: Callable[..., None],
        on_loaded: Callable[[Owner, Exception | None], None],
        observe_seconds: Callable[[float], None],
    ) -> None:
        self.pool = AdapterPool(capacity, self._bring, self._evict)
        self.resident: dict[int, FlatAdapter] = {}  # by slot
        self._load, self._spill, self._stream, self._loaders = load, spill, stream, loaders
        self._post, self._on_loaded, self._observe_seconds = post, on_loaded, observe_seconds
        self._bringing: set[Owner] = set()
        self._doomed: set[Owner] = set()  # to be forgotten once nothing uses them

        self._lock = threading.Lock()  # guards the three below
        # A spec lives as long as a request or a copy of its weights does.
        self._specs: weakref.WeakValueDictionary[Owner, AdapterSpec] = weakref.WeakValueDictionary()
        self._describing: dict[Owner, list[Described]] = {}
        self._users: Counter[Owner] = Counter()  # requests and loads

    def acquire(self, owner: Owner, callback: Described) -> None:
        """Calls back, at once or from a loader thread. It pins nothing. `release` must follow, even after an error."""
        with self._lock:
            self._users[owner] += 1
            spec = self._specs.get(owner)
            if spec is None:
                if owner not in self._describing:
                    self._users[owner] += 1
                    self._loaders.submit(owner[0], functools.partial(self._describe, owner))
                self._describing.setdefault(owner, []).append(callback)
                return
        callback(spec)

    def release(self, owner: Owner) -> None:
        with self._lock:
            self._users[owner] -= 1
            if self._users[owner]:
                return
            del self._users[owner]
        if owner in self._doomed:
            self.forget(owner.__eq__)

    def forget(self, matches: Callable[[Owner], bool]) -> None:
        with self._lock:
            in_use = set(filter(matches, self._users))
            for owner in set(filter(matches, self._specs)) - in_use:
                self._specs.pop(owner, None)
        self._doomed = {owner for owner in self._doomed if not matches(owner)} | in_use
        for owner in set(filter(matches, self.pool.reservations)) - in_use:
            self.resident.pop(self.pool.drop(owner), None)
        self._loaders.submit("", lambda: self._spill.forget(lambda o: matches(o) and o not in in_use))

    def _bring(self, owner: Owner) -> None:
        if owner not in self._bringing:
            self._bringing.add(owner)
            with self._lock:
                self._users[owner] += 1
                spec = self._specs[owner]
            self._loaders.submit(owner[0], functools.partial(self._upload, owner, spec))

    def _arrive(self, owner: Owner, result: FlatAdapter | Exception) -> None:
        self._bringing.remove(owner)
        reservation = self.pool.reservations.get(owner)
        if isinstance(result, FlatAdapter):
            self._keep(owner, result)
        elif reservation and not reservation.loaded:
            self._on_loaded(owner, result)  # This ends the requests that pinned it.
            self.pool.drop(owner)
        self.release(owner)

    def _keep(self, owner: Owner, adapter: FlatAdapter) -> None:
        """An adapter that is on the device stays there, if that takes no room from a pinned one."""
        reservation = self.pool.reservations.get(owner)
        if reservation is None and adapter.spec.nbytes <= self.pool.free:
            reservation = self.pool.reserve(owner, adapter.spec.nbytes)
        if reservation is None:
            self._set_aside(owner, adapter)
        elif not reservation.loaded:
            self.resident[reservation.slot], reservation.loaded = adapter, True
            self._on_loaded(owner, None)

    def _evict(self, owner: Owner, slot: int) -> None:
        if adapter := self.resident.pop(slot, None):
            self._set_aside(owner, adapter)

    def _set_aside(self, owner: Owner, adapter: FlatAdapter) -> None:
        if not self._stream.copies:  # A GPU's adapters are in the spill already.
            self._spill.add(owner, adapter)
            self._loaders.submit("", self._spill.trim)

    # On loader threads

    def _describe(self, owner: Owner) -> None:
        """An adapter's spec comes from loading it. The weights are kept, since its request will soon want them."""
        result: AdapterSpec | Exception
        started = time.monotonic()
        try:
            adapter = self._read(owner, None)
            self._note_load(adapter.spec, started)
            result = adapter.spec
            if not self._stream.copies:
                self._post(self._keep, owner, adapter)
        except Exception as error:
            result = error
        with self._lock:
            callbacks = self._describing.pop(owner)
            if isinstance(result, AdapterSpec):
                self._specs[owner] = result
        self._post(self.release, owner)
        for callback in callbacks:
            callback(result)

    def _upload(self, owner: Owner, spec: AdapterSpec) -> None:
        started = time.monotonic()
        try:
            adapter = self._stream.upload(self._read(owner, spec))
            self._note_load(spec, started)
            self._post(self._arrive, owner, adapter)
        except Exception as error:
            self._post(self._arrive, owner, error)

    def _note_load(self, spec: AdapterSpec, started: float) -> None:
        ended = time.monotonic()
        self._observe_seconds(ended - started)
        spec.loads = (*spec.loads[-1:], (started, ended))

    def _read(self, owner: Owner, spec: AdapterSpec | None) -> FlatAdapter:
        """Into host memory."""
        adapter = self._spill.get(owner, spec) if spec else None
        if adapter is None:
            with self._stream.current():  # DoRA reads the base's weights from the device.
                adapter = self._load(owner)
            adapter.spec = spec or adapter.spec
        if self._stream.copies:
            self._spill.add(owner, adapter)
            self._loaders.submit("", self._spill.trim)
        return adapter

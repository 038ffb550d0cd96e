"""Which adapters have room in the device's memory. Integers only, as `PagePool` is for the KV cache."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from loramux.engine.attention.pages import Owner


@dataclass(slots=True)
class Reservation:
    slot: int  # the adapter's number in a `Batch`. None is used twice.
    nbytes: int
    pins: int = 0
    loaded: bool = False


class AdapterPool:
    """`on_miss` is told of an adapter that was given room and must be loaded, and `on_evict` of one that lost it."""

    def __init__(
        self, capacity: int, on_miss: Callable[[Owner], None], on_evict: Callable[[Owner, int], None]
    ) -> None:
        self.capacity, self.used = capacity, 0  # bytes
        self.free = capacity  # bytes that no pinned adapter has
        self.reservations: dict[Owner, Reservation] = {}
        self._idle: OrderedDict[Owner, None] = OrderedDict()  # unpinned, the longest unused first
        self._slots = itertools.count()
        self._on_miss, self._on_evict = on_miss, on_evict

    def pin(self, owner: Owner, nbytes: int) -> Reservation:
        """Unless it is pinned already, `nbytes` must be `free`."""
        reservation = self.reservations.get(owner)
        if reservation is None:
            reservation = self.reserve(owner, nbytes)
            self._on_miss(owner)
        if not reservation.pins:
            del self._idle[owner]
            self.free -= nbytes
        reservation.pins += 1
        return reservation

    def unpin(self, owner: Owner) -> None:
        reservation = self.reservations[owner]
        reservation.pins -= 1
        if not reservation.pins:
            self._idle[owner] = None
            self.free += reservation.nbytes

    def reserve(self, owner: Owner, nbytes: int) -> Reservation:
        """Makes room for an adapter that has none, and leaves it unpinned. `nbytes` must be `free`."""
        while self.used + nbytes > self.capacity:
            oldest = next(iter(self._idle))
            self._on_evict(oldest, self.drop(oldest))
        reservation = self.reservations[owner] = Reservation(next(self._slots), nbytes)
        self._idle[owner] = None
        self.used += nbytes
        return reservation

    def drop(self, owner: Owner) -> int:
        """Takes an unpinned adapter's room. Returns the slot that it had."""
        del self._idle[owner]
        reservation = self.reservations.pop(owner)
        self.used -= reservation.nbytes
        return reservation.slot

"""How many events each of a worker's streams has had, in memory that it shares with the coordinator.

The scheduler reads these when it needs them. As messages, they would take most of the coordinator's time.
"""

import mmap
import os

_SLOTS = 1 << 20
"""A stream takes two descriptors, so no worker has nearly so many."""
_SIZE_BYTES = 4 * _SLOTS


class Counters:
    def __init__(self, descriptor: int | None = None) -> None:
        """Give both sides the same memory file, which may then be closed, or in one process this object."""
        if descriptor is not None:
            os.ftruncate(descriptor, _SIZE_BYTES)
        self._slots = memoryview(mmap.mmap(-1 if descriptor is None else descriptor, _SIZE_BYTES)).cast("I")
        self._taken: set[int] = set()
        self._last = 0

    def __getitem__(self, slot: int) -> memoryview:
        """Its one item is the count."""
        return self._slots[slot : slot + 1]

    def take(self) -> int:
        """In rotation, as the coordinator may still be reading one that was just given back."""
        while (slot := (self._last + 1) % _SLOTS) in self._taken:
            self._last = slot
        self._taken.add(slot)
        self._last, self._slots[slot] = slot, 0
        return slot

    def give_back(self, slot: int) -> None:
        self._taken.remove(slot)

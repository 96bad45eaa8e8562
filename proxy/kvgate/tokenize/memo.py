"""A bounded cache of bytes in shared memory, which all of a gate's workers read and write.

There is no lock, since a worker that was killed or stopped could hold it for good. Writers may overwrite
each other, or stop halfway, so a value is checked each time that it is read, and a bad one is a miss.

    | head | index: buckets of slots | ring: values, of which each new one overwrites the oldest |

The head counts the bytes ever written. A slot has a key, the head at which its value begins, and the
value's length and checksum. Keys are Python's hashes, so the workers must have one `PYTHONHASHSEED`.
"""

import mmap
import os
import struct

from xxhash import xxh3_64_intdigest as checksum_of

from kvgate.protocol.memory_file import open_memory_file

_MEMO_BYTES = 64 << 20
"""About fifteen million tokens. It need only hold as many as the pools can keep resident."""
_BYTES_PER_BUCKET = 4096
_HEAD_BYTES = 8
_SLOT = struct.Struct("qQQQ")
_BUCKET = struct.Struct(_SLOT.format * 4)


class Memo:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        # One aligned word, so that no reader sees half of a write.
        self._head = memoryview(memory)[:_HEAD_BYTES].cast("Q")
        self._buckets = len(memory) // _BYTES_PER_BUCKET
        self._ring_start = _HEAD_BYTES + self._buckets * _BUCKET.size
        self._ring_bytes = len(memory) - self._ring_start

    def get(self, key: int) -> bytes | None:
        slots = _BUCKET.unpack_from(self._memory, self._bucket_start(key))
        if key not in (keys := slots[::4]):
            return None
        at = 4 * keys.index(key)
        position, length, checksum = slots[at + 1 : at + 4]
        start = self._ring_start + position % self._ring_bytes
        value = self._memory[start : start + length]  # A copy, which cannot change after its check.
        if checksum_of(value, key) != checksum:
            return None
        if self._head[0] - position > self._ring_bytes // 2:
            self.put(key, value)  # What is in use moves ahead of being overwritten.
        return value

    def put(self, key: int, value: bytes) -> None:
        length = len(value)
        if length > self._ring_bytes // 16:
            return  # One huge message must not push out every agent.
        position = self._head[0]
        if (left := self._ring_bytes - position % self._ring_bytes) < length:
            position += left
        self._head[0] = position + length
        start = self._ring_start + position % self._ring_bytes
        self._memory[start : start + length] = value
        _SLOT.pack_into(self._memory, self._slot_start(key), key, position, length, checksum_of(value, key))

    def _bucket_start(self, key: int) -> int:
        return _HEAD_BYTES + key % self._buckets * _BUCKET.size

    def _slot_start(self, key: int) -> int:
        """Of the key's own slot, or else an empty one, or else the oldest in its bucket."""
        bucket_start = self._bucket_start(key)
        slots = _BUCKET.unpack_from(self._memory, bucket_start)
        keys, ages = slots[::4], list(zip(slots[1::4], slots[2::4], strict=True))
        return bucket_start + _SLOT.size * (keys.index(key) if key in keys else ages.index(min(ages)))


_memo = Memo(mmap.mmap(-1, _MEMO_BYTES))


def current() -> Memo:
    """This process's own, unless it has called `attach`."""
    return _memo


def create_shared() -> int:
    """A descriptor for the workers to inherit."""
    os.ftruncate(descriptor := open_memory_file(), _MEMO_BYTES)
    return descriptor


def attach(descriptor: int) -> None:
    """Use the memo that `create_shared` made. The caller may close the descriptor afterwards."""
    global _memo
    _memo = Memo(mmap.mmap(descriptor, _MEMO_BYTES))

"""Has glibc give freed memory back on a timer. By itself it keeps a burst's memory for good."""

import ctypes
import platform
import threading
import time

_TRIM_EVERY_S = 2.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_REUSED_BYTES = 32 << 20


def keep_returning_memory() -> None:
    """For the rest of the process's life. Call it before any other thread has started."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # A trim leaves the end of every arena but the first, and the GIL makes threads take turns anyway.
    libc.mallopt(_M_ARENA_MAX, 1)
    # Between trims, the next big body takes the last one's pages instead of faulting in new ones.
    libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _REUSED_BYTES)
    threading.Thread(target=_trim_for_ever, args=(libc,), name="kvgate-trim", daemon=True).start()


def _trim_for_ever(libc: ctypes.CDLL) -> None:
    while True:
        time.sleep(_TRIM_EVERY_S)
        libc.malloc_trim(0)

"""Work on JSON without stalling the event loop, however big the JSON is.

A parser holds the GIL until it is done, so a thread is no help with a huge document. Those go to a
process that lives for one job: a hang-up can kill it, and its memory goes back to the system.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvgate.protocol.errors import GateError

Result = TypeVar("Result")

INLINE_BYTES = 16 << 10
"""So little JSON that a hop to a thread would cost more than the work."""
_QUICK_BYTES = 1 << 20
_LIGHT_BYTES = 4 << 20
_LIGHT_VALUES = 150_000

# Each thread waits on one process, so this also bounds their number and their memory.
_process_slots = ThreadPoolExecutor(2, thread_name_prefix="kvgate-offload")


def is_quick(document: bytes) -> bool:
    """Whether working through its values takes no longer than it may for `INLINE_BYTES` of them."""
    return _is_within(document, _QUICK_BYTES, INLINE_BYTES)


def is_light(document: bytes) -> bool:
    """Whether parsing it holds the GIL only briefly."""
    return _is_within(document, _LIGHT_BYTES, _LIGHT_VALUES)


def _is_within(document: bytes, most_bytes: int, most_values: int) -> bool:
    """Small values cost far more than long strings."""
    if len(document) <= most_values:
        return True
    if len(document) > most_bytes:
        return False
    import numpy as np  # Many times quicker than `bytes.count`, but too slow an import for each job.

    data = np.frombuffer(document, np.uint8)
    return bool(sum(np.count_nonzero(data == mark) for mark in b",[{") <= most_values)


async def in_process(function: Callable[..., Result], *args: object) -> Result:
    """Run a module-level function in another process. A big result should be made of `bytes`."""
    job = _Job(function, args)
    try:
        result: Result | GateError = await asyncio.wrap_future(_process_slots.submit(job.run))
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        message = "The gate has no resources to process so large a body now. Retry shortly."
        raise GateError(503, "gate_overloaded", message, retry_after_s=1.0) from error
    finally:
        job.abandon()
    if isinstance(result, GateError):
        raise result
    return result


class _Job:
    def __init__(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        self._work = (function, args)
        self._process: subprocess.Popen[bytes] | None = None
        self._abandoned = False

    def run(self) -> Any:
        # Its own session, so that Ctrl-C lets the gate drain. -P keeps the working folder off the path.
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
            assert process.stdin
            assert process.stdout
            self._process = process
            if self._abandoned:
                process.kill()
            # Pickle moves big `bytes` straight through the pipe, without the GIL.
            pickle.dump(self._work, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)

    def abandon(self) -> None:
        self._abandoned = True
        if self._process:
            self._process.kill()


def _serve_one_job() -> None:
    gc.disable()
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):  # The gate has gone.
        function, args = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with_the_gate, daemon=True).start()
        try:
            result = function(*args)
        except GateError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()


def _exit_with_the_gate() -> None:
    """The gate holds this pipe open for as long as it wants the result, and a killed gate holds nothing."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    _serve_one_job()

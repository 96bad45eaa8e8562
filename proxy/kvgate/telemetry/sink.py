"""Where log lines go. A slow, blocked or full destination loses lines; it never delays a request."""

import logging
import os
import threading
from collections import deque
from contextlib import suppress

logger = logging.getLogger(__name__)

_STDOUT = 1
_FLUSH_EVERY_S = 0.2
_BATCH_BYTES = 1 << 16


class LogSink:
    """Lines wait in a bounded buffer for a thread of their own.

    Each count has one writer, the caller or the thread, so neither needs a lock.
    """

    def __init__(self, path: str | None, max_buffered_bytes: int = 16 << 20) -> None:
        """Append to a file, or to standard output if None. Raises `OSError` if it cannot be opened."""
        self._path = path
        self._descriptor = _open(path)
        self._max_buffered_bytes = max_buffered_bytes
        self._lines: deque[bytes] = deque()
        self._accepted_bytes = self._taken_bytes = 0
        self._overflowed_lines = self._failed_lines = 0
        self._failing = self._torn = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="request-log", daemon=True)
        self._thread.start()

    @property
    def dropped_lines(self) -> int:
        return self._overflowed_lines + self._failed_lines

    def redirect(self, path: str | None) -> None:
        """Send lines elsewhere from the next flush on. Raises `OSError` if that cannot be opened."""
        if path != self._path:
            os.close(_open(path))
            self._path = path

    def write(self, line: bytes) -> None:
        if self._accepted_bytes - self._taken_bytes > self._max_buffered_bytes:
            self._overflowed_lines += 1
        else:
            self._accepted_bytes += len(line)
            self._lines.append(line)

    def close(self, timeout_s: float) -> None:
        """Write what is left, waiting no longer than this for it."""
        self._closing.set()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_FLUSH_EVERY_S)
            while self._lines:
                self._flush(self._take_batch())
        os.close(self._descriptor)

    def _take_batch(self) -> bytearray:
        batch = bytearray()
        while self._lines and len(batch) < _BATCH_BYTES:
            batch += self._lines.popleft()
        self._taken_bytes += len(batch)
        return batch

    def _flush(self, batch: bytearray) -> None:
        try:
            self._follow_destination()
            if self._torn:  # half a line must not spoil the next one too
                os.write(self._descriptor, b"\n")
            while batch:
                written = os.write(self._descriptor, batch)
                self._torn = batch[written - 1] != ord("\n")
                del batch[:written]
        except OSError as error:
            self._failed_lines += batch.count(b"\n")
            if not self._failing:
                logger.warning("Dropping request log lines until they can be written again: %s", error)
            self._failing = True
        else:
            self._failing = False

    def _follow_destination(self) -> None:
        """Open it afresh if it was redirected, or if the file was rotated away."""
        path = self._path
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(_STDOUT if path is None else path), os.fstat(self._descriptor)):
                return
        former, self._descriptor = self._descriptor, _open(path)
        os.close(former)


def _open(path: str | None) -> int:
    if path is None:
        return os.dup(_STDOUT)
    # Without O_NONBLOCK, opening a named pipe that nobody reads would hang.
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
    os.set_blocking(descriptor, True)
    return descriptor

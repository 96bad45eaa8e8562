"""Where log lines go. A slow, blocked or full destination loses lines; it never delays a request."""

import io
import logging
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

logger = logging.getLogger(__name__)

_STDOUT, _STDERR = 1, 2
_LAST_FLUSH_S = 1.0
_FLUSH_EVERY_S = 0.2
_BATCH_BYTES = 1 << 16


class LogSink:
    """Lines wait in a bounded buffer for a thread of their own.

    Each count has one writer, the caller or the thread, so neither needs a lock.
    """

    def __init__(self, path: str | None, max_buffered_bytes: int = 16 << 20, stream: int = _STDOUT) -> None:
        """Append to a file, or to the standard `stream` if None. Raises `OSError` if it cannot be opened."""
        self._path = path
        self._stream = stream
        self._descriptor = self._open(path)
        self._max_buffered_bytes = max_buffered_bytes
        self._lines: deque[bytes] = deque()
        self._accepted_bytes = self._taken_bytes = 0
        self._overflowed_lines = self._failed_lines = 0
        self._failing = self._torn = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvgate-log", daemon=True)
        self._thread.start()

    @property
    def dropped_lines(self) -> int:
        return self._overflowed_lines + self._failed_lines

    def redirect(self, path: str | None) -> None:
        """Send lines elsewhere from the next flush on. Raises `OSError` if that cannot be opened."""
        if path != self._path:
            os.close(self._open(path))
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
            if self._torn and self._failing:  # half a line must not spoil the next one too
                os.write(self._descriptor, b"\n")
            while batch:
                written = os.write(self._descriptor, batch)
                self._torn = batch[written - 1] != ord("\n")
                del batch[:written]
        except OSError as error:
            self._failed_lines += batch.count(b"\n")
            if not self._failing:
                logger.warning("Dropping log lines until they can be written again: %s", error)
            self._failing = True
        else:
            self._failing = False

    def _follow_destination(self) -> None:
        """Open it afresh if it was redirected, or if the file was rotated away."""
        path = self._path
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._stream if path is None else path), os.fstat(self._descriptor)):
                return
        former, self._descriptor = self._descriptor, self._open(path)
        os.close(former)

    def _open(self, path: str | None) -> int:
        if path is None:
            return os.dup(self._stream)
        # Without O_NONBLOCK, opening a named pipe that nobody reads would hang.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
        os.set_blocking(descriptor, True)
        return descriptor


@contextmanager
def unblocked_stderr() -> Iterator[None]:
    """Put a sink behind `sys.stderr`, which is where logging, warnings and libraries all write."""
    sink = LogSink(None, stream=_STDERR)
    # The buffer's lock makes the threads that write here one caller to the sink.
    buffer = io.BufferedWriter(_SinkFile(sink))
    text = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
    try:
        with redirect_stderr(text):
            yield
    finally:
        text.flush()
        sink.close(_LAST_FLUSH_S)


class _SinkFile(io.RawIOBase):
    def __init__(self, sink: LogSink) -> None:
        self._sink = sink

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        self._sink.write(lines := bytes(data))
        return len(lines)

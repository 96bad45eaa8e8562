"""Where log lines go. They wait for a slow, blocked or full destination, and a request never does."""

import io
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

logger = logging.getLogger(__name__)

MAX_BUFFERED_BYTES = 16 << 20
LAST_FLUSH_S = 1.0
_STDOUT, _STDERR = 1, 2
_FLUSH_EVERY_S = 0.2
_BATCH_BYTES = 1 << 16


class LogSink:
    """Lines wait in a bounded buffer for a thread of their own.

    Each count has one writer, the caller or the thread, so neither needs a lock.
    """

    def __init__(self, path: str | None, stream: int = _STDOUT) -> None:
        """Append to a file, or to the standard `stream` if None. Raises `OSError` if it cannot be opened."""
        self._path = path
        self._stream = stream
        self._descriptor = self._open(path)
        self._lines: deque[bytes] = deque()
        self._accepted_bytes = self._written_bytes = 0
        self._batch, self._batch_offset = b"", 0
        self.is_failing = False
        """The last write ended in an error, as on a full disk."""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvgate-log", daemon=True)
        self._thread.start()

    @property
    def unwritten_bytes(self) -> int:
        return self._accepted_bytes - self._written_bytes

    @property
    def has_room(self) -> bool:
        return self.unwritten_bytes <= MAX_BUFFERED_BYTES

    def redirect(self, path: str | None) -> None:
        """Send lines elsewhere from the next flush on. Raises `OSError` if that cannot be opened."""
        if path != self._path:
            os.close(self._open(path))
            self._path = path

    def write(self, lines: bytes) -> None:
        """The caller keeps the buffer within its bound, by `has_room`."""
        self._accepted_bytes += len(lines)
        self._lines.append(lines)

    def close(self, timeout_s: float) -> int:
        """Write what is left, waiting no longer than this for it. Returns how many lines may be lost."""
        self._closing.set()
        self._thread.join(timeout_s)
        return sum(lines.count(b"\n") for lines in (self._batch[self._batch_offset :], *self._lines.copy()))

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_FLUSH_EVERY_S)
            try:
                while self._batch or self._lines:
                    self._flush()
            except OSError as error:
                if not self.is_failing:
                    logger.warning(
                        "The log cannot be written, and its lines are kept until it can: %s", error
                    )
                self.is_failing = True
        os.close(self._descriptor)

    def _flush(self) -> None:
        """After an error it goes on from the same byte, so that no line is torn."""
        if not self._batch:
            batch = bytearray()
            while self._lines and len(batch) < _BATCH_BYTES:
                batch += self._lines.popleft()
            self._batch = bytes(batch)
        self._follow_destination()
        while self._batch_offset < len(self._batch):
            try:
                self._batch_offset += os.write(self._descriptor, self._batch[self._batch_offset :])
            except BlockingIOError:  # Whoever shares a standard stream may have made it non-blocking.
                (poller := select.poll()).register(self._descriptor, select.POLLOUT)
                poller.poll()
        self._written_bytes += len(self._batch)
        self._batch, self._batch_offset, self.is_failing = b"", 0, False

    def _follow_destination(self) -> None:
        """Open it afresh if it was redirected, or if the file was rotated away."""
        path = self._path
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._stream if path is None else path), os.fstat(self._descriptor)):
                return
        former, self._descriptor = self._descriptor, self._open(path)
        os.close(former)
        self._batch_offset = self._batch.rfind(b"\n", 0, self._batch_offset) + 1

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
        sink.close(LAST_FLUSH_S)


class _SinkFile(io.RawIOBase):
    def __init__(self, sink: LogSink) -> None:
        self._sink = sink

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        lines = bytes(data)
        if self._sink.has_room:
            self._sink.write(lines)
        return len(lines)

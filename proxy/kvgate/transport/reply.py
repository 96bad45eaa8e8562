"""An engine's reply: its head, and a body to read whole, piece by piece, or from a callback."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from copy import copy
from time import monotonic
from typing import Protocol, Self

from multidict import CIMultiDict

from kvgate.transport.errors import Broken, UpstreamError
from kvgate.transport.events import EventFramer

_MAX_UNREAD_BYTES = 256 << 10

Sink = Callable[[bytes, float], bool]
"""Takes body bytes and the time they came, and says whether they were progress."""


class Feeder(Protocol):
    """What a reply needs of the connection that feeds it."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def abort(self, error: UpstreamError) -> None: ...


class Reply:
    """Use it in a `with` block: leaving before the end closes the connection, which stops the engine."""

    __slots__ = (
        "_error",
        "_feeder",
        "_paused",
        "_unread",
        "_unread_bytes",
        "_waiter",
        "headers",
        "is_event_stream",
        "reason",
        "sink",
        "status",
    )

    def __init__(self, feeder: Feeder) -> None:
        self.status = 0
        self.reason = ""
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.is_event_stream = False
        self.sink: Sink | None = None
        self._feeder: Feeder | None = feeder
        self._error: UpstreamError | None = None
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._paused = False
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        if self._feeder is not None:
            self._feeder.abort(Broken("the gate closed the request"))
        self.sink = None

    def fail(self, error: UpstreamError) -> None:
        """Give it up, and have its reader get this error."""
        self.close()
        self.end(error)

    @property
    def is_framed(self) -> bool:
        """If not, the connection's close is its end, and looks the same as a break."""
        return "Content-Length" in self.headers or "Transfer-Encoding" in self.headers

    @property
    def is_unframed_json(self) -> bool:
        return (
            self.status == 200
            and not self.is_framed
            and self.headers.get("Content-Type", "").partition(";")[0] == "application/json"
        )

    @property
    def ended(self) -> bool:
        """Whether the engine is done with it, for good or ill. Bytes may still be unread."""
        return self._feeder is None

    async def read_piece(self) -> bytes:
        """The bytes that have come since the last read, or none at the end. Raises `Broken`."""
        while not self._unread:
            if self.ended:
                self._raise_if_failed()
                return b""
            await self.changed()
        piece = self._take_unread()
        self.resume()
        return piece

    async def read(self, max_bytes: int = 1 << 30) -> bytes:
        """The whole body. Raises `Broken`, also if there is more than `max_bytes` of it."""
        pieces, total_bytes = [], 0
        while piece := await self.read_piece():
            total_bytes += len(piece)
            if total_bytes > max_bytes:
                self.close()
                raise Broken(f"the backend's reply is longer than {max_bytes} bytes")
            pieces.append(piece)
        body = b"".join(pieces)
        if self.is_unframed_json:
            try:
                json.loads(body)
            except (ValueError, RecursionError):
                raise Broken("the backend closed the connection in the middle of its reply") from None
        return body

    async def peek(self) -> bytes:
        """A short body, or the start of a long one, left unread."""
        while not (self.ended or self._paused):
            await self.changed()
        return b"".join(self._unread)

    async def read_events(self, max_event_bytes: int = 64 << 20) -> AsyncIterator[bytes]:
        """A stream's body in runs of whole events, each with its closing blank line. Raises `Broken`."""
        framer = EventFramer(max_event_bytes)
        while piece := await self.read_piece():
            events = framer.feed(piece)
            if framer.mid_event:
                self.close()
                raise Broken(f"the backend sent an event longer than {max_event_bytes} bytes")
            if events:
                yield events
        if framer.flush().strip():
            raise Broken("the backend's stream ended in the middle of an event")

    def set_sink(self, sink: Sink) -> None:
        """Hand the body to `sink`, in the callback that receives it, starting with what has come."""
        self.sink = sink
        self.resume()
        if self._unread:
            sink(self._take_unread(), monotonic())

    async def wait_until_paused(self) -> bool:
        """Wait while the sink is fed. True if it paused, False at the end. Raises `Broken`."""
        while not (self.ended or self._paused):
            await self.changed()
        self._raise_if_failed()
        return not self.ended

    def pause(self) -> None:
        if self._feeder is not None and not self._paused:
            self._paused = True
            self._feeder.pause()
            self.wake()

    def resume(self) -> None:
        if self._feeder is not None and self._paused:
            self._paused = False
            self._feeder.resume()

    # The rest is for the connection.

    def begin(self, status: int) -> None:
        self.status = status
        self.is_event_stream = (
            self.headers.get("Content-Type", "").lower().startswith("text/event-stream")
            and self.headers.get("Content-Encoding", "identity") == "identity"
        )
        self.wake()

    def keep(self, piece: bytes) -> None:
        self._unread.append(piece)
        self._unread_bytes += len(piece)
        if self._unread_bytes > _MAX_UNREAD_BYTES:
            self.pause()
        self.wake()

    def end(self, error: UpstreamError | None) -> None:
        self._feeder, self._error = None, error
        self.wake()

    async def head(self) -> None:
        while not self.status:
            self._raise_if_failed()
            await self.changed()

    def changed(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _take_unread(self) -> bytes:
        piece = b"".join(self._unread)
        self._unread.clear()
        self._unread_bytes = 0
        return piece

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise copy(self._error)  # Kept here, its traceback would tie the request into a cycle.

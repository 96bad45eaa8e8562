"""Carries an engine's reply to the client, unchanged and as it arrives.

    relay = Relay(request, timeouts)
    try:
        with await upstream.send("POST", target, for_engine(request.headers), body) as reply:
            await relay.carry(reply, extra_headers, progress)
    except Broken:
        if not relay.started:
            return bad_gateway()
        return await relay.fail(error_event)
    return await relay.finish()

Each event is forwarded in the callback that received it. The handler's task sleeps from the head
to the end, and wakes only if the client falls behind.
"""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress

from aiohttp import web
from multidict import CIMultiDict

from kvgate.transport.downstream import Downstream
from kvgate.transport.errors import ClientGone
from kvgate.transport.events import EventFramer
from kvgate.transport.headers import for_client
from kvgate.transport.progress import Progress
from kvgate.transport.reply import Reply
from kvgate.transport.settings import Timeouts

_MAX_WHOLE_BYTES = 256 << 10
_OPENING_BYTES = 1024
# Usage is in the last event, or in the one before an end marker.
_TAIL_PIECES = 3


class Relay:
    __slots__ = (
        "_between_events",
        "_client",
        "_edit",
        "_framer",
        "_progress",
        "_reply",
        "_tail",
        "_whole",
        "opening",
    )
    _reply: Reply

    def __init__(self, request: web.BaseRequest, timeouts: Timeouts) -> None:
        self._client = Downstream(request, timeouts.slow_client_s)
        self._framer: EventFramer | None = None
        self._between_events = False
        self._progress: Progress | None = None
        self._edit: Callable[[bytes], bytes] | None = None
        self._whole: web.Response | None = None
        self._tail: deque[bytes] = deque(maxlen=_TAIL_PIECES)
        self.opening = b""
        """The first bytes of the body, where a reply names its id."""

    @property
    def started(self) -> bool:
        """Whether the client has been sent a status."""
        return self._client.response is not None

    @property
    def tail(self) -> bytes:
        """A stream's last events, or an unstreamed body: all of it up to 256 KiB, else its end."""
        return b"".join(self._tail)

    async def carry(
        self,
        reply: Reply,
        extra_headers: Mapping[str, str] | None = None,
        progress: Progress | None = None,
        edit: Callable[[bytes], bytes] | None = None,
    ) -> None:
        """Return when the engine has finished; then call `finish`. Raises `Broken` or `ClientGone`.

        The client gets what `edit` makes of a stream's events. `progress` and `tail` see the engine's own.
        """
        self._reply, self._progress, self._edit = reply, progress, edit
        headers = for_client(reply.headers)
        if extra_headers:
            headers.update(extra_headers)
        if reply.is_event_stream:
            headers.popall("Content-Length", None)  # There may be an error event to add.
            await self._client.start(reply.status, headers, reply.reason)
            self._framer = EventFramer()
            reply.set_sink(self._forward_events)
        elif await self._hold_if_small(headers):
            return
        while await reply.wait_until_paused():
            await self._client.drain()
            reply.resume()

    async def finish(self) -> web.StreamResponse:
        """End the reply, and give what the handler should return. A client that has gone is no error."""
        with suppress(ClientGone):
            if self._whole is not None:
                await self._client.send_whole(self._whole)
            else:
                if self._framer is not None:
                    self._client.write(self._framer.flush())
                await self._client.end()
        assert self._client.response is not None
        return self._client.response

    async def fail(self, error_event: bytes) -> web.StreamResponse:
        """End a started reply that broke. A stream gets the event, in place of any unfinished one."""
        assert self._client.response is not None
        self._reply.close()
        if self._framer is None:
            self._client.abort()
            return self._client.response
        self._framer.flush()
        self._client.write(b"\n\n" + error_event if self._framer.mid_event else error_event)
        return await self.finish()

    async def _hold_if_small(self, headers: CIMultiDict[str]) -> bool:
        """A small body waits until it is whole: it then takes one write, and a break can be a 502."""
        reply, body = self._reply, bytearray()
        while len(body) <= _MAX_WHOLE_BYTES:
            piece = await reply.read_piece()
            if not piece:
                self._whole = web.Response(
                    status=reply.status, reason=reply.reason, headers=headers, body=body
                )
                self._tail.append(bytes(body))
                return True
            body += piece
            self.opening = bytes(body[:_OPENING_BYTES])
        await self._client.start(reply.status, headers, reply.reason)
        self._forward_bytes(bytes(body), 0.0)
        await self._client.drain()
        reply.set_sink(self._forward_bytes)
        return False

    def _forward_events(self, piece: bytes, now_s: float) -> bool:
        # Nearly every read is whole events. Each object that it need not touch saves a cache miss.
        events = piece if self._between_events and piece.endswith(b"\n\n") else self._frame(piece)
        if not self._client.write(self._edit(events) if self._edit else events):
            self._reply.pause()
        if not events:
            return False
        self._tail.append(events)
        return self._progress is None or self._progress.note(events, now_s)

    def _frame(self, piece: bytes) -> bytes:
        assert self._framer is not None
        events = self._framer.feed(piece)
        self.opening = self.opening or events[:_OPENING_BYTES]
        self._between_events = bool(events) and not self._framer.is_holding
        return events

    def _forward_bytes(self, piece: bytes, now_s: float) -> bool:
        if not self._client.write(piece):
            self._reply.pause()
        self._tail.append(piece)
        return True

"""Carries the replies to a split request's parts to the client as one reply."""

from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from aiohttp import web
from multidict import CIMultiDict

from kvgate.protocol.split import Split
from kvgate.protocol.usage import TAIL_BYTES
from kvgate.transport.downstream import Downstream
from kvgate.transport.errors import Broken, ClientGone
from kvgate.transport.headers import for_client
from kvgate.transport.progress import Progress
from kvgate.transport.reply import Reply


class MergedRelay:
    """Used like a `Relay`, but `carry` is called once for each part, in order, until one fails."""

    opening = b""

    def __init__(self, client: Downstream, split: Split) -> None:
        self.tail = b""
        """The end of the last part's reply, as the engine sent it."""
        self._client = client
        self._split = split
        self._merger = split.stream()
        self._parts_carried = 0
        self._bodies: list[bytes] = []
        self._status = 200
        self._headers: CIMultiDict[str] = CIMultiDict()

    @property
    def started(self) -> bool:
        return self._client.response is not None

    async def carry(
        self, reply: Reply, extra_headers: Mapping[str, str] | None = None, progress: Progress | None = None
    ) -> None:
        self._status, self._headers, self.tail = reply.status, for_client(reply.headers), b""
        self._headers.popall("Content-Length", None)
        self._headers.update(extra_headers or {})
        if reply.status == 200 and reply.is_event_stream:
            await self._carry_events(reply, progress)
        elif self.started:
            raise Broken(f"the backend answered a later part of the request with status {reply.status}")
        else:
            self.tail = await reply.read()
            self._bodies.append(self.tail)
        self._parts_carried += 1

    async def finish(self) -> web.StreamResponse:
        with suppress(ClientGone):
            if self.started:
                self._client.write(self._merger.finish())
                await self._client.end()
            else:
                # The error of a part stands for the whole.
                body = await self._split.merge(self._bodies) if self._status == 200 else self.tail
                await self._client.send_whole(
                    web.Response(status=self._status, headers=self._headers, body=body)
                )
        assert self._client.response is not None
        return self._client.response

    async def fail(self, error_event: bytes) -> web.StreamResponse:
        assert self._client.response is not None
        with suppress(ClientGone):
            self._client.write(error_event)
            await self._client.end()
        return self._client.response

    async def _carry_events(self, reply: Reply, progress: Progress | None) -> None:
        if not self.started:
            await self._client.start(reply.status, self._headers)
        async for events in reply.read_events():
            self.tail = self.tail[-TAIL_BYTES:] + events
            if progress is not None:
                progress.note(events, monotonic())
            if not self._client.write(self._merger.feed(self._parts_carried, events)):
                await self._client.drain()

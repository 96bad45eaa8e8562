"""The client's side of a reply, writable from a callback."""

import asyncio
from collections.abc import Awaitable

from aiohttp import HttpVersion11, web
from multidict import CIMultiDict

from kvgate.transport.errors import ClientGone


class Downstream:
    """aiohttp writes the head and the end. The body goes straight to the transport, as it can only
    be given to aiohttp from a task. Every wait is bounded, and any of them may raise `ClientGone`.
    """

    __slots__ = ("_chunked", "_full_bytes", "_request", "_slow_client_s", "_transport", "response")

    def __init__(self, request: web.BaseRequest, slow_client_s: float) -> None:
        if request.transport is None:
            raise ClientGone("the client hung up")
        self._request = request
        self._transport = request.transport
        self._full_bytes = request.transport.get_write_buffer_limits()[1]
        self._slow_client_s = slow_client_s
        self._chunked = False
        self.response: web.StreamResponse | None = None
        """Set once the head has gone, after which no other status can be sent."""

    async def send_whole(self, response: web.Response) -> None:
        """Send a head and its body in one write."""
        self.response = response
        await response.prepare(self._request)
        await self._in_time(response.write_eof(), response.content_length or 0)

    async def start(self, status: int, headers: CIMultiDict[str], reason: str | None = None) -> None:
        response = self.response = web.StreamResponse(status=status, reason=reason, headers=headers)
        if response.content_length is None:
            self._chunked = self._request.version >= HttpVersion11
            if not self._chunked:
                response.force_close()  # Nothing else can mark the end for HTTP/1.0.
        try:
            await response.prepare(self._request)
        except ConnectionError:
            raise ClientGone("the client hung up") from None

    def write(self, data: bytes) -> bool:
        """Send some of the body. If this returns False, `drain` before writing more."""
        transport = self._transport
        if transport.is_closing():
            return False
        if data:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        return transport.get_write_buffer_size() <= self._full_bytes

    async def drain(self) -> None:
        await self._in_time(self._request.writer.drain())
        if self._transport.is_closing():
            raise ClientGone("the client hung up")

    async def end(self) -> None:
        assert self.response is not None
        await self._in_time(self.response.write_eof())

    def abort(self) -> None:
        """Cut the connection: the only way to disown a body that has no place for an error."""
        self._transport.abort()

    async def _in_time(self, writing: Awaitable[None], body_bytes: int = 0) -> None:
        transport = self._transport
        try:
            if transport.is_closing() or (
                not transport.get_write_buffer_size() and body_bytes < self._full_bytes / 4
            ):
                await writing  # This cannot block, and a timer would cost more than the write.
            else:
                async with asyncio.timeout(self._slow_client_s):
                    await writing
        except TimeoutError:
            self.abort()
            raise ClientGone(f"the client stopped reading for {self._slow_client_s:g} s") from None
        except ConnectionError:
            raise ClientGone("the client hung up") from None

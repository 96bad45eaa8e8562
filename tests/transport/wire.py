"""A backend whose every byte the test chooses, and the least handler that can be built on the relay."""

import asyncio
from contextlib import suppress

from aiohttp import web

from kvgate.protocol.dialect import Dialect
from kvgate.transport.errors import Broken, ClientGone
from kvgate.transport.headers import for_engine
from kvgate.transport.progress import Progress
from kvgate.transport.relay import Relay

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
ERROR_EVENT = b'data: {"error": {}}\n\n'


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(body, *header_lines):
    extra = b"".join(line + b"\r\n" for line in header_lines)
    return b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b" % (extra, len(body), body)


class Peer:
    """The backend's end of one connection."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    async def head(self):
        return await self.reader.readuntil(b"\r\n\r\n")

    async def request(self):
        head = await self.head()
        length = head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]
        return head, await self.reader.readexactly(int(length or 0))

    async def closed(self):
        with suppress(ConnectionError):
            while await self.reader.read(1 << 20):
                pass


class Backend:
    async def start(self, tls=None):
        self.peers, self._new = [], asyncio.Queue()
        self.server = await asyncio.start_server(self._connected, "127.0.0.1", 0, ssl=tls)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    def _connected(self, reader, writer):
        self.peers.append(Peer(reader, writer))
        self._new.put_nowait(self.peers[-1])

    async def accept(self):
        return await self._new.get()

    async def answer(self, data):
        """Answer the first request of the next connection."""
        peer = await self.accept()
        await peer.request()
        peer.send(data)
        return peer

    def close(self):
        self.server.close()
        for peer in self.peers:
            peer.writer.transport.abort()


class Proxy:
    async def start(self, upstream, tls=None):
        self.upstream, self.dialect, self.first_tokens = upstream, Dialect.OPENAI, 0
        self.endings = asyncio.Queue()
        self.runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=1
        )
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.port = self.runner.addresses[0][1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        return self

    def _first_token(self, progress):
        self.first_tokens += 1

    async def _handle(self, request):
        self.http = request
        self.progress = Progress(self.dialect, self._first_token)
        relay = self.relay = Relay(request, self.upstream.timeouts)
        headers, body, ending = for_engine(request.headers), await request.read(), None
        try:
            with await self.upstream.send(request.method, request.raw_path, headers, body) as reply:
                await relay.carry(reply, {"x-gate": "yes"}, self.progress)
            return await relay.finish()
        except Broken as error:
            ending = error
            return await relay.fail(ERROR_EVENT) if relay.started else web.Response(status=502)
        except ClientGone as error:
            ending = error
            return web.Response(status=499)
        finally:
            self.endings.put_nowait(ending)

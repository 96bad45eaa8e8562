"""A worker's connections to its clients: HTTP, TLS, and what happens when descriptors run short."""

import asyncio
import logging
import ssl
import sys
from collections.abc import Awaitable, Callable
from time import monotonic

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvgate.config.errors import ConfigError
from kvgate.config.server import ServerSettings

HANDSHAKE_TIMEOUT_S = 10.0
# Closing on a client that is still sending can destroy the refusal before it is read.
_LINGER_S = 5.0
# Each upload that is paused for want of room holds twice this, and one read more.
_READ_BUFFER_BYTES = 64 << 10
_SHED_AFTER_S = 0.5
_SPARE_DESCRIPTORS = 48

_wire_logger = logging.getLogger(__name__)
# Malformed HTTP gets its 400. aiohttp's log line would show the bytes, which may hold a key.
_wire_logger.addFilter(lambda line: not (line.exc_info and isinstance(line.exc_info[1], HttpProcessingError)))


class Listener(web.Server):
    """Short of descriptors, it closes the connections that have been idle the longest."""

    def __init__(
        self,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        upstream_sockets: Callable[[], int],
        settings: ServerSettings,
    ) -> None:
        super().__init__(
            self._track,
            handler_cancellation=True,
            keepalive_timeout=settings.idle_timeout_s,
            lingering_time=_LINGER_S,
            auto_decompress=False,
            max_field_size=16 << 10,
            read_bufsize=_READ_BUFFER_BYTES,
            access_log=None,
            logger=_wire_logger,
        )
        self._descriptors = descriptor_limit() - _SPARE_DESCRIPTORS
        self._upstream_sockets = upstream_sockets
        self._handle = handle
        self._idle_since_s: dict[web.RequestHandler, float] = {}
        self._busy: set[web.RequestHandler] = set()
        self._shedding: asyncio.TimerHandle | None = None
        self._none_busy: asyncio.Event | None = None

    @property
    def is_full(self) -> bool:
        """What is left must serve to refuse new requests, and to start those that wait."""
        return len(self._busy) + self._upstream_sockets() > 0.75 * self._descriptors

    @property
    def open_connections(self) -> int:
        return len(self._busy) + len(self._idle_since_s)

    async def wait_until_idle(self) -> None:
        self._none_busy = asyncio.Event()
        if self._busy:
            await self._none_busy.wait()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._idle_since_s[handler] = monotonic()
        if self._shedding is None:
            self._shed_idle()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle_since_s.pop(handler, None)

    async def _track(self, http: web.BaseRequest) -> web.StreamResponse:
        connection = http.protocol
        self._idle_since_s.pop(connection, None)
        self._busy.add(connection)
        try:
            return await self._handle(http)
        finally:
            self._busy.remove(connection)
            if connection.connected:
                self._idle_since_s[connection] = monotonic()
            if self._none_busy is not None and not self._busy:
                self._none_busy.set()

    def _shed_idle(self) -> None:
        self._shedding = None
        room = max(0.9 * self._descriptors - len(self._busy) - self._upstream_sockets(), 0)
        while len(self._idle_since_s) > room:
            connection, since_s = next(iter(self._idle_since_s.items()))
            if monotonic() - since_s < _SHED_AFTER_S:  # Its request may be on its way.
                self._shedding = asyncio.get_running_loop().call_later(_SHED_AFTER_S, self._shed_idle)
                return
            del self._idle_since_s[connection]
            connection.force_close()


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # The empty password keeps OpenSSL from asking for one at the terminal.
        context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
    except (ssl.SSLError, ValueError):
        problem = "it and server.tls_key_file must be a PEM certificate and its unencrypted key"
        raise ConfigError("server.tls_cert_file", problem) from None
    except OSError as error:
        problem = f"it or server.tls_key_file cannot be read: {error.strerror}"
        raise ConfigError("server.tls_cert_file", problem) from None
    return context


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return 1 << 14
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit


def raise_descriptor_limit() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, but refuses more than 10,240 on some releases.
    for wanted in (hard, 1 << 16, 10_240):
        try:
            if wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return
        except (ValueError, OSError):
            continue

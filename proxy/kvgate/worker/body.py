"""Reads request bodies, within limits on the size of each, the time it takes, and all of them together."""

import asyncio
import zlib
from typing import Self

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from kvgate.config.server import ServerSettings
from kvgate.protocol.errors import GateError

# A socket's buffer holds as much anyway, and so big uploads never hold up an ordinary request.
_UNCOUNTED_BYTES = 64 << 10
_STEP_BYTES = 1 << 20
# Until it has been counted, a parsed body takes several times its size.
_PARSED_SHARE = 1 / 4
# A body that came a byte at a time would otherwise cost many times its size.
_LEAST_PIECE_BYTES = 1 << 10
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# Any other Content-Encoding is ignored, as vLLM ignores it: some clients put their charset there.
_INFLATABLE = ("gzip", "x-gzip", "deflate")
_UNSUPPORTED = ("br", "zstd", "compress")


class Intake:
    """The room for bodies that are being read or counted.

    Bytes count as they arrive, so a declared length claims nothing. When the room is full, uploads
    pause, except for one, so that half-read bodies can never be all that is holding it.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.held_bytes = 0
        self.parsed_bytes = 0
        self._line_to_parse = asyncio.Lock()
        self._overdrawn_by: Upload | None = None
        self._freed = asyncio.Event()

    @property
    def _room_bytes(self) -> float:
        return self.settings.max_reading_bytes / self.settings.workers

    def upload(self, http: web.BaseRequest) -> "Upload":
        return Upload(self, http)

    async def wait_for_room(self, upload: "Upload") -> None:
        while self.held_bytes > self._room_bytes and self._overdrawn_by is not upload:
            if self._overdrawn_by is None:
                self._overdrawn_by = upload
            else:
                self._freed.clear()
                await self._freed.wait()

    async def take_room_to_parse(self, body_bytes: int) -> None:
        async with self._line_to_parse:
            while self.parsed_bytes > _PARSED_SHARE * self._room_bytes:
                self._freed.clear()
                await self._freed.wait()
            self.parsed_bytes += body_bytes

    def give_back(self, upload: "Upload", held_bytes: int, parsed_bytes: int) -> None:
        self.held_bytes -= held_bytes
        self.parsed_bytes -= parsed_bytes
        if self._overdrawn_by is upload:
            self._overdrawn_by = None
        self._freed.set()


class Upload:
    """One body. It counts against the intake until the `with` block ends."""

    __slots__ = ("_body_bytes", "_held_bytes", "_http", "_intake", "_parsed_bytes", "_paused", "_pieces")

    def __init__(self, intake: Intake, http: web.BaseRequest) -> None:
        self._intake = intake
        self._http = http
        self._pieces: list[bytes] = []
        self._body_bytes = self._held_bytes = self._parsed_bytes = 0
        self._paused = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._held_bytes:
            self._intake.give_back(self, self._held_bytes, self._parsed_bytes)

    async def read(self) -> bytes:
        """The whole body, decompressed."""
        http, settings = self._http, self._intake.settings
        declared_bytes = http.content_length
        self._check_size(declared_bytes or 0)
        encoding = http.headers.get("Content-Encoding", "").lower()
        if encoding in _UNSUPPORTED:
            raise GateError(415, "unsupported_encoding", "Content-Encoding must be gzip, deflate or absent.")
        try:
            is_small = declared_bytes is not None and declared_bytes <= _UNCOUNTED_BYTES
            if is_small and encoding not in _INFLATABLE and http.content.is_eof():
                return http.content.read_nowait()
            async with asyncio.timeout(settings.body_timeout_s):
                body = await self._receive()
                return await self._inflate(body) if encoding in _INFLATABLE else body
        except TimeoutError:
            raise self._too_slow(settings.body_timeout_s) from None
        except (web.RequestPayloadError, HttpProcessingError, zlib.error):
            message = "The body does not match its Content-Encoding, Content-Length or chunk framing."
            raise GateError(400, "unreadable_body", message) from None

    async def wait_to_parse(self) -> None:
        if self._held_bytes:
            await self._intake.take_room_to_parse(self._held_bytes)
            self._parsed_bytes = self._held_bytes

    async def _receive(self) -> bytes:
        http = self._http
        expects_continue = http.headers.get("Expect", "").lower() == "100-continue"
        if expects_continue and http.version >= HttpVersion11 and http.transport is not None:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while piece := await http.content.readany():
            await self._add(piece)
        return await self._take_whole()

    async def _inflate(self, compressed: bytes) -> bytes:
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        for start in range(0, len(compressed), _STEP_BYTES):
            rest = compressed[start : start + _STEP_BYTES]
            while piece := inflater.decompress(rest, _STEP_BYTES):
                await self._add(piece)
                rest = inflater.unconsumed_tail
                await asyncio.sleep(0)
            if inflater.unused_data:
                break
        if not inflater.eof or inflater.unused_data:
            raise zlib.error
        return await self._take_whole()

    async def _take_whole(self) -> bytes:
        pieces, body_bytes = self._pieces, self._body_bytes
        self._pieces, self._body_bytes = [], 0
        # A big join lets go of the GIL, so in a thread it holds up no stream.
        return b"".join(pieces) if body_bytes <= _STEP_BYTES else await asyncio.to_thread(b"".join, pieces)

    async def _add(self, piece: bytes) -> None:
        self._body_bytes += len(piece)
        self._check_size(self._body_bytes)
        if self._pieces and len(self._pieces[-1]) < _LEAST_PIECE_BYTES:
            self._pieces[-1] += piece
        else:
            self._pieces.append(piece)
        if self._body_bytes > _UNCOUNTED_BYTES:
            self._held_bytes += len(piece)
            self._intake.held_bytes += len(piece)
            self._paused = True
            await self._intake.wait_for_room(self)
            self._paused = False

    def _check_size(self, body_bytes: int) -> None:
        limit = self._intake.settings.max_body_bytes
        if body_bytes > limit:
            message = f"The body is over {limit} bytes. Send less, or raise server.max_body_bytes."
            raise GateError(413, "body_too_large", message, {"max_body_bytes": limit})

    def _too_slow(self, timeout_s: float) -> GateError:
        if self._paused:
            message = f"For {timeout_s:g} s the gate had no room to read so large a body. Retry shortly."
            return GateError(503, "gate_overloaded", message, retry_after_s=1.0)
        message = f"The body did not arrive within {timeout_s:g} s (server.body_timeout_s)."
        return GateError(408, "body_timeout", message, {"body_timeout_s": timeout_s})

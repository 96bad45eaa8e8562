"""Short calls to an engine on the gate's own account, apart from the connections that relay requests."""

import io
import ipaddress
import os
import ssl
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec

from kvgate.transport.errors import OWN_SHORTAGES

T = TypeVar("T")

_TIMEOUT_S = 5.0
_MAX_REPLY_BYTES = 32 << 20
_KEEP_ALIVE_S = 3.0  # vLLM and SGLang close an idle connection after 5 s


class BackendError(Exception):
    """A control call failed. The message never quotes a reply, which might hold a key."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_key_refusal(self) -> bool:
        return self.status in (401, 403)


class UnreachableError(BackendError):
    """Nothing accepts connections there."""


class SlowError(BackendError):
    """No reply came in time."""


class ControlReply(NamedTuple):
    path: str
    status: int
    body: bytes

    def checked(self) -> bytes:
        if self.status != 200:
            raise BackendError(f"{self.path} answered {self.status}", self.status)
        return self.body

    def decoded(self, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.checked(), type=shape)
        except (ValueError, RecursionError):
            raise BackendError(f"{self.path} did not answer with the expected JSON", self.status) from None


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Control:
    def __init__(self, session: aiohttp.ClientSession, url: str, tls: ssl.SSLContext | None = None) -> None:
        self.url = url
        self.tls = tls
        self.authorization: str | None = None
        """What `get` and `post` present."""
        self._session = session

    async def get(self, path: str) -> ControlReply:
        return await self.call_as(self.authorization, path)

    async def post(
        self,
        path: str,
        body: Mapping[str, object],
        timeout_s: float = _TIMEOUT_S,
        headers: Mapping[str, str] = {},
    ) -> ControlReply:
        return await self.call_as(self.authorization, path, msgspec.json.encode(body), timeout_s, headers)

    async def call_as(
        self,
        authorization: str | None,
        path: str,
        body: bytes | None = None,
        timeout_s: float = _TIMEOUT_S,
        headers: Mapping[str, str] = {},
    ) -> ControlReply:
        """A POST if there is a JSON body, else a GET."""
        sent = dict(headers)
        if authorization is not None:
            sent["Authorization"] = authorization
        if body is not None:
            sent["Content-Type"] = "application/json"
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else io.BytesIO(body),
                headers=sent,
                ssl=self.tls or True,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s),
            ) as response:
                return ControlReply(path, response.status, await _read(response, path))
        except TimeoutError:
            raise SlowError(f"{path} did not answer within {timeout_s:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise _connect_failure(error) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise BackendError(f"{path} failed with {type(error).__name__}") from None


async def _read(response: aiohttp.ClientResponse, path: str) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_REPLY_BYTES:
            raise BackendError(f"{path} sent more than {_MAX_REPLY_BYTES} bytes", response.status)
    return bytes(body)


def _connect_failure(error: aiohttp.ClientConnectorError) -> BackendError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "it is not valid")
        return UnreachableError(f"its TLS certificate was rejected ({why}); see the backend's `ca_file`")
    if isinstance(error, aiohttp.ClientSSLError):
        return UnreachableError("the TLS handshake failed; does it speak plain http?")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return UnreachableError("its host name does not resolve")
    why = os.strerror(error.errno).lower() if error.errno else "no address answered"
    if error.errno in OWN_SHORTAGES:
        return BackendError(f"the gate cannot open a connection: {why}")
    return UnreachableError(f"cannot connect: {why}")

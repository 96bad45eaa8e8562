"""The connection to Valkey or Redis."""

import asyncio
from collections.abc import Awaitable, Mapping
from importlib.resources import files

import msgspec
from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvgate.limits.messages import Report, StoreError, Totals
from kvgate.limits.settings import LimitSettings

LEASE_S = 10.0
"""How long a gate keeps its places without renewing them."""
TIMEOUT_S = 0.25
"""Requests wait for an exchange, so a store that is slower than this counts as down."""
_CONNECT_TIMEOUT_S = 2.0
_TICK_S = 0.05
_KEY_PREFIX = "kvgate:limits:"
_SCRIPT = files("kvgate.limits").joinpath("exchange.lua").read_text()
_REFUSALS = {
    exceptions.AuthenticationError: "it wants another user or password",
    exceptions.NoPermissionError: f"its user may not run scripts on the keys {_KEY_PREFIX}*",
    exceptions.ReadOnlyError: "it is a read-only replica",
    exceptions.OutOfMemoryError: "it is out of memory",
    exceptions.BusyLoadingError: "it is loading its data",
    TimeoutError: "it does not answer in time",
}


class Store:
    def __init__(self, settings: LimitSettings, gate: str = "") -> None:
        """`gate` is the name under which its places are kept."""
        assert settings.store is not None
        self.name = settings.store_name
        self._gate = gate
        # An exchange that failed may have been counted, so it is never sent again.
        self._client = Redis.from_url(settings.store, protocol=2, retry=Retry(NoBackoff(), 0))
        self._script = self._client.register_script(_SCRIPT)

    async def connect(self) -> None:
        """Raises `StoreError` unless the store is fit for use."""
        await self.exchange({}, _CONNECT_TIMEOUT_S)

    async def exchange(self, reports: Mapping[str, Report], timeout_s: float | None = None) -> list[Totals]:
        """By tenant, and in their order. Raises `StoreError`."""
        sent = reports or {"": Report()}  # With nothing to say, it still learns whether the store can write.
        keys = [_KEY_PREFIX + tenant for tenant in sent]
        arguments = self._gate, int(LEASE_S * 1000), msgspec.json.encode([*sent.values()])
        try:
            reply = await _in_time(self._script(keys, arguments), timeout_s or TIMEOUT_S)
            return msgspec.json.decode(reply, type=list[Totals])[: len(reports)]
        except Exception as error:  # Whatever is at that address, the requests must go on.
            raise StoreError(_cause(error)) from None

    async def aclose(self) -> None:
        await self._client.aclose()


async def _in_time(reply: Awaitable[bytes], timeout_s: float) -> bytes:
    """Waits in ticks, so that a stall of the gate's own counts as one, and is not held against the store."""
    task = asyncio.ensure_future(reply)
    try:
        for _ in range(round(timeout_s / _TICK_S)):
            await asyncio.wait([task], timeout=_TICK_S)
            if task.done():
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()


def _cause(error: Exception) -> str:
    """Never the server's own words, which can quote the command that carried the password."""
    for kind, cause in _REFUSALS.items():
        if isinstance(error, kind):
            return cause
    if isinstance(error, exceptions.ConnectionError):
        reason = error.__context__.strerror if isinstance(error.__context__, OSError) else None
        return f"the connection failed ({reason})" if reason else "the connection failed"
    return f"it does not answer as a single Valkey or Redis does ({type(error).__name__})"

"""The connections to the backends, on which requests are sent for clients."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvgate.backends.backend import Fault
from kvgate.coordinator.desk import Desk
from kvgate.protocol.refusals import no_backend, out_of_descriptors
from kvgate.transport.errors import NotSent, OutOfSockets, Silent, UpstreamError
from kvgate.transport.reply import Reply
from kvgate.transport.settings import Timeouts
from kvgate.transport.upstream import Upstream
from kvgate.worker.context import RequestContext
from kvgate.worker.counting import count_on_any
from kvgate.worker.errors import bad_gateway
from kvgate.worker.fleet import WorkerBackend, WorkerFleet

_FETCH_TIMEOUT_S = 60.0
_MAX_FETCH_BYTES = 64 << 20


class _Target(NamedTuple):
    backend: str
    rank: int | None


class Connections:
    def __init__(self, desk: Desk, fleet: WorkerFleet, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        self._desk = desk
        self._fleet = fleet
        self._current: dict[_Target, tuple[SSLContext | None, Upstream]] = {}
        self._upstreams: WeakKeyDictionary[Upstream, _Target] = WeakKeyDictionary()
        """Also those that are no longer current. They finish their exchanges, and then go by themselves."""

    def configure(self, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        for upstream in self._upstreams:
            upstream.timeouts = timeouts

    def follow_fleet(self) -> None:
        for target in [each for each in self._current if each.backend not in self._fleet.backends]:
            del self._current[target]

    async def send(
        self,
        context: RequestContext,
        backend: WorkerBackend,
        rank: int | None,
        method: str,
        target: str,
        body: bytes = b"",
    ) -> Reply:
        """Send on the client's behalf. A backend that cannot be reached is reported to the fleet."""
        upstream = self._upstream(backend, rank)
        try:
            return await upstream.send(method, target, context.headers_for(backend, rank), body)
        except OutOfSockets:
            raise out_of_descriptors() from None
        except NotSent:
            backend.report(Fault.REFUSED)
            raise

    @asynccontextmanager
    async def send_to_any(
        self,
        context: RequestContext,
        backends: Sequence[WorkerBackend],
        method: str,
        target: str,
        body: bytes = b"",
    ) -> AsyncIterator[Reply]:
        """Send unscheduled work to the first backend that takes it, trying those that are up first."""
        for backend in _best_first(backends):
            self._desk.pass_to(context.ticket, backend.name)
            backend.open_requests += 1
            try:
                try:
                    reply = await self.send(context, backend, None, method, target, body)
                except NotSent:
                    continue
                with reply:
                    yield reply
                return
            finally:
                backend.open_requests -= 1
        raise no_backend()

    async def fetch(self, context: RequestContext, backend: WorkerBackend, target: str) -> tuple[int, bytes]:
        """The status and body of a GET, for the gate's own use."""
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT_S):
                with await self.send(context, backend, None, "GET", target) as reply:
                    return reply.status, await reply.read(_MAX_FETCH_BYTES)
        except TimeoutError:
            raise bad_gateway(Silent(f"the backend gave no reply in {_FETCH_TIMEOUT_S:g} s")) from None
        except UpstreamError as error:
            raise bad_gateway(error) from None

    async def tokenize(self, context: RequestContext, body: bytes) -> tuple[int, bytes]:
        """One that is down may never answer, and the wait would outlast the request's deadline."""
        up = [backend for backend in self._fleet.serving(context.model.name) if backend.up]
        return await count_on_any(context, _best_first(up), body)

    def in_flight(self) -> int:
        return sum(backend.open_requests for backend in self._fleet.backends.values())

    def abort(self, why: str, backend: str | None = None, rank: int | None = None) -> None:
        """End all that is in flight with an error: everywhere, on one backend, or on one of its ranks."""
        for upstream, target in self._upstreams.items():
            if backend in (None, target.backend) and rank in (None, target.rank):
                upstream.abort_all(why)

    def close(self) -> None:
        for upstream in self._upstreams:
            upstream.close()

    def _upstream(self, backend: WorkerBackend, rank: int | None) -> Upstream:
        """A reload reads the CA file again, and what follows is verified by that."""
        target = _Target(backend.name, rank)
        tls, upstream = self._current.get(target, (None, None))
        if upstream is None or tls is not backend.ssl:
            upstream = Upstream(backend.name, self.timeouts, backend.ssl)
            self._current[target], self._upstreams[upstream] = (backend.ssl, upstream), target
        return upstream


def _best_first(backends: Sequence[WorkerBackend]) -> list[WorkerBackend]:
    return sorted(
        backends, key=lambda backend: (not backend.up, backend.view.is_silent, backend.open_requests)
    )

"""Breaks a stream's silence, wherever its request is waiting, so that no client or balancer gives it up.

The first keep-alive may have to open the stream, after which no other status can be sent. So the engine is
first asked for any fault in the request, and the scheduler for its promise to serve it.
"""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Self

from kvgate.routes.keep_alives import Silence
from kvgate.transport.errors import ClientGone
from kvgate.worker.context import RequestContext
from kvgate.worker.dry_run import DRY_RUN_TIMEOUT_S
from kvgate.worker.submission import Submission
from kvgate.worker.waiting import WaitingRoom

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx would sit on the keep-alives.
}


class KeepAlive:
    """Lasts for its `async with` block. Most streams end before it has cost them more than a timer."""

    __slots__ = ("_context", "_interval_s", "_room", "_task", "_timer", "choice", "submission")
    submission: Submission
    """The request's, or that of its first part."""

    def __init__(self, context: RequestContext, room: WaitingRoom, interval_s: float) -> None:
        self.choice = 0
        """The choice that its events belong to."""
        self._context = context
        self._room = room
        self._interval_s = interval_s
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self._context.parsed.streamed and not self._room.observing:
            check_in_s = self._left_s() - min(DRY_RUN_TIMEOUT_S, self._interval_s / 2)
            self._timer = asyncio.get_running_loop().call_later(max(check_in_s, 0), self._begin)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._task is not None:
            self._task.cancel()
            with suppress(ClientGone):
                await asyncio.wait([self._task])
                if not self._task.cancelled():
                    self._task.result()

    def _left_s(self) -> float:
        return max(self._context.arrived_s, self._context.relay.last_data_s) + self._interval_s - monotonic()

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DRY_RUN_TIMEOUT_S):
                await self._room.look_for_fault(self._context, self.submission, trusts_its_kind=False)
        while True:
            if (left_s := self._left_s()) <= 0:
                await self._send()
                left_s = self._interval_s
            await asyncio.sleep(left_s)

    async def _send(self) -> None:
        context, relay = self._context, self._context.relay
        if not relay.started:
            await self.submission.note_wait()
        if await self.submission.promise() and not relay.started:
            await relay.open(_STREAM_HEADERS | context.own_headers())
            context.record.status = context.record.status or 200
        model, request_id = context.model.name, context.record.request_id
        is_sent = self.submission.is_started
        silence = Silence(context.parsed, model, request_id, relay.opening, is_sent, self.choice)
        relay.insert(context.route.keep_alive(silence))

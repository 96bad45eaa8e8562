"""Runs the parts of a split request, and carries their replies to the client as one."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

from aiohttp import web
from multidict import CIMultiDict

from kvgate.backends.adapter import DRY_RUN_MARK
from kvgate.routes.split import Split
from kvgate.routes.usage import TAIL_BYTES
from kvgate.transport.errors import Broken, EngineFull, Rejected
from kvgate.transport.headers import for_client
from kvgate.transport.progress import Progress
from kvgate.transport.relay import Edit, Relay, ends_for_full_queue, raise_if_full, require_stream
from kvgate.transport.reply import Reply
from kvgate_policies.request import Outcome

_MAX_MERGED_BYTES = 1 << 30


async def two_at_a_time(
    parts: int, run_part: Callable[[int], Awaitable[Outcome]], admitted: asyncio.Event
) -> Outcome:
    """A part takes half a pool, so two keep it full. The first to fail ends the other.

    No other part is queued until the first has been `admitted`, so that a refusal wastes no work.
    """
    indices = iter(range(parts))

    async def lane(*, leads: bool) -> Outcome:
        if not leads:
            await admitted.wait()
        for index in indices:
            if (outcome := await run_part(index)) is not Outcome.COMPLETED:
                return outcome
        return Outcome.COMPLETED

    lanes = [asyncio.create_task(lane(leads=leads)) for leads in (True, False)]
    try:
        for ended in asyncio.as_completed(lanes):
            if (outcome := await ended) is not Outcome.COMPLETED:
                return outcome
        return Outcome.COMPLETED
    finally:
        for task in lanes:
            task.cancel()
        await asyncio.gather(*lanes, return_exceptions=True)


class MergedRelay:
    """Gives the client's `Relay` one reply, made of those that each `PartRelay` brings."""

    def __init__(self, client: Relay, split: Split) -> None:
        self._client = client
        self._split = split
        self._merger = split.stream()
        self._bodies = [b""] * len(split.runs)
        self._headers: CIMultiDict[str] = CIMultiDict()
        self._error: Rejected | None = None
        self._parts_named = 0

    def name_part(self, headers: CIMultiDict[str]) -> None:
        """Older vLLM makes its own ids of this header, and fails a request whose id is already running."""
        if headers.get("x-data-parallel-rank") == str(DRY_RUN_MARK):
            return  # The reply's id is made of the first name, so a dry run must not use that up.
        if self._parts_named and (request_id := headers.get("x-request-id")):
            headers["x-request-id"] = f"{request_id}-part{self._parts_named}"
        self._parts_named += 1

    async def take_events(self, part: int, events: bytes) -> None:
        await self._client.send(self._merger.feed(part, events))

    async def take_head(self, reply: Reply, extra_headers: Mapping[str, str]) -> None:
        if self._client.started:
            await require_stream(reply)
            return
        self._headers = for_client(reply.headers)
        self._headers.popall("Content-Length", None)
        self._headers.update(extra_headers)
        if reply.status == 200 and reply.is_event_stream:
            await self._client.open(self._headers)

    def take_body(self, part: int, status: int, body: bytes) -> None:
        if status == 200:
            self._bodies[part] = body
            if sum(map(len, self._bodies)) > _MAX_MERGED_BYTES:
                raise Broken(f"the backend's replies come to more than {_MAX_MERGED_BYTES} bytes")
        elif self._error is None:  # The engine's objection to a part stands for the whole.
            self._error = Rejected(status, body)

    async def finish(self) -> web.StreamResponse:
        error = self._error
        if not self._client.started:
            status, body = (
                (error.status, error.body) if error else (200, await self._split.merge(self._bodies))
            )
            return await self._client.finish(web.Response(status=status, headers=self._headers, body=body))
        if error is not None:
            raise error
        await self._client.send(self._merger.finish())
        return await self._client.finish()


class PartRelay:
    def __init__(self, merged: MergedRelay, part: int) -> None:
        self.tail = b""
        """The end of the part's reply, as the engine sent it."""
        self._merged = merged
        self._part = part

    async def carry(
        self,
        reply: Reply,
        extra_headers: Mapping[str, str],
        progress: Progress,
        edit: Edit | None = None,
        *,
        may_resend: bool = False,
    ) -> None:
        if may_resend:
            await raise_if_full(reply)
        await self._merged.take_head(reply, extra_headers)
        if reply.status != 200 or not reply.is_event_stream:
            self.tail = await reply.read()
            self._merged.take_body(self._part, reply.status, self.tail)
            return
        async for events in reply.read_events():
            if may_resend and progress.first_token_s is None and ends_for_full_queue(events):
                raise EngineFull
            self.tail = self.tail[-TAIL_BYTES:] + events
            progress.note(events, monotonic())
            await self._merged.take_events(self._part, edit(events) if edit else events)

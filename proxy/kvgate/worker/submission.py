"""A request's stay with the scheduler, as a `with` block in which its handler awaits each step.

A step is left here until it is asked for. So one that is immediate costs no future, and a grant that
reaches a handler just as it is cancelled is still given back when the block ends.
"""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Self

from kvgate.coordinator.counters import Counters
from kvgate.coordinator.desk import Desk
from kvgate.coordinator.messages import Notice, Send, Slice
from kvgate.transport.progress import Progress
from kvgate.worker.context import RequestContext
from kvgate.worker.fleet import WorkerBackend
from kvgate_policies.decisions import Refusal
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.request import Outcome, Request, Usage


class Objection(NamedTuple):
    """A dry run has shown that this backend would reject the request."""

    backend: WorkerBackend


Step = Send | Slice | Refusal | Objection


class Submissions:
    """A worker's open submissions."""

    def __init__(self, desk: Desk, counters: Counters) -> None:
        self.desk = desk
        self.by_serial: dict[int, Submission] = {}
        self.serials = count()
        self._counters = counters
        self._slots: dict[int, int] = {}
        """Of the streams' counters, by serial."""

    def notify(self, serial: int, notice: Notice) -> None:
        if submission := self.by_serial.get(serial):  # It may have ended while this was on its way.
            submission.receive(notice)

    def begin_stream(self, serial: int, progress: Progress) -> None:
        slot = self._slots[serial] = self._counters.take()
        progress.counter = self._counters[slot]
        self.desk.first_token(serial, slot)

    def end_exchange(self, submission: "Submission", progress: Progress, *, was_accepted: bool) -> None:
        self.desk.exchange_ended(submission.serial, submission.outcome, progress.counter[0], was_accepted)
        if (slot := self._slots.pop(submission.serial, None)) is not None:
            self._counters.give_back(slot)


class Submission:
    __slots__ = (
        "_context",
        "_heard",
        "_missed_probes",
        "_on_start",
        "_outlives",
        "_request",
        "_step",
        "_submissions",
        "body",
        "cached_tokens",
        "committed",
        "is_acknowledged",
        "is_started",
        "is_turned_away",
        "outcome",
        "serial",
        "sliced_tokens",
        "usage",
        "was_admitted",
    )

    def __init__(
        self,
        submissions: Submissions,
        context: RequestContext,
        request: Request,
        body: bytes,
        on_start: Callable[[], None] | None = None,
    ) -> None:
        self.serial = next(submissions.serials)
        self.body = body
        self.committed = request.committed
        self.outcome = Outcome.CANCELLED
        """What the scheduler is told at the end, with `usage`."""
        self.usage: Usage | None = None
        self.is_acknowledged = self.was_admitted = self.is_started = False
        self.cached_tokens = 0
        """By the scheduler's belief."""
        self.sliced_tokens = 0
        """What its own slices have put in the prefix cache."""
        self._submissions, self._context, self._request = submissions, context, request
        self._on_start = on_start
        self._missed_probes: dict[EndpointId, tuple[int, int]] = {}
        self.is_turned_away = False
        self._step: Step | None = None
        self._heard: asyncio.Future[None] | None = None
        self._outlives: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        context = self._context
        self._submissions.by_serial[self.serial] = self
        self._submissions.desk.submit(
            context.ticket, self.serial, self._request, context.fingerprint, context.relay.started
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._outlives is None:
            self._finish()
        else:
            self._outlives.add_done_callback(lambda _: self._finish())

    @property
    def is_waiting(self) -> bool:
        return not (self.is_started or self.is_turned_away)

    def hold_until(self, done: asyncio.Future[None]) -> None:
        """Outlast the `with` block, for work that the engine goes on with after its reply."""
        self._outlives = done

    async def promise(self) -> bool:
        """Whether its stream may be opened. If not, its next step is a refusal or an objection."""
        if self.is_waiting:
            await self._submissions.desk.promise(self.serial)
        return not self.is_turned_away

    async def note_wait(self) -> None:
        """Bring the record up to date with a wait that goes on."""
        if not self.committed:
            self._context.record.waits_s = await self._submissions.desk.waits_s(self.serial)

    def withdraw(self, objection: Objection) -> None:
        self._submissions.desk.finish(self.serial, Outcome.CANCELLED, None, self.was_admitted)
        self._take(objection)

    async def retry(self) -> bool:
        """Queue it again, as no engine has begun it. False if it has been tried too often."""
        self.is_started = False
        return await self._submissions.desk.retry(self.serial, self._context.relay.started)

    def note_probe(self, probe: Slice, hit_tokens: int | None) -> None:
        """One that misses leaves a prefix there, which is no more the client's hit than a slice's is."""
        if hit_tokens is not None and hit_tokens < probe.end_token - 1:
            self._missed_probes[probe.endpoint] = probe.end_token, hit_tokens

    def settle_on(self, endpoint: EndpointId) -> None:
        if missed := self._missed_probes.pop(endpoint, None):
            self.sliced_tokens, self._context.record.counted_cached_tokens = missed

    def own_hit(self, hit_tokens: int) -> int:
        """The cache hit of a slice or of the request itself, less what its own slices put there."""
        if not self.sliced_tokens:
            return hit_tokens
        # vLLM tells a response's hit even if it is not set to tell that of a slice.
        counted = self._context.record.counted_cached_tokens
        before = self.cached_tokens if counted is None else counted
        beyond = hit_tokens - self.sliced_tokens
        # No hit covers a prompt's last token, so that of the slice before is still to be counted.
        return min(before + beyond + 1 if beyond > 0 else before, hit_tokens)

    def note_cached(self, hit_tokens: int | None) -> None:
        if hit_tokens is not None:
            record = self._context.record
            other_parts = (record.counted_cached_tokens or 0) if self._context.merged else 0
            record.counted_cached_tokens = other_parts + self.own_hit(hit_tokens)

    async def next_step(self) -> Step:
        while self._step is None:
            await self.until_heard()
        step, self._step = self._step, None
        return step

    def until_heard(self) -> asyncio.Future[None]:
        self._heard = asyncio.get_running_loop().create_future()
        return self._heard

    def receive(self, notice: Notice) -> None:
        if self.is_turned_away:
            return
        record = self._context.record
        self.is_acknowledged, self.cached_tokens = True, notice.cached_tokens
        record.would = record.would or notice.would
        if not self.committed:
            record.waits_s = notice.waits_s
        self._take(notice.step)

    def _take(self, step: Step | None) -> None:
        self._step = step
        self.is_turned_away = isinstance(step, Refusal | Objection)
        self.was_admitted |= isinstance(step, Send) or (isinstance(step, Slice) and not step.is_probe)
        self.is_started = isinstance(step, Send)
        if self._on_start is not None and self.is_started:
            self._on_start()
        if self._heard is not None and not self._heard.done():
            self._heard.set_result(None)

    def _finish(self) -> None:
        del self._submissions.by_serial[self.serial]
        self._submissions.desk.finish(self.serial, self.outcome, self.usage, self.was_admitted)
        self._context.record.sliced_tokens += self.sliced_tokens
        if self.usage is not None:
            self._context.note_usage(self.usage)

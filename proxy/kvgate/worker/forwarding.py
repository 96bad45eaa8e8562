"""The second half of a request's life: it waits (`waiting`), is relayed (`exchange`), and is released.

A request is submitted to the scheduler when the `with` block of its `Submission` begins, and released
when the block ends, however that comes about.
"""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from kvgate.coordinator.messages import Send
from kvgate.protocol.errors import GateError
from kvgate.protocol.refusals import SHUTTING_DOWN, cut_by_shutdown, no_backend
from kvgate.routes.split import Split, cost_of_part
from kvgate.tokenize.estimator import Estimator
from kvgate.transport.errors import EngineFull, NotSent
from kvgate.transport.relay import Relay
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate.worker.exchange import Exchanges, keep_until_done
from kvgate.worker.fleet import WorkerBackend, WorkerFleet
from kvgate.worker.keep_alive import KeepAlive
from kvgate.worker.parts import MergedRelay, PartRelay, two_at_a_time
from kvgate.worker.stored import StoredResponses
from kvgate.worker.submission import Submission, Submissions
from kvgate.worker.waiting import WaitingRoom
from kvgate_policies.cost import Cost
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.request import Outcome, Request

_MAX_LATE_COUNTS = 4
_QUICK_LIST_PROMPTS = 1024


class Forwarder:
    def __init__(
        self,
        submissions: Submissions,
        fleet: WorkerFleet,
        connections: Connections,
        estimator: Estimator,
        stored: StoredResponses,
    ) -> None:
        self.waiting_room = WaitingRoom(submissions.desk, fleet, connections, estimator)
        self.exchanges = Exchanges(submissions, connections, estimator, stored)
        self._submissions = submissions
        self._desk = submissions.desk
        self._fleet = fleet
        self._connections = connections
        self._late_counts: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        tasks = self._late_counts | self.exchanges.background_responses
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def forward(self, context: RequestContext, request: Request) -> web.StreamResponse:
        """Send a request whole, or in parts if it is a list that is too big to run at once."""
        if context.parsed.listing and len(runs := await self._partition(request)) > 1:
            return await self._forward_in_parts(context, request.cost, runs)
        async with self._keep_alive(context) as keep_alive:
            with Submission(self._submissions, context, request, context.body) as submission:
                keep_alive.submission = submission
                await self._run(context, submission, context.relay)
        return await context.relay.finish()

    async def can_start_uncounted(self, request: Request) -> bool:
        """Whether there is so much room that the upper bound of its cost will do for a start."""
        if request.has_tool_results:  # An agent's turn, whose session only its hashes can tell.
            return False
        may_be_held_back = request.cost.prompt_logprobs is not None or self._fleet.has_quarantine
        return not may_be_held_back and await self._desk.accepts_bound(request)

    async def forward_while_counting(
        self, context: RequestContext, request: Request, count: Callable[[], Awaitable[Cost]]
    ) -> web.StreamResponse:
        """Start at the upper bound, and give the scheduler the exact cost when it is known."""

        async def update_cost(serial: int) -> None:
            self._desk.update_cost(serial, context.effective_cost(await count()))

        async with self._keep_alive(context) as keep_alive:
            with Submission(self._submissions, context, request, context.body) as submission:
                keep_alive.submission, counting = (
                    submission,
                    asyncio.create_task(update_cost(submission.serial)),
                )
                try:
                    await self._run(context, submission, context.relay)
                finally:
                    # A few counts outlast quick replies, as they are also what checks the local tokenizer.
                    if submission.outcome is Outcome.COMPLETED and len(self._late_counts) < _MAX_LATE_COUNTS:
                        keep_until_done(counting, self._late_counts)
                    else:
                        counting.cancel()
        return await context.relay.finish()

    async def _partition(self, request: Request) -> list[range]:
        runs = await self._desk.partition(request)
        if len(request.cost.prompts) > _QUICK_LIST_PROMPTS:
            await asyncio.sleep(0)  # Submitting it walks the list again, so the streams get a turn first.
        return runs

    async def _forward_in_parts(
        self, context: RequestContext, cost: Cost, runs: list[range]
    ) -> web.StreamResponse:
        assert context.parsed.listing is not None
        assert context.route.merge is not None
        split = await Split.make(context.parsed.listing, context.route.merge, context.body, runs)
        merged = context.merged = MergedRelay(context.relay, split)
        admitted, keep_alive = asyncio.Event(), self._keep_alive(context)
        keep_alive.choice = split.offsets[-1]

        async def run_part(part: int) -> Outcome:
            body = split.bodies[part]
            request = context.scheduler_request(cost_of_part(cost, runs[part]), body, committed=part > 0)
            with Submission(self._submissions, context, request, body, admitted.set) as submission:
                if part == 0:
                    keep_alive.submission = submission
                await self._run(context, submission, PartRelay(merged, part))
            return submission.outcome

        context.record.parts = len(runs)
        try:
            async with keep_alive:
                context.record.outcome = await two_at_a_time(len(runs), run_part, admitted)
        except GateError as error:
            if error.code == SHUTTING_DOWN.reason and admitted.is_set():
                raise cut_by_shutdown() from None
            raise
        return await merged.finish()

    def _keep_alive(self, context: RequestContext) -> KeepAlive:
        interval_s = min(self._connections.timeouts.keep_alive_s, self._fleet.keep_alive_s)
        return KeepAlive(context, self.waiting_room, interval_s)

    async def _run(self, context: RequestContext, submission: Submission, relay: Relay | PartRelay) -> None:
        """Wait, then relay. Only what an engine never began is sent again."""
        try:
            if not submission.is_acknowledged:
                await submission.until_heard()
            await self.waiting_room.look_for_fault(context, submission)
            while isinstance(step := await self.waiting_room.wait(context, submission), Send):
                if await self._try_to_relay(context, submission, step.endpoint, relay):
                    return
            await self._relay_rejection(context, submission, step.backend, relay)
        finally:
            context.record.outcome = submission.outcome

    async def _try_to_relay(
        self, context: RequestContext, submission: Submission, endpoint: EndpointId, relay: Relay | PartRelay
    ) -> bool:
        """False if it has been queued again."""
        # An engine that turns away a disaggregated request has its other half's blocks freed.
        may_resend = not (self.waiting_room.observing or context.parsed.transfers_kv)
        backend = self._fleet.backends.get(endpoint.backend)
        try:
            if backend is None:
                raise NotSent("the backend has been removed")
            await self.exchanges.run(
                context, submission, backend, endpoint.engine, relay, may_resend=may_resend
            )
            return True
        except EngineFull:
            has_time = await self._desk.wait_for_vacancy(submission.serial, endpoint.backend)
            if has_time and await submission.retry():
                return False
            raise
        except NotSent:
            if await submission.retry():
                return False
            submission.outcome = Outcome.FAILED
            raise

    async def _relay_rejection(
        self,
        context: RequestContext,
        submission: Submission,
        backend: WorkerBackend,
        relay: Relay | PartRelay,
    ) -> None:
        relaying = self.exchanges.run(context, submission, backend, None, relay)
        try:
            await self.waiting_room.dry_runs.confirm(backend, relaying)
        except NotSent:
            raise no_backend() from None

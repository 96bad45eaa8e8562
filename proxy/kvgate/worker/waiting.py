"""What a request does between its submission and its start: a dry run, a wait, and its slices."""

from functools import partial
from time import monotonic

from kvgate.coordinator.desk import Desk
from kvgate.coordinator.messages import Send, Slice
from kvgate.protocol.errors import GateError
from kvgate.routes.usage import find_counts
from kvgate.tokenize.estimator import Estimator
from kvgate.transport.errors import Broken, UpstreamError
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate.worker.deadline import within_lease
from kvgate.worker.dry_run import DryRuns
from kvgate.worker.exchange import report_error
from kvgate.worker.fleet import WorkerFleet
from kvgate.worker.submission import Objection, Step, Submission
from kvgate_policies.decisions import Refusal
from kvgate_policies.request import Outcome


class WaitingRoom:
    def __init__(
        self, desk: Desk, fleet: WorkerFleet, connections: Connections, estimator: Estimator
    ) -> None:
        self.observing = False
        """Under the `observe` policy, no request is held up by a dry run."""
        self.dry_runs = DryRuns(fleet, connections)
        self._desk = desk
        self._fleet = fleet
        self._connections = connections
        self._estimator = estimator

    async def look_for_fault(
        self, context: RequestContext, submission: Submission, *, trusts_its_kind: bool = True
    ) -> None:
        """One that has started, and whole, gets the engine's verdict as soon without a dry run."""
        if not submission.is_waiting or submission.committed or self.observing:
            return
        backend = await self.dry_runs.objector(context, submission.body, trusts_its_kind=trusts_its_kind)
        if backend is not None and submission.is_waiting:
            submission.withdraw(Objection(backend))

    async def wait(self, context: RequestContext, submission: Submission) -> Send | Objection:
        """Send its slices as they are decided. A refusal is raised."""
        while isinstance(step := await self._next_step(context, submission), Slice):
            await self._send_slice(context, submission, step)
        if isinstance(step, Refusal):
            raise GateError.from_refusal(step)
        if isinstance(step, Send):
            context.record.pool = step.endpoint
            submission.settle_on(step.endpoint)
            if not submission.committed:
                context.record.sent_s = monotonic() - context.arrived_s
            context.parsed.token_ids = None  # No slice is left to need them.
        return step

    async def _next_step(self, context: RequestContext, submission: Submission) -> Step:
        try:
            return await within_lease(context, submission.next_step())
        except GateError:
            await submission.note_wait()
            raise

    async def _send_slice(self, context: RequestContext, submission: Submission, step: Slice) -> None:
        """Put a prefix of the prompt in the engine's cache. A failure only means that the rest goes whole."""
        if (parsed := context.parsed).token_ids is None:
            tokenize = partial(self._connections.tokenize, context)
            parsed.token_ids = await self._estimator.recount(
                context.route, context.body, context.model, tokenize
            )
        outcome = Outcome.CANCELLED  # Not COMPLETED, which would clear the whole request of suspicion.
        if (backend := self._fleet.backends.get(step.endpoint.backend)) is None or parsed.token_ids is None:
            self._desk.slice_ended(submission.serial, outcome, False, None)
            return
        if not step.is_probe:
            context.record.slices += 1
            submission.settle_on(step.endpoint)
        if step.is_probe and backend.facts and backend.facts.probes_by_responses:
            path, body = "/v1/responses", parsed.probe_body(step.end_token)
        else:
            path, body = "/v1/completions", parsed.chunk_body(step.end_token)
        ok, hit_tokens = False, None
        backend.open_requests += 1
        try:
            sending = self._connections.send(context, backend, step.endpoint.engine, "POST", path, body)
            with await sending as reply:
                counts = find_counts(answer := await reply.read())
            ok = reply.status == 200
            hit_tokens = counts.cached_tokens if counts else None
            if step.is_probe:
                submission.note_probe(step, hit_tokens)
            elif counts:
                submission.note_cached(hit_tokens)
                submission.sliced_tokens = step.end_token
            if reply.status >= 500:
                outcome = report_error(backend, reply.status, answer)
        except Broken:
            outcome = report_error(backend, None)
        except (UpstreamError, GateError):
            pass
        finally:
            backend.open_requests -= 1
        self._desk.slice_ended(submission.serial, outcome, ok, hit_tokens)

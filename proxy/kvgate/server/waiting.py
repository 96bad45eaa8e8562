"""What a request does between its submission and its start: a dry run, a wait, and its slices."""

from functools import partial

from kvgate.backends.fleet import Fleet
from kvgate.protocol.errors import GateError
from kvgate.routes.usage import find_counts
from kvgate.server.connections import Connections
from kvgate.server.context import RequestContext
from kvgate.server.deadline import within_lease
from kvgate.server.dry_run import DryRuns
from kvgate.server.exchange import report_error
from kvgate.server.submission import Objection, Submission
from kvgate.tokenize.estimator import Estimator
from kvgate.transport.errors import Broken, UpstreamError
from kvgate_policies.decisions import Refuse, SendChunk, Start
from kvgate_policies.driver import Driver
from kvgate_policies.request import Outcome, Request


class WaitingRoom:
    def __init__(self, driver: Driver, fleet: Fleet, connections: Connections, estimator: Estimator) -> None:
        self.observing = False
        """Under the `observe` policy, a request that is suspected of a crash is sent all the same."""
        self.dry_runs = DryRuns(fleet, connections)
        self._driver = driver
        self._fleet = fleet
        self._connections = connections
        self._estimator = estimator

    async def look_for_fault(
        self, context: RequestContext, submission: Submission, *, trusts_its_kind: bool = True
    ) -> None:
        """One that has started, and whole, gets the engine's verdict as soon without a dry run."""
        if submission.is_started or submission.request.committed or self.observing:
            return
        backend = await self.dry_runs.objector(context, submission.body, trusts_its_kind=trusts_its_kind)
        if backend is not None and not submission.is_started:
            submission.withdraw(Objection(backend))

    async def wait(self, context: RequestContext, submission: Submission) -> Start | Objection:
        """Send its slices as they are decided. A refusal is raised."""
        request = submission.request
        try:
            while True:
                # Before the wait and after it: an engine may have died of this request's twin meanwhile.
                self._check_quarantine(context, request)
                decision = await within_lease(context, submission.next_decision())
                if isinstance(decision, Refuse):
                    raise GateError.from_refusal(decision.refusal)
                self._check_quarantine(context, request)
                if isinstance(decision, Objection):
                    return decision
                if isinstance(decision, Start):
                    context.note_start(decision)
                    context.parsed.token_ids = None  # No slice is left to need them.
                    return decision
                await self._send_slice(context, submission, decision)
        finally:
            context.note_wait(submission)

    def _check_quarantine(self, context: RequestContext, request: Request) -> None:
        if (refusal := self._fleet.held_back(request, context.fingerprint)) is not None:
            if not self.observing:
                raise GateError.from_refusal(refusal)
            context.record.would = refusal.reason

    async def _send_slice(self, context: RequestContext, submission: Submission, chunk: SendChunk) -> None:
        """Put a prefix of the prompt in the engine's cache. A failure only means that the rest goes whole."""
        if (parsed := context.parsed).token_ids is None:
            tokenize = partial(self._connections.tokenize, context)
            parsed.token_ids = await self._estimator.recount(
                context.route, context.body, context.model, tokenize
            )
        if (backend := self._fleet.backends.get(chunk.endpoint.backend)) is None or parsed.token_ids is None:
            return self._driver.chunk_ended(submission.request, ok=False)
        context.record.slices += 1
        if chunk.is_probe and backend.facts and backend.facts.probes_by_responses:
            path, body = "/v1/responses", parsed.probe_body(chunk.end_token)
        else:
            path, body = "/v1/completions", parsed.chunk_body(chunk.end_token)
        outcome = Outcome.CANCELLED  # Not COMPLETED, which would clear the whole request of suspicion.
        backend.sent(submission.request, context.fingerprint)
        try:
            sending = self._connections.send(context, backend, chunk.endpoint.engine, "POST", path, body)
            with await sending as reply:
                counts = find_counts(answer := await reply.read())
            if counts:
                context.note_cached(submission, counts.cached_tokens)
                submission.chunked_tokens = chunk.end_token
            if reply.status >= 500:
                outcome = report_error(backend, reply.status, answer)
            self._driver.chunk_ended(
                submission.request, ok=reply.status == 200, cached_tokens=counts and counts.cached_tokens
            )
        except (UpstreamError, GateError) as error:
            if isinstance(error, Broken):
                outcome = report_error(backend, None)
            self._driver.chunk_ended(submission.request, ok=False)
        finally:
            backend.ended(submission.request, outcome)

"""A started request's exchange with its engine: send it, relay the reply, and read what it used."""

import asyncio
from functools import partial
from time import monotonic

from cachetools import LRUCache

from kvgate.backends.backend import Fault
from kvgate.backends.settings import EngineKind
from kvgate.protocol.refusals import cut_by_shutdown
from kvgate.routes import own_usage
from kvgate.routes.hidden_usage import Fingerprint, UsageHider
from kvgate.routes.loose import with_fields
from kvgate.routes.usage import says_queue_is_full, status_in_stream
from kvgate.tokenize.estimator import Estimator
from kvgate.transport.errors import Broken, ClientGone, EngineFull, Rejected
from kvgate.transport.progress import Progress
from kvgate.transport.relay import Edit, Relay
from kvgate.transport.reply import Reply
from kvgate.worker.connections import Connections
from kvgate.worker.context import RequestContext
from kvgate.worker.fleet import WorkerBackend
from kvgate.worker.parts import PartRelay
from kvgate.worker.stored import StoredResponses
from kvgate.worker.submission import Submission, Submissions
from kvgate_policies.admission.scratch import is_current_vllm
from kvgate_policies.request import Outcome

_MAX_FINGERPRINTS = 4096


class Exchanges:
    def __init__(
        self,
        submissions: Submissions,
        connections: Connections,
        estimator: Estimator,
        stored: StoredResponses,
    ) -> None:
        self.stopped = False
        """The time to drain is over, so a broken exchange is the gate's own doing."""
        self.background_responses: set[asyncio.Task[None]] = set()
        self._submissions = submissions
        self._connections = connections
        self._estimator = estimator
        self._stored = stored
        self._fingerprints: LRUCache[tuple[str, int], Fingerprint] = LRUCache(_MAX_FINGERPRINTS)

    async def run(
        self,
        context: RequestContext,
        submission: Submission,
        backend: WorkerBackend,
        rank: int | None,
        relay: Relay | PartRelay,
        *,
        may_resend: bool = False,
    ) -> Outcome:
        progress = Progress(context.route.dialect, partial(self._submissions.begin_stream, submission.serial))
        hider = self._usage_hider(context, backend)
        body = self._body_for(context, submission, asks_for_usage=hider is not None)
        is_accepted = False
        backend.open_requests += 1
        try:
            with await self._connections.send(context, backend, rank, "POST", context.target, body) as reply:
                context.record.status, is_accepted = reply.status, reply.status == 200
                progress.time_keep_alives(monotonic(), backend.note_keep_alive)
                try:
                    edit = _edit_for(submission, reply, hider)
                    await relay.carry(reply, context.explanation(), progress, edit, may_resend=may_resend)
                except (asyncio.CancelledError, ClientGone):
                    # The SDKs hang up as soon as they have the last event, and that is no cancellation.
                    if reply.is_event_stream and context.route.dialect.has_ended(relay.tail):
                        self._settle(context, submission, backend, reply, relay.tail)
                    raise
            self._settle(context, submission, backend, reply, relay.tail)
            return submission.outcome
        except EngineFull:
            is_accepted, submission.was_admitted = False, bool(submission.sliced_tokens)
            context.record.status, context.record.pool = 200 if context.relay.started else None, None
            raise
        except Rejected as error:
            submission.outcome = report_error(backend, error.status, error.body)
            raise
        except Broken:
            if self.stopped:
                raise cut_by_shutdown() from None
            submission.outcome = report_error(backend, None)
            raise
        finally:
            backend.open_requests -= 1
            self._submissions.end_exchange(submission, progress, was_accepted=is_accepted)
            context.note_stream(progress)
            if is_accepted:
                self._note_stored_response(context, submission, backend)

    def _body_for(self, context: RequestContext, submission: Submission, *, asks_for_usage: bool) -> bytes:
        added: dict[str, object] = {"stream_options": {"include_usage": True}} if asks_for_usage else {}
        # A client that has been told its response's id may come back for it under that id.
        if (told_id := context.route.read_stored_id(context.relay.opening)) and context.parsed.is_plain_json:
            added["request_id"] = told_id
        return with_fields(submission.body, added) if added else submission.body

    def _usage_hider(self, context: RequestContext, backend: WorkerBackend) -> UsageHider | None:
        """For a stream that would have no usage, from an engine that is known to give it if asked."""
        if (
            not context.parsed.omits_usage
            or (info := backend.facts) is None
            or info.kind is EngineKind.GENERIC
        ):
            return None
        moves_fingerprint = info.kind is EngineKind.VLLM and is_current_vllm(info.version)
        life = backend.name, backend.view.restarts
        return UsageHider(self._fingerprints.setdefault(life, Fingerprint()) if moves_fingerprint else None)

    def _settle(
        self,
        context: RequestContext,
        submission: Submission,
        backend: WorkerBackend,
        reply: Reply,
        tail: bytes,
    ) -> None:
        """Read the outcome and the usage from the end of a reply."""
        status = reply.status
        if reply.is_event_stream and status == 200:
            # Other engines may end a good stream without a mark.
            marks_end = backend.facts is not None and backend.facts.kind is not EngineKind.GENERIC
            dialect = context.route.dialect
            if not dialect.has_ended(tail) and (marks_end or dialect.is_plainly_cut(tail)):
                raise Broken("the backend ended its stream before the answer")
            status = status_in_stream(tail)
            if 400 <= status < 500:  # A late objection makes the request invalid, though it came after a 200.
                context.record.status = status
        if status != 200:
            submission.outcome = report_error(backend, status, tail)
            return
        submission.outcome = Outcome.COMPLETED
        if (counts := context.route.read_usage(tail)) is not None:
            submission.usage = counts.usage
            submission.note_cached(counts.cached_tokens)
            if context.record.parts == 1:
                self._estimator.learn(context.parsed, context.model, counts.usage)

    def _note_stored_response(
        self, context: RequestContext, submission: Submission, backend: WorkerBackend
    ) -> None:
        """Remember where it is. A background one keeps its blocks for as long as the engine works on it."""
        if (response_id := context.route.read_stored_id(context.relay.opening)) is None:
            return
        self._stored.remember(response_id, backend, submission.usage)
        if context.parsed.background:
            following = asyncio.create_task(self._follow(context, submission, response_id, backend))
            keep_until_done(following, self.background_responses)
            submission.hold_until(following)
            context.outlived_by = following

    async def _follow(
        self, context: RequestContext, submission: Submission, response_id: str, backend: WorkerBackend
    ) -> None:
        submission.outcome = Outcome.FAILED
        if (usage := await self._stored.wait_for_end(context, response_id, backend)) is not None:
            submission.outcome, submission.usage = Outcome.COMPLETED, usage


def _edit_for(submission: Submission, reply: Reply, hider: Edit | None) -> Edit | None:
    """What keeps the gate's own doings out of a reply."""
    if reply.status != 200:
        return None
    if not submission.sliced_tokens:
        return hider if reply.is_event_stream else None
    if not reply.is_event_stream:
        return partial(own_usage.in_body, submission.own_hit)
    correct = partial(own_usage.in_events, submission.own_hit)
    return (lambda events: hider(correct(events))) if hider else correct


def keep_until_done(task: asyncio.Task[None], tasks: set[asyncio.Task[None]]) -> None:
    tasks.add(task)
    task.add_done_callback(tasks.discard)


def report_error(backend: WorkerBackend, status: int | None, error: bytes = b"") -> Outcome:
    """The outcome of an error status or a broken exchange. The fleet is told if the backend is at fault."""
    if status is None:
        backend.report(Fault.BROKEN)
    elif says_queue_is_full(error):
        return Outcome.OVERLOADED
    elif status >= 500:
        backend.report(Fault.UNAVAILABLE if status == 503 else Fault.ENGINE_ERROR)
    return Outcome.of_status(status)

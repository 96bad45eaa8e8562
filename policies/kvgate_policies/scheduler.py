"""Events in, decisions out. After any event call `schedule`, and call it again at `wake_s`.

At the heart of a pass are three steps: order the waiting requests, route each to its best endpoint, and
admit it if every check agrees (`placement` has them). A turn that lacks room for a lease is given that
first. Afterwards admitted prompts send their next chunks, and what has expired or overflows is refused.

Check and allocation are one synchronous step. The `ledger` makes every move that a pass decides on.
"""

import math
from collections.abc import Callable, Collection, Iterable
from itertools import chain, islice
from random import Random

from kvgate_policies import stats, tuning
from kvgate_policies.admission import feasibility, pacing, routing, search
from kvgate_policies.admission.candidate import Candidate
from kvgate_policies.admission.partition import partition
from kvgate_policies.admission.placement import Room, Sweep
from kvgate_policies.admission.scratch import ScratchLimits
from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Decision, Reason, Refuse, SendChunk, Start
from kvgate_policies.demand import Demand
from kvgate_policies.endpoint.info import CacheConfig, EndpointId, EndpointMetrics
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.ledger import Ledger
from kvgate_policies.queue import door, order, refusals
from kvgate_policies.queue.tries import Tries
from kvgate_policies.queue.waiting import Queue, first_to_shed
from kvgate_policies.request import ADMITTED, PREFILLING, WAITING, Outcome, Request, Usage, Wait
from kvgate_policies.settings import Policy, Settings

_LONGEST_SLEEP_S = 1.0
"""While anyone waits: scrapes go stale and requests age with no event to say so."""
_MOVES_PER_PASS = 64
"""Bounds the work, so that a reload does not block the loop however many wait."""


class Scheduler:
    def __init__(self, settings: Settings, rng: Random) -> None:
        self.wake_s: float | None = None
        """When `schedule` is next due if no event comes first."""
        self._rng = rng
        self._endpoints = Endpoints()
        self._ledger = Ledger(self._endpoints, settings)
        self._tries = Tries()
        self._demand = Demand(self._endpoints)
        self._may_be_chunking = False
        self._retry_s: dict[Endpoint, float] = {}
        """When time alone will have changed them, for a request that waits there."""

    # A pass

    def schedule(self, now_s: float) -> list[Decision]:
        """The caller carries the decisions out."""
        self.wake_s = None
        ledger = self._ledger
        if not (ledger.waiting or (self._may_be_chunking and any(each.chunking for each in self._endpoints))):
            ledger.changed.clear()
            self._retry_s.clear()
            self._may_be_chunking = False
            return []
        ledger.changed.update(endpoint for endpoint, retry_s in self._retry_s.items() if retry_s <= now_s)
        self._retry_s = {each: at_s for each, at_s in self._retry_s.items() if each not in ledger.changed}
        for request in list(islice(ledger.stale, _MOVES_PER_PASS)):
            ledger.requeue(request, now_s)
        self.wake_s = now_s + _LONGEST_SLEEP_S

        decisions: list[Decision] = []
        for step in ledger.searches.next_steps(now_s):
            if isinstance(step, SendChunk):
                decisions.append(step)
            else:
                ledger.requeue(step, now_s)
        for queue in (queues := [queue for queue in ledger.queues.values() if queue]):
            if all(
                self._sweep(queue, decisions, now_s)
                for _ in range(_MOVES_PER_PASS // tuning.LOOKAHEAD_REQUESTS)
            ):
                self._wake_by(now_s)
        decisions += self._send_next_chunks(now_s)
        decisions += self._refuse_expired(queues, now_s)
        while greatest := first_to_shed(queues, ledger.settings.queue):
            decisions.append(self._refuse(greatest, Reason.QUEUE_FULL, now_s))
        ledger.end_pass(now_s)
        self._wake_by(
            min([*self._retry_s.values(), *(queue.next_expiry_s for queue in queues)], default=math.inf)
        )
        if ledger.stale:
            self._wake_by(now_s)
        if self.wake_s != now_s:  # else the next pass carries on with this one
            ledger.changed.clear()
        return decisions

    def _sweep(self, queue: Queue, decisions: list[Decision], now_s: float) -> bool:
        """Whether any request has moved, which brings another to the front."""
        sweep, has_moved = Sweep(self._endpoints, self._ledger.changed, now_s), False
        for request in sweep.order(queue):
            if request.estimate.line.lacks_room:
                has_moved |= self._find_room(request, queue, sweep, now_s)
                continue
            match self._start(request, sweep, now_s):
                case Wait.SESSION:
                    self._ledger.requeue(request, now_s, lacks_room=True)
                case Wait() as wait:
                    self._ledger.hold(request, wait, now_s)
                    continue
                case Reason() as reason:
                    decisions.append(self._refuse(request, reason, now_s))
                case decision:
                    decisions.append(decision)
            has_moved = True
        self._retry_s |= sweep.retry_s
        return has_moved

    def _find_room(self, request: Request, queue: Queue, sweep: Sweep, now_s: float) -> bool:
        """Whether it, or any lease, has moved."""
        assert request.session is not None
        match sweep.find_room(request, is_due=queue.is_due(request, now_s)):
            case Room(endpoint, is_free=False, leases_to_end=sessions):
                request.session_endpoint = endpoint.id
                self._ledger.end_leases(endpoint, sessions)
                return bool(sessions)
            case Room(endpoint):
                endpoint.lease(request, request.session)
            case Wait():
                if is_let_in := door.is_next_in(request, queue):
                    request.was_let_in = True
                    self._ledger.requeue(request, now_s)
                return is_let_in
        request.was_leased_early = True
        self._ledger.requeue(request, now_s, lacks_room=False)
        return True

    def _start(self, request: Request, sweep: Sweep, now_s: float) -> Decision | Wait | Reason:
        """Admit it and send it, or else say why it must wait or be refused."""
        if self._ledger.settings.policy is Policy.OBSERVE and self._endpoints.open_for(request):
            endpoint, would = sweep.place_regardless(request)
            request.waits.begin(Wait.NONE, now_s)
            self._ledger.admit(request, endpoint, now_s)
            endpoint.send(request, now_s)
            return Start(request, endpoint.id, would)
        if not isinstance(placed := sweep.place(request), Candidate):
            return placed
        self._ledger.admit(request, placed.endpoint, now_s)
        return self._send(placed)

    def _send(self, candidate: Candidate) -> Decision:
        """Its next chunk, or the request itself."""
        request, endpoint, now_s = candidate.request, candidate.endpoint, candidate.now_s
        end_token = pacing.next_chunk_end(candidate)
        request.waits.begin(Wait.SLICES if end_token else Wait.NONE, now_s)
        if end_token:
            self._may_be_chunking = True
            endpoint.send_chunk(request, end_token, now_s)
            return SendChunk(request, endpoint.id, end_token)
        endpoint.send(request, now_s)
        return Start(request, endpoint.id)

    def _send_next_chunks(self, now_s: float) -> Iterable[Decision]:
        for endpoint in [endpoint for endpoint in self._endpoints if endpoint.chunking]:
            endpoint.advance(now_s)
            for request in sorted(endpoint.chunking, key=pacing.chunk_order):
                if request not in endpoint.prefills:  # its last chunk has come back
                    candidate = Candidate.of(request, endpoint, now_s)
                    if delay_s := pacing.delay_s(candidate):
                        self._wake_by(pacing.retry_at_s(candidate, delay_s))
                        break
                    yield self._send(candidate)

    def _wake_by(self, wake_s: float) -> None:
        self.wake_s = wake_s if self.wake_s is None else min(self.wake_s, wake_s)

    # Refusals

    def _refuse_expired(self, queues: list[Queue], now_s: float) -> Iterable[Decision]:
        for request in [request for queue in queues for request in queue.expired(now_s)]:
            has_deadline = request.estimate.deadline_s < math.inf
            self._ledger.recognise_compacted(request, now_s, may_guess=not has_deadline)
            self._ledger.requeue(request, now_s)  # the engine may have proved faster, or cached its prefix
            if request.estimate.expires_s <= now_s:
                yield self._refuse_late(request, now_s)

    def promise(self, request: Request, now_s: float) -> list[Decision]:
        """Its stream is about to be opened. Any refusal must come now, while a status can carry it."""
        if request.is_queued and not request.committed:
            self._ledger.requeue(request, now_s)  # it may have come before its like were known to return
            self._ledger.recognise_compacted(request, now_s, may_guess=True)
            if not order.is_expected_in_time(request, self._ledger.queues[request.pool], now_s):
                return [self._refuse_late(request, now_s)]
        request.is_promised = True
        if request.is_queued:
            self._ledger.requeue(request, now_s)
        return []

    def refuse_unsent(self, now_s: float, *, even_committed: bool = False) -> list[Decision]:
        """Tell all that have not started to retry elsewhere, as the gate is stopping."""
        unsent = chain(self._ledger.queued(), *(endpoint.chunking for endpoint in self._endpoints))
        refusable = [each for each in unsent if even_committed or not (each.committed or each.is_promised)]
        return [self._refuse(each, Reason.SHUTTING_DOWN, now_s) for each in refusable]

    def hand_over(self, now_s: float, within_s: float) -> None:
        """The gate is stopping. If another takes over, the sessions that move there keep their room."""
        for endpoint in self._endpoints:
            endpoint.cache.takeover.hands_over_until_s = now_s + tuning.HANDOVER_SHARE * within_s

    def refuse_other_models(self, is_served: Callable[[str], bool], now_s: float) -> list[Decision]:
        """Those that wait for a model which a new request could no longer ask for."""
        queued = list(self._ledger.queued())
        gone = {model for model in {request.model for request in queued} if not is_served(model)}
        return [self._refuse(each, Reason.MODEL_GONE, now_s) for each in queued if each.model in gone]

    def _refuse_late(self, request: Request, now_s: float) -> Refuse:
        return self._refuse(request, order.reason_at_expiry(request, self._ledger.settings.queue), now_s)

    def _refuse(self, request: Request, reason: Reason, now_s: float) -> Refuse:
        if reason is Reason.TOO_MANY_SESSIONS:
            self._tries.leave(request, now_s, hung_up=False)
        self._ledger.end(request, Outcome.CANCELLED, None, now_s)
        ahead = self._ledger.queues[request.pool].backlog(request.priority)
        limits = self._ledger.settings.queue
        refusal = refusals.explain(request, reason, self._endpoints, ahead, limits, self._rng, now_s)
        self._demand.refuse(request, refusal.retry_after_s, now_s)
        return Refuse(request, refusal)

    # Events in a request's life

    def submit(self, request: Request, now_s: float) -> None:
        self._arrive(request, now_s)
        self._line_up(request, now_s)

    def submit_and_schedule(self, request: Request, now_s: float) -> list[Decision]:
        """The two in one, so that a request which meets no queue and is admitted never stands in line."""
        self._arrive(request, now_s)
        if request.estimate.line.lacks_time and not self._ledger.waiting:
            decision = self._start(request, Sweep(self._endpoints, self._ledger.changed, now_s), now_s)
            if not isinstance(decision, (Wait, Reason)):
                return [decision, *self.schedule(now_s)]
        self._line_up(request, now_s)
        return self.schedule(now_s)

    def _arrive(self, request: Request, now_s: float) -> None:
        self._tries.arrive(request)
        self._ledger.estimate(request, now_s)
        for endpoint in self._endpoints.serving(request.model):
            endpoint.protected.note_arrival(request.slo, endpoint.kv_cache.allocations, now_s)
        self._demand.arrive(request, now_s)

    def _line_up(self, request: Request, now_s: float) -> None:
        self._ledger.line_up(request, now_s)
        request.place = self._ledger.queues[request.pool].place_of(request)

    def update_cost(self, request: Request, cost: Cost, now_s: float) -> None:
        """Replace a bound by the exact count. Harmless once the request has finished."""
        self._ledger.update_cost(request, cost, now_s)

    def chunk_ended(
        self, request: Request, now_s: float, *, ok: bool, cached_tokens: int | None = None
    ) -> None:
        """The reply to a `SendChunk` has come, with its cache hit if the engine told."""
        if request in self._ledger.searches:
            self._ledger.searches.probe_ended(request, now_s, ok=ok, hit_tokens=cached_tokens)
        elif request.status is ADMITTED and (endpoint := self._ledger.running_on(request, now_s)):
            endpoint.end_chunk(request, now_s, ok=ok, cached_tokens=cached_tokens)
            request.waits.begin(Wait.PREFILL, now_s)
            if not endpoint.is_open:
                self._ledger.requeue(request, now_s)

    def first_token(self, request: Request, now_s: float) -> None:
        """A stream's prefill has ended."""
        if (endpoint := self._ledger.running_on(request, now_s)) and request.status is PREFILLING:
            endpoint.first_token(request, now_s)

    def not_sent(self, request: Request, now_s: float) -> None:
        """A started request never reached its engine, so it may wait again."""
        if request.endpoint is not None:
            request.waits.reason = Wait.RETRY  # ever since it was started
            self._ledger.requeue(request, now_s)

    def finish(self, request: Request, outcome: Outcome, now_s: float, usage: Usage | None = None) -> None:
        """The request is over, whatever its status. Harmless to repeat."""
        if outcome is Outcome.CANCELLED and request.status in (WAITING, ADMITTED):
            self._tries.leave(request, now_s, hung_up=True)
        self._ledger.end(request, outcome, usage, now_s)

    # Events from the backends and the operator

    def open_endpoint(self, id: EndpointId, config: CacheConfig, now_s: float) -> None:
        """It can serve. If it was closed, it is taken to have restarted."""
        self._endpoints.open(id, config, self._ledger.settings)
        self._ledger.make_stale(now_s)

    def close_endpoint(self, id: EndpointId, now_s: float) -> None:
        """Start nothing more on it. What was sent keeps its blocks until it finishes."""
        self._endpoints.close(id)
        self._ledger.make_stale(now_s)

    def remove_endpoint(self, id: EndpointId, now_s: float) -> None:
        """Close it for good, and forget it once its last request has gone."""
        self._endpoints.remove(id)
        self.close_endpoint(id, now_s)

    def pass_over(self, backend: str, *, is_silent: bool) -> None:
        """Prefer other backends while this one is silent. Unlike closing it, this keeps its prefixes."""
        silent = self._endpoints.silent_backends
        (silent.add if is_silent else silent.discard)(backend)

    def limit_scratch(self, id: EndpointId, limits: ScratchLimits) -> None:
        """Say what memory there is outside the pool. It may come before `open_endpoint`."""
        self._endpoints.scratch[id].limits = limits

    def observe(self, id: EndpointId, metrics: EndpointMetrics, now_s: float) -> None:
        if endpoint := self._endpoints.by_id.get(id):
            endpoint.advance(now_s)
            search.watch(endpoint, metrics, now_s)
            endpoint.observe(metrics, now_s)
            self._ledger.changed.add(endpoint)

    def configure(self, settings: Settings, now_s: float) -> None:
        """Take new settings, keeping every request and all that was learned."""
        self._ledger.settings = settings
        for endpoint in self._endpoints:
            endpoint.configure(settings)
        self._ledger.make_stale(now_s)

    # Questions

    @property
    def has_queue(self) -> bool:
        return self._ledger.waiting > 0

    def is_busy(self, id: EndpointId) -> bool:
        return self._endpoints.is_busy(id)

    def accepts_bound(self, request: Request, now_s: float) -> bool:
        """Whether it is so small, and the pools so empty, that an upper bound will do for its cost."""
        endpoints = self._endpoints.open_for(request)
        if not endpoints or self._ledger.has_backlog:
            return False
        best = Candidate.of(request, routing.least_busy_first(endpoints, now_s)[0], now_s)
        if not best.endpoint.is_quick(best.prefill_s) and any(each.cache.leases for each in endpoints):
            return False  # it may be a turn, which only its hashes can tell
        return (
            best.prefill_s < pacing.chunk_s(best.endpoint)
            and best.endpoint.kv_cache.prompt_blocks + best.allocation.blocks()
            < best.endpoint.config.blocks / 2
            and not feasibility.objection(request, best.endpoint)
        )

    def partition(self, request: Request) -> list[range]:
        """The runs of its prompts to submit as separate requests; one run if it needs no split."""
        return partition(request.cost, self._ledger.lengths_of(request), self._endpoints.open_for(request))

    def report(self, now_s: float, sought: Collection[str] = ()) -> stats.Report:
        for endpoint in self._endpoints:
            endpoint.advance(now_s)
        return stats.report(self._endpoints, list(self._ledger.queued()), self._demand, now_s, sought)

    def check_invariants(self) -> None:
        self._ledger.check_invariants()

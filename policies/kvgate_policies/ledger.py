"""Where each request is: in the queue for a pool of engines, or on an endpoint. Every move is made here.

A request is recognised and estimated, stands in line unless it is admitted at once, runs, and ends.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain

from kvgate_policies.admission import feasibility, rotation
from kvgate_policies.admission.search import Searches
from kvgate_policies.cache.sessions import Session, SessionTable
from kvgate_policies.cost import Cost
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.endpoint.levels import slo_for
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.predictors.latency import Work
from kvgate_policies.predictors.output_length import OutputLengthPredictor, OutputLengths
from kvgate_policies.queue import door, order
from kvgate_policies.queue.waiting import Queue
from kvgate_policies.request import FINISHED, NEW, WAITING, Line, Outcome, Request, Usage, Wait
from kvgate_policies.settings import Policy, Settings


class Ledger:
    def __init__(self, endpoints: Endpoints, settings: Settings) -> None:
        self.settings = settings
        self.queues: defaultdict[EndpointId | None, Queue] = defaultdict(Queue)
        """By pool."""
        self.waiting = 0
        self.stale: dict[Request, None] = {}
        """Those that were estimated before the settings, the endpoints or their leases changed."""
        self.changed: set[Endpoint] = set()
        """Those on which something has happened since the last pass."""
        self.searches = Searches()
        self._endpoints = endpoints
        self._sessions = SessionTable()
        self._output_lengths = OutputLengthPredictor()
        self._held: dict[Request, None] = {}
        """By this pass."""
        self._unseen: dict[Request, None] = {}
        """Those that have joined, or were held by the last pass, and that this one has not held."""

    @property
    def has_backlog(self) -> bool:
        """Whether any waits for the engines' time."""
        return self.waiting > 0 and any(queue.has_backlog for queue in self.queues.values())

    def queued(self) -> Iterator[Request]:
        return chain(*self.queues.values())

    def lengths_of(self, request: Request) -> OutputLengths:
        tokens = request.cost.longest_prompt_tokens
        return self._output_lengths.table_for(request.model, request.route, tokens, request.tenant.name)

    def running_on(self, request: Request, now_s: float) -> Endpoint | None:
        """Brought up to date, for an event that is about to change it."""
        if request.endpoint is None:
            return None
        endpoint = self._endpoints.by_id[request.endpoint]
        endpoint.advance(now_s)
        self.changed.add(endpoint)
        return endpoint

    # A request's way through

    def estimate(self, request: Request, now_s: float, lacks_room: bool | None = None) -> None:
        """`lacks_room` is given if a pass has just found that out."""
        request.pool = self._endpoints.pools.get(request.model)
        request.slo = slo_for(self.settings, request.model, request.priority, request.tenant)
        request.output_lengths = self.lengths_of(request)
        is_new = request.session is None
        self._recognise(request)
        request.session_endpoint = request.session.leased_on if request.session else None
        queue, endpoints = self.queues[request.pool], self._endpoints.open_for(request)
        if is_new and request.session:
            self.searches.begin(request, request.session, endpoints, now_s)
        request.estimate = order.estimate(request, endpoints, queue, self.settings.queue, now_s, lacks_room)
        if request.session and request in self.searches:
            request.estimate.line = Line.BACKEND
            request.estimate.expires_s = order.timeout_at_s(request, self.settings.queue)

    def line_up(self, request: Request, now_s: float) -> None:
        endpoints = self._endpoints.open_for(request)
        if self._is_futile(request, endpoints):
            request.estimate.expires_s = now_s
        if len(endpoints) == 1 < len(self._endpoints.serving(request.model)):
            request.estimate.pinned_to = endpoints[0].id
            self.changed.add(endpoints[0])
        request.become(WAITING)
        self.queues[request.pool].add(request)
        self.waiting += 1
        self._unseen[request] = None

    def admit(self, request: Request, endpoint: Endpoint, now_s: float) -> None:
        self.queues[request.pool].admit(request, now_s)
        if request.is_queued:
            self._leave_queue(request)
        order.once_admitted(request.estimate, now_s)
        endpoint.admit(request, now_s)
        self._renew_lease(request, endpoint, now_s)

    def update_cost(self, request: Request, cost: Cost, now_s: float) -> None:
        request.cost = cost
        if endpoint := self.running_on(request, now_s):
            request.output_lengths = self.lengths_of(request)
            endpoint.update_cost(request)
            self._recognise(request)  # a bound has no hashes to go by
            self._renew_lease(request, endpoint, now_s)
        elif request.is_queued:
            self.requeue(request, now_s)

    def requeue(self, request: Request, now_s: float, *, lacks_room: bool | None = None) -> None:
        self._withdraw(request, Outcome.FAILED, None, now_s)
        request.become(NEW)
        self.estimate(request, now_s, lacks_room)
        self.line_up(request, now_s)

    def end(self, request: Request, outcome: Outcome, usage: Usage | None, now_s: float) -> None:
        if request.status is FINISHED:
            return
        endpoint = self._withdraw(request, outcome, usage, now_s)
        request.become(FINISHED)
        request.waits.begin(Wait.NONE, now_s)
        if request.session:
            self.searches.end(request)
            refill_s = None
            if endpoint and outcome is Outcome.COMPLETED:
                refill_s = endpoint.refill_s(request.cost.prompt_tokens, endpoint.cache.blocks)
            self._sessions.end_turn(request.session, now_s, refill_s)

    # While it waits

    def hold(self, request: Request, wait: Wait, now_s: float) -> None:
        self.queues[request.pool].hold(request, wait, now_s)
        self._held[request] = self._unseen.pop(request, None)

    def end_pass(self, now_s: float) -> None:
        """Only now does a wait begin, so one that is admitted in its first pass has had none."""
        for request in self._unseen:
            if request.is_queued:
                self.queues[request.pool].leave_in_line(request, now_s)
        self._unseen, self._held = self._held, {}

    def end_leases(self, endpoint: Endpoint, sessions: Collection[Session]) -> None:
        """A turn that was waiting with one of them now lacks room."""
        endpoint.cache.leases.end(sessions)
        self.stale |= {each.turn: None for each in sessions if each.turn and each.turn.is_queued}

    def recognise_compacted(self, request: Request, now_s: float, *, may_guess: bool) -> None:
        """Before one at the door is refused. With `may_guess`, what may yet be a pause is a silence."""
        if (session := request.session) and request.estimate.line is Line.DOOR and not request.session_ids:
            silent_since_s = now_s if may_guess else now_s - session.keep_s
            is_strict = door.crowding(request, self.queues[request.pool]) > 2
            self._sessions.succeed_silent(session, request.first_try_s, silent_since_s, is_strict=is_strict)

    def make_stale(self, now_s: float) -> None:
        """The next passes requeue them. A prompt between two chunks on a closed endpoint goes back now."""
        self.stale = dict.fromkeys(self.queued())
        for pool in self.queues.keys() - self._endpoints.pools.values():
            if not self.queues[pool]:
                del self.queues[pool]
        for endpoint in [each for each in self._endpoints if not each.is_open]:
            for request in [each for each in endpoint.chunking if each not in endpoint.prefills]:
                self.requeue(request, now_s)

    def check_invariants(self) -> None:
        assert self.waiting == sum(map(len, self.queues.values()))
        for part in (*self.queues.values(), *self._endpoints):
            part.check_invariants()

    def _recognise(self, request: Request) -> None:
        cost = request.cost
        hashes = cost.prompts[0].block_hashes if len(cost.prompts) == 1 and cost.reads_cache else ()
        if request.session or not (hashes and self.settings.sessions.enabled):
            return
        if not (endpoints := self._endpoints.serving(request.model)):
            return
        prefill_s = endpoints[0].latency.prefill_s(Work.between(0, cost.prompts[0].tokens))
        session = self._sessions.begin_turn(request, is_long=not endpoints[0].is_quick(prefill_s))
        request.session = session
        if not session.is_under_way and session.keep_s:  # it may be an edit of a history, or a sub-agent's
            session.is_under_way = any(each.cache.leases.cover(session, hashes).forked for each in endpoints)

    def _renew_lease(self, request: Request, endpoint: Endpoint, now_s: float) -> None:
        if request.session and (ended := rotation.renew(request, request.session, endpoint, now_s)):
            self.end_leases(endpoint, ended)

    def _is_futile(self, request: Request, endpoints: list[Endpoint]) -> bool:
        """Whether no wait could help: no open endpoint can run it, or its only backend was removed."""
        if not endpoints:
            return request.backend is not None and not any(self._endpoints.known_for(request))
        enforces = self.settings.policy is not Policy.OBSERVE
        return enforces and all(feasibility.objection(request, endpoint) for endpoint in endpoints)

    def _leave_queue(self, request: Request) -> None:
        self.queues[request.pool].remove(request)
        self.waiting -= 1
        self.stale.pop(request, None)

    def _withdraw(
        self, request: Request, outcome: Outcome, usage: Usage | None, now_s: float
    ) -> Endpoint | None:
        """Return the endpoint that it had."""
        if endpoint := self.running_on(request, now_s):
            endpoint.release(request, outcome, usage, now_s)
            surplus_tokens = request.cost.prompt_tokens + request.generated_tokens - request.estimate.tokens
            self.queues[request.pool].charge(request, surplus_tokens * request.estimate.token_s)
            self._endpoints.forget_drained()
        elif request.is_queued:
            self._leave_queue(request)
        return endpoint

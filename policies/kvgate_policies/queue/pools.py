"""A queue for each pool of engines, and the way into it: a request is recognised, estimated and lined up."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain

from kvgate_policies.admission import feasibility
from kvgate_policies.cache.sessions import Session, SessionTable
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.endpoint.levels import slo_for
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.predictors.latency import Work
from kvgate_policies.predictors.output_length import OutputLengthPredictor, OutputLengths
from kvgate_policies.queue import door, order
from kvgate_policies.queue.waiting import Queue
from kvgate_policies.request import WAITING, Line, Request, Wait
from kvgate_policies.settings import Policy, Settings


class Queues:
    def __init__(self, endpoints: Endpoints) -> None:
        self.by_pool: defaultdict[EndpointId | None, Queue] = defaultdict(Queue)
        self.stale: dict[Request, None] = {}
        """Those that were estimated before the settings, the endpoints or their leases changed."""
        self.sessions = SessionTable()
        self._endpoints = endpoints
        self._output_lengths = OutputLengthPredictor()
        self._held: dict[Request, None] = {}
        """By this pass."""
        self._unseen: dict[Request, None] = {}
        """Those that have joined, or were held by the last pass, and that this one has not held."""

    def __iter__(self) -> Iterator[Request]:
        return chain(*self.by_pool.values())

    def __getitem__(self, request: Request) -> Queue:
        return self.by_pool[request.pool]

    def add(self, request: Request, settings: Settings, now_s: float, lacks_room: bool | None = None) -> None:
        """`lacks_room` is given if a pass has just found that out."""
        request.pool = self._endpoints.pools.get(request.model)
        request.slo = slo_for(settings, request.model, request.priority, request.tenant)
        request.output_lengths = self.lengths_of(request)
        self.recognise(request, settings)
        request.session_endpoint = request.session.leased_on if request.session else None
        queue, endpoints = self[request], self._endpoints.open_for(request)
        request.estimate = order.estimate(request, endpoints, queue, settings.queue, now_s, lacks_room)
        if self._is_futile(request, endpoints, settings):
            request.estimate = request.estimate._replace(expires_s=now_s)
        if len(endpoints) == 1 < len(self._endpoints.serving(request.model)):
            request.estimate = request.estimate._replace(pinned_to=endpoints[0].id)
        request.become(WAITING)
        queue.add(request)
        self._unseen[request] = None

    def remove(self, request: Request) -> None:
        self[request].remove(request)
        self.stale.pop(request, None)

    def end_leases(self, endpoint: Endpoint, sessions: Collection[Session]) -> None:
        """A turn that was waiting with one of them now lacks room."""
        endpoint.cache.leases.end(sessions)
        self.stale |= {each.turn: None for each in sessions if each.turn and each.turn.is_queued}

    def hold(self, request: Request, wait: Wait, now_s: float) -> None:
        self[request].hold(request, wait, now_s)
        self._held[request] = self._unseen.pop(request, None)

    def end_pass(self, now_s: float) -> None:
        """Only now does a wait begin, so one that is admitted in its first pass has had none."""
        for request in self._unseen:
            if request.is_queued:
                self[request].leave_in_line(request, now_s)
        self._unseen, self._held = self._held, {}

    def make_stale(self) -> None:
        self.stale = dict.fromkeys(self)
        for pool in self.by_pool.keys() - self._endpoints.pools.values():
            if not self.by_pool[pool]:
                del self.by_pool[pool]

    def lengths_of(self, request: Request) -> OutputLengths:
        tokens = request.cost.longest_prompt_tokens
        return self._output_lengths.table_for(request.model, request.route, tokens, request.tenant.name)

    def recognise(self, request: Request, settings: Settings) -> None:
        cost, endpoints = request.cost, self._endpoints.serving(request.model)
        hashes = cost.prompts[0].block_hashes if len(cost.prompts) == 1 and cost.reads_cache else ()
        if request.session or not (hashes and endpoints and settings.sessions.enabled):
            return
        prefill_s = endpoints[0].latency.prefill_s(Work.between(0, cost.prompt_tokens))
        request.session = session = self.sessions.begin_turn(
            request, is_long=not endpoints[0].is_quick(prefill_s)
        )
        if session.keep_s and not session.is_under_way:  # it may be an edit of a history, or a sub-agent's
            session.is_under_way = any(each.cache.leases.cover(session, hashes).forked for each in endpoints)

    def recognise_compacted(self, request: Request, now_s: float, *, may_guess: bool) -> None:
        """Before one at the door is refused. With `may_guess`, what may yet be a pause is a silence."""
        if (session := request.session) and request.estimate.line is Line.DOOR and not request.session_ids:
            silent_since_s = now_s if may_guess else now_s - session.keep_s
            is_strict = door.crowding(request, self[request]) > 2
            self.sessions.succeed_silent(session, request.first_try_s, silent_since_s, is_strict=is_strict)

    def _is_futile(self, request: Request, endpoints: list[Endpoint], settings: Settings) -> bool:
        """Whether no wait could help: no open endpoint can run it, or its only backend was removed."""
        if not endpoints:
            return request.backend is not None and not any(self._endpoints.known_for(request))
        enforces = settings.policy is not Policy.OBSERVE
        return enforces and all(feasibility.objection(request, endpoint) for endpoint in endpoints)

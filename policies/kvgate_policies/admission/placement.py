"""One sweep over the front of the queue: order its requests, route each, and find an endpoint that admits it.

A request that is left waiting is remembered at each endpoint that may yet take it, so that those behind
it do not take what it waits for. Nothing here allocates: the scheduler does, before it asks again.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

from kvgate_policies import tuning
from kvgate_policies.admission import checks, feasibility, pacing, rotation, routing, search
from kvgate_policies.admission.candidate import Candidate
from kvgate_policies.admission.checks import Blocked
from kvgate_policies.cache.sessions import Session
from kvgate_policies.decisions import Reason
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.queue.waiting import Queue
from kvgate_policies.request import Line, Request, Wait


class Room(NamedTuple):
    """For a held turn's lease."""

    endpoint: Endpoint
    is_free: bool
    leases_to_end: Collection[Session] = ()


class Sweep:
    def __init__(self, endpoints: Endpoints, changed: Collection[Endpoint], now_s: float) -> None:
        self.retry_s: dict[Endpoint, float] = {}
        """When the clock alone will let one of those that it left waiting there start."""
        self._endpoints, self._changed, self._now_s = endpoints, changed, now_s
        self._left_waiting: defaultdict[Endpoint, list[Blocked]] = defaultdict(list)
        self._stalls: dict[Endpoint, Wait] = {}
        """Where one of those lacks what everyone behind it would lack too."""
        self._promised_blocks: defaultdict[Endpoint, int] = defaultdict(int)
        self._ranked: list[Endpoint] = []

    def order(self, queue: Queue) -> list[Request]:
        """Those pinned to an endpoint join in only if it has changed, or another might go there."""
        keys, overdue = dict(queue.front(self._now_s, {None})), dict(queue.overdue(self._now_s))
        if queue.has_pinned:
            endpoints = chain(self._changed, *map(self._shortlist, keys | overdue))
            keys.update(queue.front(self._now_s, {endpoint.id for endpoint in endpoints}))
        keys |= overdue
        return sorted(keys, key=keys.__getitem__)

    def find_room(self, request: Request, *, is_due: bool) -> Room | Wait | None:
        """For a turn that lacks it. None if it no longer needs any."""
        endpoints = self._shortlist(request)
        is_late = is_due or request.session_endpoint is not None
        if not is_late and any(
            checks.is_behind_held(request, self._left_waiting[each]) for each in endpoints
        ):
            return Wait.SESSION
        if not (endpoints := [each for each in endpoints if rotation.is_turn(request, each, self._now_s)]):
            return None
        needs = {each: rotation.need_of(request, each) for each in endpoints}
        if not is_late and request.estimate.deadline_s == math.inf:
            endpoints = [each for each in endpoints if search.may_rebuild(each, needs[each], self._now_s)]
            if not endpoints:
                return Wait.SESSION

        def lacking_blocks(endpoint: Endpoint) -> float:
            if needs[endpoint].is_slight and request.estimate.line is Line.ROOM:
                return 0
            new_blocks = needs[endpoint].blocks + self._promised_blocks[endpoint]
            return rotation.shortfall(endpoint, new_blocks, tuning.LEASE_FILL)

        lacking = {each: lacking_blocks(each) for each in endpoints}
        best = min(endpoints, key=lambda each: (lacking[each], -each.cached_tokens(request), each.load))
        if not lacking[best]:
            return Room(best, is_free=True)
        for endpoint in endpoints:
            self._left_waiting[endpoint].append(Blocked(request, Wait.SESSION, head_of_line=False))
        if (ended := rotation.make_room(request, best, lacking[best], self._now_s, is_due=is_due)) is None:
            return Wait.SESSION
        self._promised_blocks[best] += needs[best].blocks
        return Room(best, False, ended)

    def place(self, request: Request) -> Candidate | Wait | Reason:
        """Where it can start now, or else why it must wait, or why it must be refused."""
        if not (endpoints := self._shortlist(request)):
            return Wait.BACKEND
        if self._stalls and all(each in self._stalls for each in endpoints):  # there is no need to route
            return self._stalls[endpoints[0]]

        first_choice: Candidate | None = None
        outcome: Wait | Reason = Reason.DEADLINE
        for candidate in routing.route(request, endpoints, self._now_s):
            if first_choice and not routing.is_worth_moving(first_choice, candidate):
                continue
            if (wait := self._stalls.get(candidate.endpoint)) is None:
                if (blocked := checks.check(candidate, self._left_waiting[candidate.endpoint])) is None:
                    return self._chosen(candidate)
                if blocked.wait is Wait.MEMORY and feasibility.memory_comes_too_late(candidate):
                    continue
                # Room is kept for it on one endpoint only.
                self._leave_waiting(
                    candidate, blocked._replace(reservation=None) if first_choice else blocked
                )
                wait = blocked.wait
            if first_choice is None:
                first_choice, outcome = candidate, wait
        return outcome

    def place_regardless(self, request: Request) -> tuple[Endpoint, Reason | Wait | None]:
        """For `observe`: its best endpoint, and why an enforcing gate would not have started it there."""
        endpoints = self._shortlist(request)
        able = [endpoint for endpoint in endpoints if not feasibility.objection(request, endpoint)]
        candidate = self._chosen(routing.score(request, able or endpoints, self._now_s)[0])
        if objection := feasibility.objection(request, candidate.endpoint):
            return candidate.endpoint, objection.reason
        wait = blocked.wait if (blocked := checks.check(candidate)) else None
        is_late = feasibility.is_late(candidate) or (
            wait is Wait.MEMORY and feasibility.memory_comes_too_late(candidate)
        )
        return candidate.endpoint, Reason.DEADLINE if is_late else wait

    def _shortlist(self, request: Request) -> list[Endpoint]:
        if len(endpoints := self._endpoints.open_for(request)) > 1:
            self._ranked = self._ranked or routing.least_busy_first(self._endpoints, self._now_s)
            endpoints = routing.shortlist(request, endpoints, self._ranked, self._changed)
        for endpoint in endpoints:
            endpoint.advance(self._now_s)
        return endpoints

    def _chosen(self, candidate: Candidate) -> Candidate:
        self._ranked = []  # its endpoint is about to be busier
        return candidate

    def _leave_waiting(self, candidate: Candidate, blocked: Blocked) -> None:
        """Memory comes free with an event, but prefill time with the clock alone."""
        self._left_waiting[candidate.endpoint].append(blocked)
        if blocked.head_of_line:
            self._stalls[candidate.endpoint] = blocked.wait
        if reservation := blocked.reservation:
            candidate.allocation.reserved_from_step = candidate.endpoint.clock.steps + reservation.steps
        elif blocked.wait is Wait.PREFILL and (delay_s := pacing.delay_s(candidate)):
            endpoint, retry_s = candidate.endpoint, pacing.retry_at_s(candidate, delay_s)
            self.retry_s[endpoint] = min(self.retry_s.get(endpoint, math.inf), retry_s)

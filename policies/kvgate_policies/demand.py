"""How many engines the traffic would take if nothing had to wait. Nothing here steers a decision.

It is the greatest of three needs: for the engines' time, for cache to keep the sessions in, and for
working off a standing queue. Background work is left out. The figure adds up over gates, so a standby
adds nothing and each sidecar adds its own part.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from kvgate_policies import tuning
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.queue.tries import likeness
from kvgate_policies.request import Line, Priority, Request, Wait

_WINDOW_S = 30.0
"""What is asked for is averaged over this long, and a queue that lasts longer is no burst."""
_WORK_OFF_S = 300.0
"""About the time that an engine takes to start. More engines could not clear a queue sooner."""
_MAX_REFUSED = 4096


@dataclass(slots=True)
class _Average:
    """An exponential moving average over time."""

    value: float = 0.0
    at_s: float = 0.0

    def follow(self, level: float, now_s: float) -> float:
        """It has been at this level since the last call."""
        self.value = level + (self.value - level) * math.exp(min(self.at_s - now_s, 0.0) / _WINDOW_S)
        self.at_s = now_s
        return self.value

    def add(self, amount: float, now_s: float) -> None:
        self.value = self.follow(0.0, now_s) + amount / _WINDOW_S


class _Refused(NamedTuple):
    at_s: float
    retry_after_s: float
    lease_tokens: int

    def has_given_up(self, now_s: float) -> bool:
        return now_s > self.at_s + 2 * self.retry_after_s


@dataclass(slots=True)
class _Traffic:
    """One model's."""

    work: _Average = field(default_factory=_Average)
    """Engine seconds a second, for all but the sessions that have their room."""
    residents_work: _Average = field(default_factory=_Average)
    active_sessions: _Average = field(default_factory=_Average)
    """Those that run or pause, and do not wait."""
    refused: LRUCache[object, _Refused] = field(default_factory=lambda: LRUCache(_MAX_REFUSED))


@dataclass(slots=True)
class _Need:
    """What is asked of one endpoint, each in multiples of what it has."""

    time: float = 0.0
    cache: float = 0.0
    queue: float = 0.0


class Demand:
    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self._traffic: defaultdict[str, _Traffic] = defaultdict(_Traffic)

    def arrive(self, request: Request, now_s: float) -> None:
        if request.is_background:
            return
        traffic = self._traffic[request.model]
        refused = traffic.refused.pop(likeness(request), None) if traffic.refused else None
        # A retry is no more work. A like request that comes much sooner than was told is another client's.
        if refused and now_s >= refused.at_s + refused.retry_after_s / 2 and not refused.has_given_up(now_s):
            return
        work = traffic.residents_work if request.estimate.line is Line.TURN else traffic.work
        work.add(request.estimate.engine_s, now_s)

    def refuse(self, request: Request, retry_after_s: float | None, now_s: float) -> None:
        if retry_after_s is not None and not request.is_background:
            refused = _Refused(now_s, retry_after_s, request.estimate.lease_tokens)
            self._traffic[request.model].refused[likeness(request)] = refused

    def engines_needed(self, queued: Mapping[str, Sequence[Request]], now_s: float) -> dict[str, float]:
        """For each model with an open endpoint, in backends. Call it often: it also samples the sessions."""
        self._traffic = defaultdict(
            _Traffic, {model: each for model, each in self._traffic.items() if model in self._endpoints.pools}
        )
        residents = {each: _residents(each, now_s) for each in self._endpoints}
        needs = {each: _Need(cache=min(residents[each].fill, 1.0)) for each in self._endpoints}
        serving = {model: each for model in self._endpoints.pools if (each := self._endpoints.serving(model))}
        # Adapters share their engines, so what is asked of one is felt by the others.
        for model in serving.keys() & self._traffic.keys():
            waiting = [request for request in queued.get(model, ()) if not request.is_background]
            own = {endpoint: needs[endpoint] for endpoint in serving[model]}
            active = sum(residents[endpoint].active for endpoint in own)
            _add_needs(own, self._traffic[model], waiting, active, now_s)
        return {model: _in_backends(endpoints, needs) for model, endpoints in serving.items()}


class _Residents(NamedTuple):
    active: int
    fill: float
    """Of the room that there is for sessions."""


def _residents(endpoint: Endpoint, now_s: float) -> _Residents:
    leases = endpoint.cache.leases
    live = [each for each in leases.live(now_s) if leases.by_session[each].lessee.priority < Priority.BATCH]
    if not live:
        return _Residents(0, 0.0)
    share = sum(leases.by_session[each].blocks for each in live) / leases.blocks_by_lessee.total()
    tokens = share * endpoint.cache.prefixes.leased_blocks * endpoint.config.block_tokens
    active = sum(not (each.turn and each.turn.is_queued) for each in live)
    return _Residents(active, tokens / _session_room(endpoint))


def _session_room(endpoint: Endpoint) -> float:
    """In tokens, in its largest tier."""
    return max(tuning.LEASE_FILL * endpoint.lease_capacity, 1.0) * endpoint.config.block_tokens


def _add_needs(
    needs: Mapping[Endpoint, _Need], traffic: _Traffic, waiting: Sequence[Request], active: int, now_s: float
) -> None:
    for key in [key for key, each in traffic.refused.items() if each.has_given_up(now_s)]:
        del traffic.refused[key]
    held_tokens = [each.estimate.lease_tokens for each in waiting if each.estimate.line.lacks_room]
    turned_away_tokens = [
        each.lease_tokens
        for each in traffic.refused.values()
        if each.lease_tokens and now_s < each.at_s + each.retry_after_s
    ]
    lacking_tokens = held_tokens + turned_away_tokens
    # Residents ask for more only once served, so anything beyond what there is was overestimated.
    served = min(traffic.residents_work.follow(0.0, now_s), len(needs))
    # An agent asks for nothing while it waits. With room and time, it would ask for as much as the others.
    pace = served / max(traffic.active_sessions.follow(active, now_s), 1.0)
    stopped = len(lacking_tokens) + sum(each.estimate.line is Line.TURN for each in waiting)
    time = traffic.work.follow(0.0, now_s) + served + stopped * min(pace, 1.0)

    backlog_s: defaultdict[object, float] = defaultdict(float)
    for request in waiting_for_capacity(waiting):
        if request.estimate.line.lacks_time and now_s - request.arrived_s > _WINDOW_S:
            backlog_s[request.estimate.pinned_to] += request.estimate.engine_s

    # Where something waits, what there is has run out, whatever the estimates come to.
    for endpoint, need in needs.items():
        need.time += time / len(needs)
        if lacking_tokens:
            need.cache = max(need.cache, 1.0) + sum(lacking_tokens) / len(needs) / _session_room(endpoint)
        if own_s := backlog_s[endpoint.id] + backlog_s[None] / len(needs):
            need.queue = max(need.queue, 1.0) + own_s / _WORK_OFF_S


def waiting_for_capacity(queued: Collection[Request]) -> list[Request]:
    """Those whose wait somebody minds, and which lack more than a larger share for their tenant."""
    foreground = [request for request in queued if not request.is_background]
    at_share = {request.tenant.name for request in foreground if request.waits_for is Wait.SHARE}
    return [request for request in foreground if request.tenant.name not in at_share]


def _in_backends(endpoints: Sequence[Endpoint], needs: Mapping[Endpoint, _Need]) -> float:
    """A backend is what an operator adds, however many data-parallel ranks it has."""
    ranks = Counter(each.id.backend for each in endpoints)
    parts = [(needs[each], ranks[each.id.backend]) for each in endpoints]
    return max(
        math.fsum(need.time / size for need, size in parts),
        math.fsum(need.cache / size for need, size in parts),
        math.fsum(need.queue / size for need, size in parts),
    )

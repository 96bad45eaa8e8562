"""Which turns may queue now, and which are held until their session is resident.

An agent sends its whole history every turn. Once the contexts outgrow the pool, each is evicted just
before its next turn, and the engine does little but prefill. The cure is that for any thrashing: run the
sessions whose working sets fit, and let the others wait whole.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import nlargest
from typing import NamedTuple

from kvgate_policies import tuning
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import Priority, Request
from kvgate_policies.sessions import rotation
from kvgate_policies.sessions.residents import Context, ResidentSet
from kvgate_policies.sessions.rotation import HeldTurn
from kvgate_policies.sessions.table import Session, SessionTable
from kvgate_policies.settings import Settings

_REVIEW_EVERY_STEPS = 4
"""Bounds the work: a review walks every resident and every held turn."""
_ROOMIEST_TRIED = 3


class Review(NamedTuple):
    entered: list[Request]
    refused: list[Request]


class SessionAdmission:
    def __init__(self, endpoints: Endpoints) -> None:
        self.held: dict[Request, HeldTurn] = {}
        self.residents: dict[Endpoint, ResidentSet] = {}
        self.next_review_s = math.inf
        self._endpoints = endpoints
        self._table = SessionTable()
        self._turns: dict[Request, Session] = {}

    # A turn's life

    def begin_turn(self, request: Request, settings: Settings, now_s: float) -> bool:
        """Whether the request must be held. If its session is resident, it is given that endpoint."""
        self.held.pop(request, None)
        request.session_endpoint = None
        prompts = request.cost.prompts
        if not (settings.sessions.enabled and len(prompts) == 1 and prompts[0].block_hashes):
            return False
        if not (request.cost.reads_cache and any(self._iter_pools(request, now_s))):
            return False
        if request not in self._turns:
            self._turns[request] = self._table.begin_turn(request, prompts[0].block_hashes)
        session = self._turns[request]
        request.session_serial = session.serial
        if not session.pauses.keep_s:  # this kind of client does not come back, so it is no agent
            return False
        pools = self._pools_for(request, now_s)
        self.next_review_s = min(self.next_review_s, now_s + _review_gap_s(pools[0].endpoint))
        if turn := self._enter_or_hold(request, session, pools, settings, now_s):
            session.waiting_since_s = min(session.waiting_since_s, request.arrived_s)
            self.held[request], self.next_review_s = turn, now_s
        return turn is not None

    def let_through(self, request: Request) -> None:
        """It runs although its session is not resident."""
        self.held.pop(request, None)

    def note_admitted(self, request: Request, endpoint: Endpoint) -> None:
        if request.session_endpoint and endpoint in self.residents:
            self.residents[endpoint].audit.expect(request.cost.prompt_tokens, endpoint.cached_tokens(request))

    def end_turn(self, request: Request, now_s: float, *, answered_by: Endpoint | None) -> None:
        self.held.pop(request, None)
        if (session := self._turns.pop(request, None)) is None:
            return
        session.turn, session.idle_since_s = None, now_s
        if answered_by:
            session.is_under_way = True
            session.pause = session.pauses.begin(now_s, answered_by.refill_s(request.cost.prompt_tokens))

    def review(self, now_s: float) -> Review:
        """Let in the held turns that have room or are due, pausing residents for them as needed."""
        self.drop_departed(now_s)
        for pool in self.residents.values():
            pool.measure(now_s)
            growth_tokens = (tuning.RESIDENT_LIMIT - tuning.RESIDENT_FILL) * pool.capacity_tokens
            rotation.make_room(pool, -growth_tokens)
        by_model: defaultdict[str, list[HeldTurn]] = defaultdict(list)
        for turn in self.held.values():
            by_model[turn.request.model].append(turn)
        for turns in by_model.values():
            rotation.plan_entries(turns)
        entered = list(self._let_in(now_s))
        refused = [request for turns in by_model.values() for request in self._turn_away(turns, now_s)]
        in_use = [each for each, pool in self.residents.items() if pool.members or self.held]
        self.next_review_s = now_s + min((_review_gap_s(each) for each in in_use), default=math.inf)
        return Review(entered, refused)

    def drop_departed(self, now_s: float) -> None:
        self.residents = {each: pool for each, pool in self.residents.items() if each.is_open}
        for pool in self.residents.values():
            pool.drop_departed(now_s)

    # Questions

    def is_under_way(self, request: Request) -> bool:
        """Whether it is a later turn of a session that is worth keeping. Half a job is worth nothing."""
        session = self._turns.get(request)
        return session is not None and session.is_under_way and session.pauses.keep_s > 0

    def next_entry_s(self, model: str) -> float:
        """When a session that waits will have been let in, which is the soonest that another might wait."""
        entries_s = (turn.enter_by_s for turn in self.held.values() if turn.request.model == model)
        return min(entries_s, default=math.inf)

    def check_invariants(self) -> None:
        assert all(session.turn is request for request, session in self._turns.items())
        assert all(request.is_queued and request in self._turns for request in self.held)
        for pool in self.residents.values():
            pool.check_invariants()

    # Entering

    def _enter_or_hold(
        self, request: Request, session: Session, pools: list[ResidentSet], settings: Settings, now_s: float
    ) -> HeldTurn | None:
        context = Context.of(request)
        home = next((pool for pool in pools if session in pool.members), None)
        is_paused = home is not None and home.members[session].is_leaving
        home = home or next((pool for pool in pools if pool.has_parent_of(context, session)), None)
        if home and not is_paused:
            self._enter(request, home, now_s)
            return None

        warmest = max(pools, key=lambda pool: pool.endpoint.cached_tokens(request)).endpoint.id
        pool = _best_pool({pool: pool.room_tokens for pool in pools}, request, session, warmest)
        rivals = [
            other
            for other in self.held.values()
            if other.request.model == request.model and other.request.priority <= request.priority
        ]
        if not rivals and not is_paused and pool.new_tokens(context, session) <= pool.free_tokens:
            self._enter(request, pool, now_s)
            return None

        turn = HeldTurn.of(request, session, pool, len(pools), settings)
        # A short history evicts little, and may be a person's. It runs without becoming resident.
        is_short = turn.rebuild_s < tuning.BYSTANDER_STEPS * pool.endpoint.latency.bare_step_s
        is_welcome = session.is_under_way or rotation.load([turn, *rivals]) <= tuning.ROTATION_SHARE
        return None if is_short and is_welcome else turn

    def _let_in(self, now_s: float) -> Iterator[Request]:
        """Those that are due go first, and the rest by class, by their tenant's share, and by age."""
        tenant_tokens = sum((pool.tenant_tokens for pool in self.residents.values()), Counter[str]())

        def order(turn: HeldTurn) -> tuple[float, Priority, float, float]:
            session, due_s = turn.session, turn.enter_by_s if turn.is_due(now_s) else math.inf
            share = tenant_tokens[session.tenant.name] / session.tenant.weight
            return due_s, session.priority, share, session.waiting_since_s

        promised: Counter[ResidentSet] = Counter()  # the room that those ahead are waiting for
        rooms: dict[ResidentSet, float] = {}
        pools_for: dict[tuple[str, str | None], list[ResidentSet]] = {}
        for turn in sorted(self.held.values(), key=order):
            request, session = turn.request, turn.session
            if (pools := pools_for.get((request.model, request.backend))) is None:
                pools = pools_for[request.model, request.backend] = self._pools_for(request, now_s)
                rooms |= {pool: pool.room_tokens - promised[pool] for pool in pools}
            if not pools:
                yield request
                continue
            if not turn.is_due(now_s) and all(pool in promised for pool in pools):
                continue
            pool = _best_pool(
                {pool: rooms[pool] for pool in pools}, request, session, request.estimate.cached_on
            )
            new_tokens = 0 if session in pool.members else pool.new_tokens(turn.context, session)
            needed_tokens = promised[pool] + new_tokens
            if needed_tokens > pool.free_tokens and (turn.is_due(now_s) or rotation.outranks(turn, pool)):
                rotation.make_room(pool, needed_tokens, session.priority)
            if needed_tokens <= pool.free_tokens or turn.enter_by_s <= now_s or not pool.staying:
                self._enter(request, pool, now_s)
                yield request
            else:
                promised[pool] += new_tokens
            rooms[pool] = pool.room_tokens - promised[pool]

    def _turn_away(self, turns: list[HeldTurn], now_s: float) -> Iterator[Request]:
        """New sessions, the newest first, while rotation would take too much of the engines' time."""
        turns = [each for each in turns if each.request in self.held and not each.is_batch]
        load = rotation.load(turns)
        for turn in reversed(turns):
            if turn.session.is_under_way or rotation.may_be_compacted(turn, load, now_s):
                continue
            pools = self._pools_for(turn.request, now_s)
            if load > tuning.ROTATION_SHARE and not any(rotation.outranks(turn, pool) for pool in pools):
                load -= turn.rotation_load
                turn.session.was_refused = True
                yield turn.request

    def _enter(self, request: Request, pool: ResidentSet, now_s: float) -> None:
        self.held.pop(request, None)
        session = self._turns[request]
        for other in self.residents.values():
            if other is not pool and session in other.members:
                other.drop(session)
        pool.keep(session, Context.of(request), now_s)
        session.waiting_since_s, request.session_endpoint = math.inf, pool.endpoint.id

    def _pools_for(self, request: Request, now_s: float) -> list[ResidentSet]:
        return list(self._iter_pools(request, now_s))

    def _iter_pools(self, request: Request, now_s: float) -> Iterator[ResidentSet]:
        """Those that could serve it, and where keeping a context is of any use."""
        for endpoint in self._endpoints.open_for(request):
            if endpoint not in self.residents:
                self.residents[endpoint] = ResidentSet(endpoint)
            if endpoint.config.prefix_caching and self.residents[endpoint].audit.allows(now_s):
                yield self.residents[endpoint]


def _best_pool(
    rooms: dict[ResidentSet, float], request: Request, session: Session, cached_on: EndpointId | None
) -> ResidentSet:
    """One with room, by its cache and its emptiness; failing that, the one with most room to come."""
    context = Context.of(request)
    pools = nlargest(_ROOMIEST_TRIED, rooms, key=rooms.__getitem__)
    pools += [pool for pool in rooms if session in pool.members or pool.endpoint.id is cached_on]

    def key(pool: ResidentSet) -> tuple[float, float]:
        uncached_share = 1 - pool.endpoint.cached_tokens(request) / context.tokens
        short_tokens = max(pool.new_tokens(context, session) - rooms[pool], 0)
        return short_tokens, uncached_share + pool.tokens / pool.endpoint.config.tokens

    return min(pools, key=key) if len(pools) > 1 else pools[0]


def _review_gap_s(endpoint: Endpoint) -> float:
    return _REVIEW_EVERY_STEPS * endpoint.latency.bare_step_s

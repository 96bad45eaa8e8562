"""One pass over the queue: who starts where, whose next slice goes, and who cannot make it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgate_policies import pacing, refusals
from kvgate_policies.appraisal import quote
from kvgate_policies.books.engine import Engine
from kvgate_policies.books.ledger import Lease
from kvgate_policies.policy import Round
from kvgate_policies.queue import Queue, Waiter
from kvgate_policies.ticket import Decision, Reason, Refusal, Start, Ticket, Wait, Warm

_WARMING_STRETCH = 1.5
"""A sliced prompt lets others in between until it would take this many times as long as alone."""
_REST_PER_DRAIN = 2.0
"""After going first by age, a tenant may not again for this many times what that cost the others."""
_MAX_RESTING = 1024
_START_MARGIN = 0.1


class Offer(NamedTuple):
    round: Round
    lease: Lease
    prefill_s: float

    def start_by_s(self, waiter: Waiter) -> float:
        """The last moment for its prefill to begin."""
        engine = self.round.engine
        if not engine.speed.is_trusted:
            return waiter.due_s
        return waiter.due_s - pacing.first_token_s(engine, self.prefill_s) * (1 + _START_MARGIN)

    def is_late(self, waiter: Waiter, now_s: float) -> bool:
        engine = self.round.engine
        if waiter.due_s == float("inf") or engine.is_idle(now_s):
            return False
        return now_s + max(self.round.pace.backlog_s - engine.speed.lead_s, 0) > self.start_by_s(waiter)

    def is_ample(self, now_s: float) -> bool:
        """Whether it starts at once and whole, and takes too little for anyone to wait on the excess."""
        engine = self.round.engine
        return (
            self.prefill_s < self.round.pace.slice_s
            and engine.ledger.prompt_blocks + self.lease.blocks(0) < engine.pool.blocks / 2
            and self.round.verdict(self.lease, self.prefill_s) is Wait.NONE
        )


class Rests:
    """Keeps one tenant's big requests from holding the pool in one drain after another."""

    def __init__(self) -> None:
        self._until_s: OrderedDict[str, float] = OrderedDict()

    def is_resting(self, ticket: Ticket, now_s: float) -> bool:
        return now_s < self._until_s.get(ticket.tenant.name, now_s)

    def begin(self, waiter: Waiter, now_s: float) -> None:
        name = waiter.ticket.tenant.name
        drained_s = now_s - max(waiter.elder_s, self._until_s.pop(name, waiter.elder_s))
        self._until_s[name] = now_s + _REST_PER_DRAIN * (drained_s + waiter.engine_s)
        if len(self._until_s) > _MAX_RESTING:
            self._until_s.popitem(last=False)


@dataclass
class Dispatch:
    queue: Queue
    rests: Rests
    engines_for: Callable[[Ticket], list[Engine]]
    now_s: float
    last_arrival_s: float
    """Of the request before the newest, as a sign of whether more will come soon."""
    decisions: list[Decision] = field(default_factory=list)
    granted: list[tuple[Waiter, Engine]] = field(default_factory=list)
    hopeless: list[Waiter] = field(default_factory=list)
    unsafe: list[tuple[Waiter, Refusal]] = field(default_factory=list)
    _rounds: dict[Engine, Round] = field(default_factory=dict)

    @property
    def retry_s(self) -> float | None:
        return min((round_.retry_s for round_ in self._rounds.values() if round_.retry_s), default=None)

    def offers(self, waiter: Waiter, *, safe_only: bool = True) -> list[Offer]:
        """Soonest first token first, which favours a warm prefix; among near equals, the emptiest."""
        offers = []
        for engine in self.engines_for(waiter.ticket):
            lease = quote(waiter, engine)
            if not (safe_only and refusals.objection(lease, engine)):
                prefill_s = engine.speed.prefill_s(engine.work_left(lease))
                offers.append(Offer(self._round(engine), lease, prefill_s))
        return sorted(offers, key=self._burden_s) if len(offers) > 1 else offers

    def start_if_free(self, waiter: Waiter) -> bool:
        """Spare a request the queue when nobody is in it and its first choice has room."""
        offer = self.offers(waiter)[0]
        if (
            offer.is_late(waiter, self.now_s)
            or offer.round.verdict(offer.lease, offer.prefill_s) is not Wait.NONE
        ):
            return False
        self._place(waiter, offer)
        return True

    def start_regardless(self, waiter: Waiter) -> tuple[Engine, Reason | Wait | None]:
        """For `observe`: return where it went, and why an enforcing gate would not have let it."""
        offer = (self.offers(waiter) or self.offers(waiter, safe_only=False))[0]
        round_, lease, prefill_s = offer
        wait = round_.verdict(lease, prefill_s)
        late = offer.is_late(waiter, self.now_s) or (
            wait is Wait.MEMORY and not round_.could_fit_by(lease, offer.start_by_s(waiter))
        )
        round_.engine.take(lease, self.now_s)
        round_.engine.send(lease, self.now_s)
        return round_.engine, Reason.DEADLINE if late else None if wait is Wait.NONE else wait

    def serve_queue(self) -> None:
        """Offer places until a whole front has been passed over."""
        while self.queue:
            front = self._front()
            ahead_s: dict[str, float] = {}
            placed = [self._serve(waiter, may_drain, ahead_s) for waiter, may_drain in front]
            if not any(placed) or len(self.queue) == placed.count(False):
                return

    def _place(self, waiter: Waiter, offer: Offer) -> None:
        engine, lease = offer.round.engine, offer.lease
        engine.take(lease, self.now_s)
        self.granted.append((waiter, engine))
        alone_s = pacing.first_token_s(engine, offer.prefill_s)
        lease.due_s = waiter.due_s
        lease.hoped_s = min(waiter.due_s, self.now_s + _WARMING_STRETCH * alone_s)
        self._send(offer)

    def feed_slices(self, engine: Engine) -> None:
        for lease in sorted(engine.warming, key=lambda lease: lease.hoped_s):
            if lease in engine.pipeline:
                continue
            offer = Offer(self._round(engine), lease, engine.speed.prefill_s(engine.work_left(lease)))
            if offer.round.hold_for(offer.prefill_s):
                return
            self._send(offer)

    def _front(self) -> list[tuple[Waiter, bool]]:
        """Who is next, and whether each may have room made for it.

        A small request always may, as that is quick. A big one must be owed it: by its class or its
        tenant's turn, or by having waited, which also takes it to the front of its class.
        """
        ranked = self.queue.front()
        last = ranked[-1][0]
        front = [(waiter, not waiter.is_big or standing.outranks(last)) for standing, waiter in ranked]
        elders = self.queue.elders(self.now_s)
        if elder := next((e for e in elders if not self.rests.is_resting(e.ticket, self.now_s)), None):
            front = [entry for entry in front if entry[0] is not elder]
            betters = sum(waiter.ticket.priority < elder.ticket.priority for waiter, _ in front)
            front.insert(betters, (elder, True))
        return front

    def _serve(self, waiter: Waiter, may_drain: bool, ahead_s: dict[str, float]) -> bool:
        """Return whether it has left the queue."""
        ticket = waiter.ticket
        engines = self.engines_for(ticket)
        if not engines:
            ticket.waited_for = Wait.BACKEND
            return False
        if not all(self._round(engine).is_closed for engine in engines):
            if self._try_offers(waiter, may_drain):
                return True
        else:
            ticket.waited_for = self._round(engines[0]).closed_by
        if ticket.waited_for is Wait.PREFILL and waiter.due_s < float("inf"):
            queued_s = ahead_s.get(ticket.model, 0.0)
            if engines[0].speed.is_trusted and self.now_s + queued_s + waiter.prefill_s > waiter.due_s:
                return self._give_up(waiter)
            ahead_s[ticket.model] = queued_s + _AHEAD_SHARE * waiter.prefill_s / len(engines)
        return False

    def _try_offers(self, waiter: Waiter, may_drain: bool) -> bool:
        offers, reachable, warmest = self.offers(waiter), False, None
        waited_s = self.now_s - waiter.ticket.arrived_s
        for offer in offers:
            round_, start_by_s = offer.round, offer.start_by_s(waiter)
            if offer.is_late(waiter, self.now_s):
                continue
            if warmest and offer.prefill_s - warmest.prefill_s > max(waited_s, round_.pace.slice_s):
                break  # waiting for the cached prefix has so far cost less than computing it again
            wait = round_.verdict(offer.lease, offer.prefill_s, start_by_s)
            if wait is Wait.NONE:
                self.queue.charge(waiter.ticket, waiter.tokens)
                self.queue.remove(waiter)
                if may_drain and waiter.elder_s <= self.now_s:
                    self.rests.begin(waiter, self.now_s)
                self._place(waiter, offer)
                return True
            if not reachable:
                waiter.ticket.waited_for = wait
            if wait is not Wait.MEMORY or round_.could_fit_by(offer.lease, start_by_s):
                reachable, warmest = True, warmest or offer
        if not offers:  # the scratch budget has shrunk, or the only pool big enough has closed
            engine = self.engines_for(waiter.ticket)[0]
            refusal = refusals.objection(quote(waiter, engine), engine)
            assert refusal
            self.queue.remove(waiter)
            self.unsafe.append((waiter, refusal))
            return True
        if not reachable:
            return self._give_up(waiter)
        if may_drain:
            any(offer.round.make_room(offer.lease, offer.start_by_s(waiter)) for offer in offers)
        return False

    def _give_up(self, waiter: Waiter) -> bool:
        self.queue.remove(waiter)
        self.hopeless.append(waiter)
        return True

    def _send(self, offer: Offer) -> None:
        round_, lease, prefill_s = offer
        engine = round_.engine
        if round_.should_slice(lease, prefill_s) and (cut := round_.pace.next_cut(lease, prefill_s)):
            engine.send_slice(lease, cut, self.now_s)
            self.decisions.append(Warm(lease.ticket, engine.id, cut))
        else:
            engine.send(lease, self.now_s)
            self.decisions.append(Start(lease.ticket, engine.id))

    def _round(self, engine: Engine) -> Round:
        if engine not in self._rounds:
            engine.advance(self.now_s)
            self._rounds[engine] = Round(engine, self.now_s, self.last_arrival_s)
        return self._rounds[engine]

    def _burden_s(self, offer: Offer) -> float:
        engine = offer.round.engine
        fullness = (
            engine.ledger.prompt_blocks + engine.ledger.fresh_blocks(offer.lease)
        ) / engine.pool.blocks
        return offer.round.pace.backlog_s + offer.prefill_s + fullness * _FULL * offer.round.pace.slice_s


_AHEAD_SHARE = 0.5
_FULL = 1.0

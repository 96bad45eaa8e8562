"""Whether a request may start on an engine now. The rules read the books and never change them.

Waiters are offered a place best first. One that is refused a place can limit those behind it: by
closing the engine for this round, or by having room set aside that they must not take.
"""

import math

from kvgate_policies import pacing
from kvgate_policies.books.engine import Engine
from kvgate_policies.books.forecast import Claim, Outlook, Room
from kvgate_policies.books.ledger import Lease
from kvgate_policies.scratch import has_spike
from kvgate_policies.settings import Policy
from kvgate_policies.ticket import Priority, Wait

_DEVIATIONS = 1.3
"""How far above the expected use of the pool to plan, when a preemption would break a service level."""
_DEVIATIONS_WITHOUT_SLO = 1.0
_HOPEFUL_DEVIATIONS = -2.0
"""A request is refused early only if even this much luck would not make room in time."""
_BATCH_SHARE = 0.8
"""What `batch` may fill while other traffic is about, so that an arrival finds room at once."""
_URGENT_SLICES = 2.0
_FILL = 0.99
_FOREGROUND_S = 60.0
_FORECASTS_PER_ROUND = 4


def deviations(engine: Engine) -> float:
    return _DEVIATIONS_WITHOUT_SLO if engine.settings.slo.stall_s is None else _DEVIATIONS


class Round:
    """One pass over the queue, for one engine."""

    def __init__(self, engine: Engine, now_s: float, last_arrival_s: float) -> None:
        self.engine = engine
        self.pace = pacing.Pace(engine, now_s)
        self.retry_s: float | None = None
        """When waiting alone, with no event, will have helped."""
        self._now_s = now_s
        self._quiet_s = now_s - last_arrival_s
        self.closed_by = Wait.NONE
        self._aside: Room | None = None
        self._blocked: tuple[Lease, Claim] | None = None
        self._hopeful: Outlook | None = None
        self._foreground_waits = False
        self._spike_waits = False
        self._forecasts_left = _FORECASTS_PER_ROUND

    @property
    def is_closed(self) -> bool:
        return self.closed_by is not Wait.NONE

    def verdict(self, lease: Lease, prefill_s: float, start_by_s: float = math.inf) -> Wait:
        if self.engine.is_idle(self._now_s):
            return Wait.NONE  # so that no wrong estimate can lock traffic out
        is_batch = lease.ticket.priority is Priority.BATCH
        if is_batch and self._foreground_waits:
            return Wait.TURN
        if self.is_closed:
            return self.closed_by
        wait = (
            self._check_share(lease)
            or self._check_scratch(lease)
            or self._check_slots()
            or self._check_pace(lease, prefill_s, start_by_s)
            or self._check_memory(lease)
        )
        self._foreground_waits |= not is_batch and wait not in (None, Wait.SHARE)
        return wait or Wait.NONE

    def make_room(self, lease: Lease, start_by_s: float) -> bool:
        """Keep later waiters out of the way of one that lacked memory, if it can then start in time."""
        if self._aside or not self._blocked or self._blocked[0] is not lease:
            return False
        engine = self.engine
        forecast = engine.forecast(self._now_s)
        room = forecast.room_for(self._blocked[1], self._capacity(lease), deviations(engine))
        expected = forecast.room_for(self._blocked[1], self._capacity(lease), 0)
        if self._now_s + expected.steps * engine.speed.step_s > start_by_s:
            return False
        # A promise never moves later, or those who pass could put it off for ever.
        lease.promised_step = min(lease.promised_step, engine.clock.steps + room.steps)
        self._aside = Room(lease.promised_step - engine.clock.steps, room.blocks)
        return True

    def could_fit_by(self, lease: Lease, start_by_s: float) -> bool:
        engine = self.engine
        if start_by_s == float("inf") or engine.footprint or not engine.speed.is_trusted:
            return True
        if self._hopeful is None:
            self._hopeful = engine.forecast(self._now_s).outlook(_HOPEFUL_DEVIATIONS)
        blocks = min(
            lease.blocks(0) - engine.ledger.spans_held(lease) * lease.span_blocks, engine.pool.blocks
        )
        steps = self._hopeful.steps_until(engine.pool.blocks - blocks)
        return self._now_s + steps * engine.speed.step_s <= start_by_s

    def should_slice(self, lease: Lease, prefill_s: float) -> bool:
        engine = self.engine
        others_come = len(engine.ledger.leases) > 1 or self._quiet_s < 4 * prefill_s
        someone_gains = engine.clock.has_streams or (others_come and engine.settings.slo.ttft_s is not None)
        return self.pace.should_slice(lease, prefill_s, contended=someone_gains)

    def hold_for(self, prefill_s: float) -> bool:
        """Whether pacing holds a prefill back, noting until when."""
        delay_s = self.pace.delay_s(prefill_s)
        if delay_s:
            retry_s = self._now_s + max(delay_s, self.engine.speed.step_s / 2)
            self.retry_s = min(retry_s, self.retry_s or retry_s)
        return delay_s > 0

    def _check_share(self, lease: Lease) -> Wait | None:
        tenant, engine = lease.ticket.tenant, self.engine
        if tenant.pool_share >= 1:
            return None
        held = sum(
            other.blocks(other.produced(engine.clock.steps))
            for other in engine.ledger.leases.values()
            if other.ticket.tenant.name == tenant.name
        )
        return (
            Wait.SHARE if held and held + lease.blocks(0) > tenant.pool_share * engine.pool.blocks else None
        )

    def _check_scratch(self, lease: Lease) -> Wait | None:
        price = lease.price
        if (self._spike_waits and has_spike(price)) or not self.engine.scratch.fits(price):
            self._spike_waits = True  # or a stream of small spikes would starve a big one
            return Wait.SCRATCH
        return None

    def _check_slots(self) -> Wait | None:
        engine, limit = self.engine, self.engine.sequence_limit
        # One beyond the limit keeps the engine fed, and shows if the limit was inferred wrongly.
        if limit is not None and engine.ledger.sequences + engine.readings.strangers(self._now_s) > limit:
            self.closed_by = Wait.SLOTS
        elif engine.readings.is_backed_up(self._now_s):
            self.closed_by = Wait.MEMORY
        return self.closed_by if self.is_closed else None

    def _check_pace(self, lease: Lease, prefill_s: float, start_by_s: float) -> Wait | None:
        if self.hold_for(prefill_s):
            self.closed_by = Wait.PREFILL
            return Wait.PREFILL
        if self.engine.warming:
            sliced = self.should_slice(lease, prefill_s)
            urgent = start_by_s - self._now_s < _URGENT_SLICES * self.pace.slice_s
            if not self.pace.spares_the_warming(prefill_s, sliced=sliced, urgent=urgent):
                return Wait.PREFILL
        return None

    def _check_memory(self, lease: Lease) -> Wait | None:
        engine, capacity = self.engine, self._capacity(lease)
        if not (self._aside or engine.footprint or engine.readings.strangers(self._now_s)):
            worst = engine.ledger.worst_blocks + lease.blocks(lease.answer_limit)
            if worst + engine.readings.unexplained_blocks(self._now_s) <= capacity:
                return None
        forecast, spans_held = engine.forecast(self._now_s), engine.ledger.spans_held(lease)
        if self._blocked and not engine.footprint:
            fresh = lease.blocks(0) - spans_held * lease.span_blocks
            if forecast.blocks_now + fresh > capacity:
                return Wait.MEMORY
        if not self._forecasts_left:
            return Wait.MEMORY
        claim = forecast.claim(lease, spans_held)
        if forecast.fits(claim, capacity, deviations(engine), self._aside):
            return None
        self._forecasts_left -= 1
        self._blocked = lease, claim
        return (
            Wait.DRAIN if self._aside and forecast.fits(claim, capacity, deviations(engine)) else Wait.MEMORY
        )

    def _capacity(self, lease: Lease) -> float:
        engine = self.engine
        yields = lease.ticket.priority is Priority.BATCH and self._now_s - engine.foreground_s < _FOREGROUND_S
        share = _BATCH_SHARE if yields else 1.0
        if engine.footprint and engine.settings.policy is Policy.STRICT:
            share *= 0.9  # a fitted cost is not a bound
        return engine.pool.blocks * share * _FILL

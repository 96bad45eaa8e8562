"""How much prefill an engine can take now, and in what pieces.

Prefill and decode share every step, so each second of prefill delays every running answer by a second.
All sizes here are times, turned into tokens by the engine's learned speed.
"""

from functools import cached_property

from kvgate_policies.books.engine import Engine
from kvgate_policies.books.ledger import Lease, Stage
from kvgate_policies.settings import Slo

_SLICE_STEPS = 24
"""With no service levels to go by, a slice lasts as long as this many decode steps."""
_MIN_SLICE_STEPS = 8
"""Below this, a slice's round trip costs more than it gains."""
_MIN_SLICE_LEADS = 4
_SLICE_SHARE_OF_TTFT = 0.3
_SLICE_SHARE_OF_STALL = 0.5
_LOOKAHEAD = 3.0
"""The next prefill is sent this many leads before the last one ends, to arrive just in time."""
_BATCHED_SHARE = 0.25
_MARGIN_TOKENS = 1.5
_DECODE_SHARE = 0.9
"""Of `tpot_s`, which leaves a little for prefill and for contexts to grow."""
_MAX_WARMING = 2
_WARMING_MARGIN = 0.5


def slice_s(engine: Engine) -> float:
    """The longest that one prefill may hold everyone else up."""
    slo, speed = engine.settings.slo, engine.speed
    bounds = [
        level * share
        for level, share in ((slo.ttft_s, _SLICE_SHARE_OF_TTFT), (slo.stall_s, _SLICE_SHARE_OF_STALL))
        if level
    ]
    bound_s = min(bounds, default=_SLICE_STEPS * speed.bare_step_s)
    return max(bound_s, _MIN_SLICE_STEPS * speed.bare_step_s, _MIN_SLICE_LEADS * speed.lead_s)


def first_token_s(engine: Engine, prefill_s: float) -> float:
    """How long a prefill takes from its turn to its first token, with the gaps that others need."""
    speed, tpot_s = engine.speed, engine.settings.slo.tpot_s
    gaps_s = int(prefill_s / slice_s(engine)) * speed.lead_s
    if tpot_s and gaps_s and engine.clock.sequences:
        gaps_s = max(gaps_s, prefill_s * min(engine.step_s / tpot_s, 1.0))
    return speed.lead_s + prefill_s + gaps_s


def catch_up_s(engine: Engine, slo: Slo) -> float:
    """What each decode step wins back for an answer that is behind."""
    return max((slo.tpot_s or 0.0) - engine.step_s, 0.0)


class Pace:
    """One engine's room for prefill at one moment."""

    def __init__(self, engine: Engine, now_s: float) -> None:
        self._engine = engine
        self._now_s = now_s
        self.slice_s = slice_s(engine)

    @property
    def backlog_s(self) -> float:
        return self._engine.pipeline.backlog_s(self._now_s)

    @cached_property
    def _slack_s(self) -> float:
        """How much more delay the answer closest to missing `tpot_s` can bear."""
        engine, slo = self._engine, self._engine.settings.slo
        if slo.tpot_s is None or slo.tpot_s <= engine.speed.bare_step_s:
            return float("inf")  # there is no level, or no pacing could meet it
        tpot_s, gain_s, steps = slo.tpot_s, catch_up_s(engine, slo), engine.clock.steps
        # With no stall allowed, a new answer has no slack at all; it is lent a slice's worth.
        offset_s = self._now_s + _MARGIN_TOKENS * tpot_s - max(2 * self.slice_s - (slo.stall_s or 0.0), 0.0)
        least_s, hopeless_s = float("inf"), -2 * self.slice_s
        for lease in engine.ledger.leases.values():
            if lease.stage is Stage.ANSWERING:
                produced = steps - lease.first_step + 1
                slack_s = lease.due_s + tpot_s * produced - offset_s
                if lease.sure_tokens > produced:
                    slack_s += gain_s * (lease.sure_tokens - produced)
                if hopeless_s < slack_s < least_s:
                    least_s = slack_s
        return least_s

    def delay_s(self, prefill_s: float) -> float:
        """How long a prefill must wait before it is sent; zero if it can go now."""
        engine, backlog_s = self._engine, self.backlog_s
        speed, slo = engine.speed, engine.settings.slo
        probe_s = engine.pipeline.awaited_since_s + self.slice_s - self._now_s
        if slo.ttft_s is not None and not speed.is_trusted and probe_s > 0:
            return probe_s  # until the speed is known, prefills go one at a time and each measures it
        burst_s = min(prefill_s, self.slice_s)
        # Little waits inside the engine, so that the order stays the gate's to decide.
        allowed_s = max(
            min(_LOOKAHEAD * speed.lead_s, self.slice_s / 2), _BATCHED_SHARE * self.slice_s - burst_s
        )
        if slo.ttft_s is None and not engine.clock.has_streams:
            allowed_s = 2 * self.slice_s  # nobody gains by it here, so the engine is never left short
        if backlog_s > allowed_s:
            return backlog_s - allowed_s
        shortfall_s = backlog_s + burst_s - self._slack_s
        if shortfall_s > 0 and burst_s > engine.step_s:
            return backlog_s + engine.step_s * shortfall_s / max(catch_up_s(engine, slo), engine.step_s)
        return 0.0

    def keeps_steps_short(self, lease: Lease) -> bool:
        """Each sequence slows every step, and no pacing could save a batch that decodes too slowly."""
        engine, speed, tpot_s = self._engine, self._engine.speed, self._engine.settings.slo.tpot_s
        if tpot_s is None or speed.step_s(lease.context_tokens) > _DECODE_SHARE * tpot_s:
            return True
        context_tokens = engine.clock.context_tokens + engine.pipeline.context_tokens + lease.context_tokens
        return speed.step_s(context_tokens) <= _DECODE_SHARE * tpot_s

    def can_slice(self, lease: Lease, prefill_s: float) -> bool:
        engine = self._engine
        return (
            prefill_s > 1.25 * self.slice_s
            and lease.sliceable
            and engine.settings.slices
            and engine.speed.is_trusted
            and engine.slices.allows(self._now_s)
        )

    def next_cut(self, lease: Lease, prefill_s: float) -> int | None:
        """Where its next slice ends: one past a block boundary, as hits are whole blocks short of the end."""
        engine = self._engine
        start, block_tokens = engine.cached_tokens(lease), engine.pool.block_tokens
        even_s = prefill_s / -(-prefill_s // self.slice_s)
        blocks = max(
            (start + engine.speed.tokens_within(start, even_s)) // block_tokens, start // block_tokens + 1
        )
        cut = blocks * block_tokens + 1
        return cut if cut < lease.longest_prompt_tokens else None

    def spares_the_warming(self, prefill_s: float, *, sliced: bool, urgent: bool) -> bool:
        """Whether a newcomer may go ahead of the long prompts that are being fed in."""
        engine = self._engine
        if sliced and len(engine.warming) >= _MAX_WARMING:
            return False
        ready_s = self._now_s + self.backlog_s + first_token_s(engine, prefill_s)
        for lease in sorted(engine.warming, key=lambda lease: lease.hoped_s):
            left_s = engine.prefill_s(lease)
            ready_s += first_token_s(engine, left_s)
            by_s = lease.due_s - _WARMING_MARGIN * self.slice_s
            if ready_s > (by_s if urgent else min(by_s, lease.hoped_s)) or (sliced and prefill_s > left_s):
                return False
        return True

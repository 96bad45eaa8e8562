"""When a waiting session must enter, and which resident is paused to make room for it.

Each rotation costs a whole prefill, so it happens as seldom as the bound on waiting allows.
"""

import math
from dataclasses import dataclass
from operator import attrgetter

from kvgate_policies import tuning
from kvgate_policies.predictors.latency import Work
from kvgate_policies.request import Priority, Request
from kvgate_policies.sessions.pauses import Pause
from kvgate_policies.sessions.residents import Context, ResidentSet
from kvgate_policies.sessions.table import Session
from kvgate_policies.settings import Settings

_SDK_TIMEOUT_S = 600.0
"""The default of OpenAI's and Anthropic's clients."""


@dataclass(slots=True, eq=False)
class HeldTurn:
    request: Request
    session: Session
    context: Context
    own_tokens: int
    """The part of its context that no resident had as it came."""
    rebuild_s: float
    """The time to prefill that part."""
    max_wait_s: float
    """From its arrival to its first token."""
    engines: int
    predecessors: list[Pause]
    """For a first turn, the pauses that were open as it came. It may be one of those sessions, compacted."""
    enter_by_s: float = math.inf

    @classmethod
    def of(
        cls, request: Request, session: Session, pool: ResidentSet, engines: int, settings: Settings
    ) -> "HeldTurn":
        context, is_known = Context.of(request), session.is_under_way or session.was_refused
        predecessors = [] if is_known else session.pauses.open_at(request.arrived_s)
        own_tokens, max_wait_s = pool.new_tokens(context, session), _max_wait_s(request, pool, settings)
        rebuild_s = pool.endpoint.latency.prefill_s(Work.between(context.tokens - own_tokens, context.tokens))
        return cls(request, session, context, own_tokens, rebuild_s, max_wait_s, engines, predecessors)

    @property
    def is_batch(self) -> bool:
        return self.request.is_background

    @property
    def rotation_load(self) -> float:
        """The share of each engine's time that it takes to rebuild such a context once in every wait."""
        return self.rebuild_s / self.max_wait_s / self.engines

    def is_due(self, now_s: float) -> bool:
        """Whether a resident must be paused for it now, as one takes about a pause to leave."""
        return self.enter_by_s - self.session.pauses.keep_s <= now_s


def load(held: list[HeldTurn]) -> float:
    """Batch sessions are not counted, as they wait for whatever room there is."""
    return sum(turn.rotation_load for turn in held if not turn.is_batch)


def plan_entries(held: list[HeldTurn]) -> None:
    """Set when each must enter, leaving time for its own rebuild and for those that fall due soon after."""
    keeps_up = sum(turn.rotation_load for turn in held) <= tuning.ROTATION_SHARE
    for turn in held:
        request = turn.request
        # An offline job finishes soonest if its sessions wait, as long as no client would give up.
        is_patient = turn.is_batch and request.client_timeout_s is None and not keeps_up
        # A new session with a deadline is refused by then, and displaces nobody.
        is_refusable = request.estimate.deadline_s < math.inf
        turn.enter_by_s = math.inf if is_patient or is_refusable else request.arrived_s + turn.max_wait_s
    next_s = math.inf
    for turn in sorted(held, key=attrgetter("enter_by_s"), reverse=True):
        takes_s = tuning.REBUILD_STRETCH * turn.rebuild_s
        turn.enter_by_s = next_s = min(turn.enter_by_s - takes_s, next_s - takes_s / turn.engines)


def may_be_compacted(turn: HeldTurn, load: float, now_s: float) -> bool:
    """Whether a first turn may carry on a session that fell silent as it came, with its history summarised.

    If one of those has not come back after the longest pause seen, it is taken to be this session.
    Under twice the load that rotation can bear, a silence vouches for only one newcomer.
    """
    is_strict = load > 2 * tuning.ROTATION_SHARE
    silent = [each for each in turn.predecessors if each.is_open and not (is_strict and each.has_successor)]
    if silent and now_s - turn.request.arrived_s > turn.session.pauses.longest_s:
        min(silent, key=attrgetter("has_successor")).has_successor = turn.session.is_under_way = True
    return bool(silent)


def make_room(pool: ResidentSet, tokens: float, priority: Priority = Priority.INTERACTIVE) -> None:
    """Pause residents, of no higher class than `priority`, until so much will be free."""
    while pool.room_tokens < tokens:
        resident = _next_to_pause(pool)
        if resident is None or resident.priority < priority:
            return
        pool.members[resident].is_leaving = True


def outranks(turn: HeldTurn, pool: ResidentSet) -> bool:
    """Whether a resident is of a lower class, or its tenant would have more even after giving way."""
    if (resident := _next_to_pause(pool)) is None:
        return False
    if turn.session.priority is not resident.priority:
        return turn.session.priority < resident.priority
    tokens_after = _weighted_tokens(pool, turn.session, pool.new_tokens(turn.context, turn.session))
    return tokens_after <= _weighted_tokens(pool, resident, -pool.own_tokens(resident))


def _next_to_pause(pool: ResidentSet) -> Session | None:
    """Of the lowest class's largest tenant, the longest resident that is between turns, or else any."""

    def key(session: Session) -> tuple[Priority, float, bool, float]:
        entered_s = pool.members[session].entered_s
        return session.priority, _weighted_tokens(pool, session), session.turn is None, -entered_s

    return max(pool.staying, key=key, default=None)


def _weighted_tokens(pool: ResidentSet, session: Session, change_tokens: int = 0) -> float:
    """Its tenant's share of the pool."""
    return (pool.tenant_tokens[session.tenant.name] + change_tokens) / session.tenant.weight


def _max_wait_s(request: Request, pool: ResidentSet, settings: Settings) -> float:
    """The bound on a turn's wait. One whose client's patience is unknown waits only while that pays."""
    wait_s = settings.sessions.max_wait_s
    if wait_s is None:
        wait_s = tuning.CLIENT_TIMEOUT_SHARE * _SDK_TIMEOUT_S
        if request.client_timeout_s is None and pool.refill_s:
            wait_s = min(wait_s, tuning.WAIT_REFILLS * pool.refill_s)
    if request.client_timeout_s is not None:
        wait_s = min(wait_s, tuning.CLIENT_TIMEOUT_SHARE * request.client_timeout_s)
    if request.is_background:
        return wait_s
    return min(wait_s, settings.queue.max_wait_s, request.slo.first_token_s(request.cost.prompt_tokens))

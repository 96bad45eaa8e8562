"""What a request will cost, and from that its line, its rank and when it expires.

A rank is a time: the last moment to start or, with no deadline, the first try, plus a handicap for the engine
time that the request takes. So cheap requests go first, and none is passed for longer than its handicap.
"""

import math
from operator import attrgetter, itemgetter

from kvgate_policies import tuning
from kvgate_policies.admission import rotation
from kvgate_policies.cache.tree import common_length
from kvgate_policies.decisions import Reason
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.predictors.latency import Work
from kvgate_policies.queue import door
from kvgate_policies.queue.waiting import Queue
from kvgate_policies.request import Estimate, Line, Request, Wait
from kvgate_policies.settings import Policy, QueueLimits


def estimate(
    request: Request,
    endpoints: list[Endpoint],
    queue: Queue,
    limits: QueueLimits,
    now_s: float,
    lacks_room: bool | None,
) -> Estimate:
    """By the endpoint that has most of its prompt cached."""
    if not endpoints:
        return Estimate(expires_s=min(_failover_at_s(request), timeout_at_s(request, limits)))
    endpoint, cached_tokens = _best_cached(request, endpoints)
    allocation, prefill_s = (
        endpoint.allocation_for(request),
        endpoint.prefill_s(request) + endpoint.copy_s(request),
    )

    output = request.output_lengths.curve.mean(allocation.min_tokens, allocation.max_tokens)
    pool_share = endpoint.kv_cache.new_blocks(allocation, output / 2) / endpoint.config.blocks
    share = min(max(pool_share, allocation.sequences / (endpoint.max_num_seqs or math.inf)), 1.0)
    engine_s = prefill_s + share * output * endpoint.step_s
    tokens = allocation.prompt_tokens + output * allocation.sequences

    sure_tokens = _sure_tokens(request, endpoint) if request.slo.tpot_s else 0.0
    may_be_late = request.is_mid_session or request.committed
    deadline_s = math.inf if may_be_late else _deadline_s(request, endpoint, sure_tokens)
    last_start_s = deadline_s - prefill_s * endpoint.latency.can_predict(allocation.prompt_tokens)
    rank = request.first_try_s + tuning.AGING_COSTS * engine_s
    if deadline_s < math.inf:
        # Not all may be served. Requests count and so do tokens, or long prompts would always lose.
        worth = 1 + tokens / (queue.mean_tokens or tokens or 1)
        rank = min(last_start_s, request.arrived_s + request.patience_s) + tuning.HANDICAP * engine_s / worth
    opening = (request.tenant.name, allocation.prompts[0][0]) if allocation.prompts else None
    plain = Estimate(
        Line.OTHER,
        rank,
        deadline_s,
        min(math.inf if request.is_promised else last_start_s, timeout_at_s(request, limits)),
        tokens,
        engine_s,
        token_s=share * endpoint.step_s / allocation.sequences,
        opening=opening,
        shared_s=_shared_s(request, opening and queue.first_with(opening), endpoint, cached_tokens),
        round_s=tuning.ROUND_STEPS * endpoint.latency.bare_step_s,
        sure_tokens=sure_tokens,
        is_big=share > tuning.BIG_POOL_SHARE,
        cached_on=endpoint.id if cached_tokens else None,
    )
    if not (lacks_room or rotation.is_turn(request, endpoint, now_s)):
        return plain
    need = rotation.need_of(request, endpoint)
    if lacks_room is None and not request.session_endpoint:
        lacks_room = not (
            need.is_slight and (door.is_taken_on(request) or door.crowding(request, queue) <= 1)
        )
    if lacks_room and endpoint.settings.policy is not Policy.OBSERVE:
        return _lacking_room(request, plain, need, endpoint, len(endpoints), output)
    if endpoint.is_quick(need.rebuild_s):
        return plain
    # In a closed loop no order shortens the mean wait, and that of arrival has the shortest worst one.
    return plain._replace(line=Line.TURN, rank=rank if deadline_s < math.inf else request.first_try_s)


def once_admitted(estimate: Estimate, now_s: float) -> Estimate:
    """However long it has waited, cheaper requests may go between its chunks for a while."""
    if estimate.deadline_s < math.inf:
        return estimate
    return estimate._replace(rank=now_s + tuning.AGING_COSTS * estimate.engine_s)


def timeout_at_s(request: Request, limits: QueueLimits) -> float:
    """When it has waited as long as any request may, or as its client will."""
    is_unlimited = request.is_background and Wait.SESSION in (request.waits_for, *request.waits.ended_s)
    limit_s = math.inf if is_unlimited else request.arrived_s + limits.max_wait_s
    if request.client_timeout_s is None or request.committed or request.is_promised:
        return limit_s
    return min(limit_s, request.arrived_s + tuning.CLIENT_TIMEOUT_SHARE * request.client_timeout_s)


def is_expected_in_time(request: Request, queue: Queue, now_s: float) -> bool:
    if request.estimate.line is Line.DOOR:
        return request.is_background or door.is_taken_on(request)
    if request.is_mid_session or not request.estimate.line.lacks_time:
        return True
    start_by_s = request.estimate.expires_s
    if request.estimate.line is Line.TURN and not request.is_background:
        # Later turns queue behind a new session's first, and must still be in time.
        start_by_s = min(start_by_s, request.arrived_s + tuning.ROTATION_SHARE * tuning.SDK_TIMEOUT_S)
    return queue.expected_start_s(request, now_s) <= start_by_s


def reason_at_expiry(request: Request, limits: QueueLimits) -> Reason:
    estimate = request.estimate
    if estimate.line is Line.DOOR and estimate.deadline_s == math.inf:
        return Reason.TOO_MANY_SESSIONS
    return Reason.QUEUE_TIMEOUT if timeout_at_s(request, limits) <= estimate.expires_s else Reason.DEADLINE


def _lacking_room(
    request: Request, plain: Estimate, need: rotation.Need, endpoint: Endpoint, engines: int, output: float
) -> Estimate:
    assert request.session is not None
    allowed_s = rotation.allowed_wait_s(request, endpoint)
    wait_s = min(allowed_s, tuning.CLIENT_TIMEOUT_SHARE * rotation.timeout_s(request))
    patience_s = tuning.CLIENT_TIMEOUT_SHARE * request.session.patience_s
    if patience_s < (1 - tuning.CLIENT_TIMEOUT_SHARE) * wait_s:  # a person's cancel, and no timeout
        patience_s = math.inf
    rebuild_s = tuning.REBUILD_STRETCH * need.rebuild_s
    held = plain._replace(
        lease_tokens=need.blocks * endpoint.config.block_tokens,
        entry_s=rebuild_s / engines,
        rotation_load=need.rebuild_s / min(wait_s, patience_s) / engines,
    )
    if not door.is_taken_on(request):
        # It waits a while for a place, and leaves the other half of its wait for getting in.
        leaves_s = math.inf if request.is_background else request.arrived_s + min(wait_s, patience_s) / 2
        expires_s = plain.expires_s if plain.deadline_s < math.inf else min(plain.expires_s, leaves_s)
        return held._replace(line=Line.DOOR, rank=request.first_try_s, expires_s=expires_s)
    # A lease takes about a pause to leave, and an unstreamed answer must have ended in time.
    takes_s = request.session.keep_s + rebuild_s + (0 if request.streamed else output * endpoint.step_s)
    due_s = min(request.first_try_s + wait_s, request.arrived_s + patience_s) - takes_s
    return held._replace(line=Line.ROOM, rank=due_s, overdue_s=request.first_try_s + allowed_s - rebuild_s)


def _shared_s(request: Request, other: Request | None, endpoint: Endpoint, cached_tokens: int) -> float:
    if other is None or not (theirs := other.cost.prompts[0].block_hashes):
        return 0.0
    tokens = (
        common_length(theirs, endpoint.allocation_for(request).prompts[0]) * request.cost.hash_block_tokens
    )
    return endpoint.latency.prefill_s(Work.between(cached_tokens, max(tokens, cached_tokens)))


def _best_cached(request: Request, endpoints: list[Endpoint]) -> tuple[Endpoint, int]:
    """Of equals the quickest, so that no slower one makes it seem late."""
    quickest_first = sorted(endpoints, key=attrgetter("latency.token_s"))
    if not (request.cost.prompts and request.cost.prompts[0].block_hashes):
        return quickest_first[0], 0
    return max(((each, each.cached_tokens(request)) for each in quickest_first), key=itemgetter(1))


def _failover_at_s(request: Request) -> float:
    """In an outage even a session's turn is refused within its deadline, so that it can go elsewhere."""
    may_be_late = request.committed or request.is_promised
    allowed_s = math.inf if may_be_late else request.slo.first_token_s(request.cost.prompt_tokens)
    return request.arrived_s + tuning.CLIENT_TIMEOUT_SHARE * allowed_s


def _sure_tokens(request: Request, endpoint: Endpoint) -> float:
    """The output that can be counted on to win back a late start. A stream is judged as it goes."""
    allocation = endpoint.allocation_for(request)
    likely = 0.0 if request.streamed else request.output_lengths.curve.at_least(tuning.UNSTREAMED_RISK)
    return min(max(likely, allocation.min_tokens), allocation.max_tokens)


def _deadline_s(request: Request, endpoint: Endpoint, sure_tokens: float) -> float:
    slo = request.slo
    deadline_s = request.arrived_s + slo.first_token_s(request.cost.prompt_tokens)
    if not request.streamed and slo.tpot_s is not None:
        # Only its end is timed, so it can start late by part of what its output will win back.
        gain_s = max(slo.tpot_s - max(endpoint.sampler.token_gap_s, endpoint.step_s), 0.0)
        deadline_s += slo.answer_s(0) / 2 + sure_tokens * gain_s
    return deadline_s

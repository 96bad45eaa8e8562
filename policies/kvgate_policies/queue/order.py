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
from kvgate_policies.endpoint.info import EndpointId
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
    endpoint, cached_on = _best_cached(request, endpoints)
    allocation, step_s = endpoint.allocation_for(request), endpoint.step_s
    prefill_s = endpoint.prefill_s(allocation) + endpoint.copy_s(request)
    output = request.output_lengths.curve.mean(allocation.min_tokens, allocation.max_tokens)
    pool_share = endpoint.kv_cache.new_blocks(allocation, output / 2) / endpoint.config.blocks
    share = min(max(pool_share, allocation.sequences / (endpoint.max_num_seqs or math.inf)), 1.0)
    engine_s = prefill_s + share * output * step_s
    estimate = Estimate(
        Line.OTHER,
        rank=request.first_try_s + tuning.AGING_COSTS * engine_s,
        expires_s=timeout_at_s(request, limits),
        tokens=allocation.prompt_tokens + output * allocation.sequences,
        engine_s=engine_s,
        token_s=share * step_s / allocation.sequences,
        round_s=tuning.ROUND_STEPS * endpoint.latency.bare_step_s,
        sure_tokens=_sure_tokens(request, endpoint) if request.slo.tpot_s else 0.0,
        is_big=share > tuning.BIG_POOL_SHARE,
        cached_on=cached_on,
    )
    if allocation.prompts:
        estimate.opening = request.tenant.name, allocation.prompts[0][0]
        if other := queue.first_with(estimate.opening):
            estimate.shared_s = _shared_s(request, other, endpoint)
    if request.slo.ttft_s is not None and not (request.is_mid_session or request.committed):
        _rank_by_deadline(request, estimate, endpoint, prefill_s, queue.mean_tokens)
    if not (lacks_room or rotation.is_turn(request, endpoint, now_s)):
        return estimate

    need = rotation.need_of(request, endpoint)
    if lacks_room is None and not request.session_endpoint:
        lacks_room = not (
            need.is_slight and (door.is_taken_on(request) or door.crowding(request, queue) <= 1)
        )
    if lacks_room and endpoint.settings.policy is not Policy.OBSERVE:
        estimate.is_hopeless = door.has_no_hope(request, queue)
        _line_up_for_room(request, estimate, need, endpoint, len(endpoints), output)
    elif not endpoint.is_quick(need.rebuild_s):
        estimate.line = Line.TURN
        # In a closed loop no order shortens the mean wait, and that of arrival has the shortest worst one.
        if estimate.deadline_s == math.inf:
            estimate.rank = request.first_try_s
    return estimate


def once_admitted(estimate: Estimate, now_s: float) -> None:
    """However long it has waited, cheaper requests may go between its chunks for a while."""
    if estimate.deadline_s == math.inf:
        estimate.rank = now_s + tuning.AGING_COSTS * estimate.engine_s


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
        start_by_s = min(start_by_s, request.arrived_s + tuning.FIRST_TURN_WAIT_S)
    return queue.expected_start_s(request, now_s) <= start_by_s


def reason_at_expiry(request: Request, limits: QueueLimits) -> Reason:
    estimate = request.estimate
    if estimate.line is Line.DOOR and estimate.deadline_s == math.inf:
        return Reason.TOO_MANY_SESSIONS
    return Reason.QUEUE_TIMEOUT if timeout_at_s(request, limits) <= estimate.expires_s else Reason.DEADLINE


def _rank_by_deadline(
    request: Request, estimate: Estimate, endpoint: Endpoint, prefill_s: float, mean_tokens: float
) -> None:
    estimate.deadline_s = last_start_s = _deadline_s(request, endpoint, estimate.sure_tokens)
    if endpoint.latency.can_predict(request.cost.prompt_tokens):
        last_start_s -= prefill_s
    # Not all may be served. Requests count and so do tokens, or long prompts would always lose.
    worth = 1 + estimate.tokens / (mean_tokens or estimate.tokens or 1)
    handicap_s = tuning.HANDICAP * estimate.engine_s / worth
    estimate.rank = min(last_start_s, request.arrived_s + request.patience_s) + handicap_s
    if not request.is_promised:
        estimate.expires_s = min(last_start_s, estimate.expires_s)


def _line_up_for_room(
    request: Request, held: Estimate, need: rotation.Need, endpoint: Endpoint, engines: int, output: float
) -> None:
    assert request.session is not None
    allowed_s = rotation.allowed_wait_s(request, endpoint)
    wait_s = min(allowed_s, tuning.CLIENT_TIMEOUT_SHARE * rotation.timeout_s(request))
    patience_s = tuning.CLIENT_TIMEOUT_SHARE * request.session.patience_s
    if patience_s < tuning.LEAST_PATIENCE_SHARE * wait_s:
        patience_s = math.inf
    rebuild_s = tuning.REBUILD_STRETCH * need.rebuild_s
    held.lease_tokens = need.blocks * endpoint.config.block_tokens
    held.entry_s = rebuild_s / engines
    held.rotation_load = need.rebuild_s / min(wait_s, patience_s) / engines
    if door.is_taken_on(request):
        # A lease takes about a pause to leave, and an unstreamed answer must have ended in time.
        takes_s = request.session.keep_s + rebuild_s + (0 if request.streamed else output * endpoint.step_s)
        due_s = min(request.first_try_s + wait_s, request.arrived_s + patience_s) - takes_s
        held.line, held.rank, held.overdue_s = Line.ROOM, due_s, request.first_try_s + allowed_s - rebuild_s
        return
    held.line, held.rank = Line.DOOR, request.first_try_s
    if held.deadline_s == math.inf and not request.is_background:
        # It waits a while for a place, and leaves the other half of its wait for getting in.
        stays_s = min(wait_s, patience_s) / 2
        if held.is_hopeless:  # with no id, it may prove to be a compacted history within a pause
            stays_s = 0.0 if request.session_ids else min(stays_s, request.session.keep_s)
        held.expires_s = min(held.expires_s, request.arrived_s + stays_s)


def _shared_s(request: Request, other: Request, endpoint: Endpoint) -> float:
    if not (theirs := other.cost.prompts[0].block_hashes):
        return 0.0
    hashes = common_length(theirs, endpoint.allocation_for(request).prompts[0])
    start, end = endpoint.cached_tokens(request), hashes * request.cost.hash_block_tokens
    return endpoint.latency.prefill_s(Work.between(start, max(start, end)))


def _best_cached(request: Request, endpoints: list[Endpoint]) -> tuple[Endpoint, EndpointId | None]:
    """With its id if it has any of the prompt. Of equals the quickest, or it might seem late."""
    if len(endpoints) == 1:
        return endpoints[0], None
    quickest_first = sorted(endpoints, key=attrgetter("latency.token_s"))
    if not (request.cost.prompts and request.cost.prompts[0].block_hashes):
        return quickest_first[0], None
    best, tokens = max(((each, each.cached_tokens(request)) for each in quickest_first), key=itemgetter(1))
    return best, best.id if tokens else None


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

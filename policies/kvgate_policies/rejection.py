"""When a request is refused, and what its client is told: the numbers that decided it, and what to do."""

import math
from operator import itemgetter
from random import Random

from kvgate_policies import pacing, tuning
from kvgate_policies.candidate import Candidate
from kvgate_policies.decisions import Congestion, Reason, Refusal
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.queue import Backlog
from kvgate_policies.request import Priority, Request
from kvgate_policies.settings import QueueLimits

_MAX_RETRY_S = 60.0
"""Older SDKs ignore a longer hint."""


def objection(request: Request, endpoint: Endpoint) -> Refusal | None:
    """Why the request could not run on this endpoint even alone, if so."""
    return _never_fits(request, endpoint) or endpoint.scratch.refusal(request.cost)


def is_late(candidate: Candidate) -> bool:
    """Whether it would miss its deadline, going after the prefill that the engine already has."""
    request, endpoint, allocation, _, now_s = candidate
    if request.estimate.deadline_s == math.inf or endpoint.is_idle(now_s):
        return False
    last_start_s = pacing.last_start_s(candidate)
    if not endpoint.latency.can_predict(allocation.prompt_tokens):
        return now_s > last_start_s
    if last_start_s < request.arrived_s and now_s - endpoint.prefills.last_sent_s > tuning.PROBE_GAP_S:
        return False  # a refusal measures nothing, so a wrong estimate would stand for ever
    return now_s + max(endpoint.prefills.backlog_s(now_s) - endpoint.latency.lead_s, 0) > last_start_s


def memory_comes_too_late(candidate: Candidate) -> bool:
    """Whether even lucky output lengths would not free its blocks in time."""
    request, endpoint, allocation, _, now_s = candidate
    if request.estimate.deadline_s == math.inf or endpoint.hybrid_cost or not endpoint.latency.is_trusted:
        return False
    blocks = endpoint.kv_cache.new_blocks(allocation)
    steps = endpoint.forecast(now_s).steps_until_free(blocks, -tuning.LUCKY_DEVIATIONS)
    return now_s + steps * endpoint.step_s > pacing.last_start_s(candidate)


def lasting_objection(request: Request, endpoints: Endpoints) -> Refusal | None:
    """A refusal is for good only if no endpoint would do, not even one that is down for now."""
    refusal = None
    for endpoint in endpoints.known_for(request):
        if (refusal := objection(request, endpoint)) is None:
            break
    return refusal


def congestion(
    request: Request, endpoints: list[Endpoint], ahead: Backlog, engines: int, now_s: float
) -> Congestion:
    """The wait is until the forecast expects room for its prompt, and those ahead to have been worked off."""

    def room_in_s(endpoint: Endpoint) -> float:
        steps = endpoint.forecast(now_s).steps_until_free(endpoint.allocation_for(request).blocks(), 0)
        return endpoint.prefills.backlog_s(now_s) + steps * endpoint.step_s

    wait_s, soonest = min(((room_in_s(each), each) for each in endpoints), key=itemgetter(0))
    return Congestion(
        max(wait_s, ahead.engine_s / engines),
        ahead.requests,
        len(soonest.kv_cache.allocations),
        soonest.prefills.backlog_s(now_s),
        soonest.load,
    )


def retry_after_s(room_in_s: float, rng: Random) -> float:
    """The SDKs add no jitter to a hint, so without ours a refused burst would come back as one."""
    spread = 1 + tuning.RETRY_JITTER
    return min(max(room_in_s, 1.0), _MAX_RETRY_S / spread) * rng.uniform(1.0, spread)


def refusal(
    reason: Reason,
    request: Request,
    limits: QueueLimits,
    retry_s: float,
    seen: Congestion | None,
    now_s: float,
) -> Refusal:
    """One that the same request may not meet on another try."""
    waited_s, retry = now_s - request.arrived_s, f"Retry in {retry_s:.0f} s"
    figures: dict[str, float] = {"waited_s": round(waited_s, 3)}
    match reason:
        case Reason.DEADLINE:
            allowed_s = request.estimate.deadline_s - request.arrived_s
            figures["deadline_s"] = round(allowed_s, 3)
            message = (
                "The backend is too busy to start this request within its service level of "
                f"{allowed_s:.1f} s. {retry}{_batch_advice(request, 'spare capacity')}."
            )
        case Reason.QUEUE_TIMEOUT:
            message = f"No room came free in {waited_s:.1f} s, the longest it may wait. {retry}."
        case Reason.QUEUE_FULL:
            figures = {"max_requests": limits.max_requests, "max_bytes": limits.max_bytes}
            message = (
                f"The queue is at its limit of {limits.max_requests:,} requests or "
                f"{limits.max_bytes:,} bytes. {retry}."
            )
        case Reason.TOO_MANY_SESSIONS:
            message = (
                "The KV cache is kept for the sessions that are under way, and has no room for another. "
                f"{retry}{_batch_advice(request, 'a place')}."
            )
        case Reason.SHUTTING_DOWN:
            figures, message = {}, "The gate is shutting down. Retry the request."
        case Reason.MODEL_GONE:
            return Refusal(reason, "The model is no longer served. GET /v1/models lists those that are.")
        case _:
            message = f"No backend that can serve this request was up, after {waited_s:.1f} s. {retry}."
    return Refusal(reason, message, figures, retry_s, seen)


def _batch_advice(request: Request, awaited: str) -> str:
    """Only where that class would take its deadline away."""
    if request.priority is Priority.BATCH or (request.tenant.slo and request.tenant.slo.ttft_s):
        return ""
    return f", or send it with 'x-priority: batch' to wait for {awaited}"


def _never_fits(request: Request, endpoint: Endpoint) -> Refusal | None:
    """An estimate is no ground for refusing, and a hybrid cache holds any one sequence."""
    config, allocation = endpoint.config, endpoint.allocation_for(request)
    tokens = allocation.longest_prompt_tokens + allocation.min_tokens
    if tokens <= config.tokens or not request.cost.exact or config.full_context_blocks:
        return None
    if allocation.longest_prompt_tokens > config.max_model_len:
        return None  # the engine's own error names the real cause
    message = (
        f"This request needs {tokens:,} tokens of KV cache, and the whole pool holds {config.tokens:,}. "
        "Shorten it, or give the engine a larger pool."
    )
    return Refusal(Reason.NEVER_FITS, message, {"needed_tokens": tokens, "pool_tokens": config.tokens})

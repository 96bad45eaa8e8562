"""What a refused client is told: the deepest reason, the numbers that decided it, and when to retry."""

from operator import itemgetter
from random import Random

from kvgate_policies import tuning
from kvgate_policies.admission import feasibility, routing
from kvgate_policies.decisions import Congestion, Reason, Refusal
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.queue.waiting import Backlog
from kvgate_policies.request import Priority, Request
from kvgate_policies.settings import QueueLimits

MAX_RETRY_S = 60.0
"""A longer hint ends Claude Code's task, and older SDKs ignore it."""


def explain(
    request: Request,
    reason: Reason,
    known: Endpoints,
    ahead: Backlog,
    limits: QueueLimits,
    rng: Random,
    now_s: float,
) -> Refusal:
    """For `reason`, unless there is a deeper one: no endpoint could ever run it, or none that is up."""
    if objection := _lasting_objection(request, known):
        return objection
    endpoints = [] if reason is Reason.SHUTTING_DOWN else known.open_for(request)
    tried = routing.shortlist(request, endpoints, routing.least_busy_first(endpoints, now_s))
    seen, room_in_s = None, 0.0
    if able := [each for each in tried if not feasibility.objection(request, each)]:
        seen = _congestion(request, able, ahead, len(endpoints), now_s)
        room_in_s = seen.predicted_wait_s
    elif reason not in (Reason.QUEUE_FULL, Reason.SHUTTING_DOWN, Reason.MODEL_GONE):
        reason = Reason.NO_BACKEND
    if reason is Reason.TOO_MANY_SESSIONS:  # tools have few tries, so each should last
        room_in_s = MAX_RETRY_S if request.estimate.is_hopeless else now_s - request.arrived_s
    return _worded(reason, request, limits, _retry_after_s(room_in_s, rng), seen, now_s)


def _lasting_objection(request: Request, endpoints: Endpoints) -> Refusal | None:
    """A refusal is for good only if no endpoint would do, not even one that is down for now."""
    refusal = None
    for endpoint in endpoints.known_for(request):
        if (refusal := feasibility.objection(request, endpoint)) is None:
            break
    return refusal


def _congestion(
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


def _retry_after_s(room_in_s: float, rng: Random) -> float:
    """The SDKs add no jitter to a hint, so without ours a refused burst would come back as one."""
    spread = 1 + tuning.RETRY_JITTER
    return min(max(room_in_s, 1.0), MAX_RETRY_S / spread) * rng.uniform(1.0, spread)


def _worded(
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
            message = f"The engines are full, and cannot start this request in time. {retry}."
        case Reason.QUEUE_FULL:
            figures = {"max_requests": limits.max_requests, "max_bytes": limits.max_bytes}
            message = (
                f"The queue is at its limit of {limits.max_requests:,} requests or "
                f"{limits.max_bytes:,} bytes. {retry}."
            )
        case Reason.TOO_MANY_SESSIONS:
            message = (
                "The KV cache is full of sessions that are under way. This one keeps its place in line. "
                f"{retry}{_batch_advice(request, 'a place')}. More engines or host memory would add room."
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

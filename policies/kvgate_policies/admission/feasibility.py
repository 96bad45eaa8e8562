"""When a request must be refused: it can never run, or it would be late. `refusals` has what it is told."""

import math

from kvgate_policies import tuning
from kvgate_policies.admission import pacing
from kvgate_policies.admission.candidate import Candidate
from kvgate_policies.decisions import Reason, Refusal
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import Request


def objection(request: Request, endpoint: Endpoint) -> Refusal | None:
    """Why the request could not run on this endpoint even alone, if so."""
    return _never_fits(request, endpoint) or endpoint.scratch.refusal(request.cost)


def is_late(candidate: Candidate) -> bool:
    """Whether it would miss its deadline, going after the prefill that the engine already has."""
    request, endpoint, allocation, _, now_s = candidate
    if not _may_be_refused(request) or endpoint.is_idle(now_s):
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
    if not _may_be_refused(request) or endpoint.hybrid_cost or not endpoint.latency.is_trusted:
        return False
    blocks = endpoint.kv_cache.new_blocks(allocation)
    steps = endpoint.forecast(now_s).steps_until_free(blocks, -tuning.LUCKY_DEVIATIONS)
    return now_s + steps * endpoint.step_s > pacing.last_start_s(candidate)


def _may_be_refused(request: Request) -> bool:
    return request.estimate.deadline_s < math.inf and not request.is_promised


def _never_fits(request: Request, endpoint: Endpoint) -> Refusal | None:
    """An estimate is no ground for refusing, and a hybrid cache holds any one sequence."""
    if not request.cost.exact or (config := endpoint.config).full_context_blocks:
        return None
    allocation = endpoint.allocation_for(request)
    if (tokens := allocation.longest_prompt_tokens + allocation.min_tokens) <= config.tokens:
        return None
    if allocation.longest_prompt_tokens > config.max_model_len:
        return None  # the engine's own error names the real cause
    message = (
        f"This request needs {tokens:,} tokens of KV cache, and the whole pool holds {config.tokens:,}. "
        "Shorten it, or give the engine a larger pool."
    )
    return Refusal(Reason.NEVER_FITS, message, {"needed_tokens": tokens, "pool_tokens": config.tokens})

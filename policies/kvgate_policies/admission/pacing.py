"""How much prefill an engine can take now, and in what chunks.

Prefill and decode share every step, so each second of prefill delays every running output by a second.
All sizes here are times, turned into tokens by the engine's learned speed. They follow the
tightest levels that the endpoint protects, and not the request's own, which may be far more patient.
"""

import math

from kvgate_policies import tuning
from kvgate_policies.admission.candidate import Candidate
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import PREFILLING, Priority, Request


def chunk_s(endpoint: Endpoint) -> float:
    """The longest that one prefill may hold everyone else up."""
    bound_s = tuning.CHUNK_SHARE * endpoint.protected.longest_wait_s
    if bound_s == math.inf:
        bound_s = tuning.CHUNK_STEPS * endpoint.latency.bare_step_s
    return max(bound_s, _least_chunk_s(endpoint))


def time_to_first_token_s(candidate: Candidate) -> float:
    """From its turn, with the gaps between chunks that others need."""
    endpoint, prefill_s, tpot_s = candidate.endpoint, candidate.prefill_s, candidate.endpoint.protected.tpot_s
    gaps_s = int(prefill_s / chunk_s(candidate.endpoint)) * endpoint.latency.lead_s
    if tpot_s and gaps_s and endpoint.clock.sequences:
        unaffordable_s = prefill_s - max(_decode_slack_s(candidate), 0.0)
        gaps_s = max(gaps_s, unaffordable_s * min(endpoint.step_s / tpot_s, 1.0))
    return endpoint.latency.lead_s + endpoint.copy_s(candidate.request) + prefill_s + gaps_s


def last_start_s(candidate: Candidate) -> float:
    """The last moment at which its prefill can begin and meet its deadline."""
    endpoint, deadline_s = candidate.endpoint, candidate.request.estimate.deadline_s
    if deadline_s == math.inf or not endpoint.latency.can_predict(candidate.allocation.prompt_tokens):
        return deadline_s
    return deadline_s - time_to_first_token_s(candidate) - tuning.DEADLINE_MARGIN_CHUNKS * chunk_s(endpoint)


def delay_s(candidate: Candidate) -> float:
    """How long its prefill, or its next chunk, must wait before it is sent; zero if it can go now."""
    endpoint, now_s = candidate.endpoint, candidate.now_s
    if endpoint.protected.ttft_s is not None and not endpoint.latency.is_trusted:
        probe_s = endpoint.prefills.awaited_since_s + chunk_s(candidate.endpoint) - now_s
        if probe_s > 0:
            return probe_s  # until the speed is known, prefills go one at a time and each measures it
    backlog_s = endpoint.prefills.backlog_s(now_s)
    if backlog_s and (excess_s := backlog_s - _allowed_backlog_s(candidate)) > 0:
        return excess_s
    if (tpot_s := endpoint.protected.tpot_s) is None or tpot_s <= endpoint.latency.bare_step_s:
        return 0.0
    if (burst_s := min(candidate.prefill_s, chunk_s(endpoint))) <= endpoint.step_s:
        return 0.0
    if not is_patient(candidate):
        return _time_to_earn_s(candidate, backlog_s + burst_s - _decode_slack_s(candidate))
    if _can_chunk(candidate):
        burst_s = min(burst_s, _least_chunk_s(endpoint))
    # Short outputs never earn enough, so now and then it borrows as an urgent prompt does.
    borrows_in_s = endpoint.last_patient_s + 2 * chunk_s(endpoint) - now_s
    return min(
        _time_to_earn_s(candidate, backlog_s + burst_s - _spare_slack_s(candidate)),
        max(borrows_in_s, _time_to_earn_s(candidate, backlog_s + burst_s - _decode_slack_s(candidate))),
    )


def retry_at_s(candidate: Candidate, delay_s: float) -> float:
    """Nothing changes in less than about a step."""
    return candidate.now_s + max(delay_s, candidate.endpoint.step_s / 2)


def next_chunk_end(candidate: Candidate) -> int | None:
    """Where its next chunk ends, or None if it is time to send the request itself."""
    request, endpoint, prefill_s = candidate.request, candidate.endpoint, candidate.prefill_s
    if not _wants_chunks(candidate):
        return None
    start, block_tokens = endpoint.cached_tokens(request), endpoint.config.block_tokens
    if _is_unmeasured(candidate):
        tokens = tuning.TELLING_TOKENS + block_tokens
    else:
        tokens = endpoint.latency.tokens_within(
            start, prefill_s / math.ceil(prefill_s / _own_chunk_s(candidate))
        )
    end = start + max(tokens, block_tokens)
    cut = end // block_tokens * block_tokens + 1  # hits are whole blocks short of a prompt's end
    return cut if cut < candidate.allocation.longest_prompt_tokens else None


def may_overtake_chunked(candidate: Candidate) -> bool:
    """Whether it may go between the chunks of longer prompts: by class or level, or if it makes none late."""
    request, endpoint, now_s = candidate.request, candidate.endpoint, candidate.now_s
    ready_s = now_s + endpoint.prefills.backlog_s(now_s) + time_to_first_token_s(candidate)
    for other in sorted(endpoint.chunking, key=chunk_order):
        chunked = Candidate.of(other, endpoint, now_s)
        ready_s += time_to_first_token_s(chunked)
        is_starved = now_s - chunked.allocation.chunk_sent_s > tuning.STARVATION_S
        if is_starved or chunk_order(other) < chunk_order(request):
            return False
        if chunk_order(request)[:2] < chunk_order(other)[:2]:
            continue
        if ready_s > other.estimate.deadline_s - chunk_s(endpoint) / 2:
            return False
        if candidate.prefill_s > chunked.prefill_s and _wants_chunks(candidate):
            return False
    return True


def chunk_order(request: Request) -> tuple[Priority, float, float]:
    return request.priority, request.slo.ttft_s or math.inf, request.estimate.rank


def _least_chunk_s(endpoint: Endpoint) -> float:
    return tuning.MIN_CHUNK_LEADS * endpoint.latency.lead_s


def _own_chunk_s(candidate: Candidate) -> float:
    """A patient prompt takes only what the outputs can spare."""
    endpoint = candidate.endpoint
    if not is_patient(candidate):
        return chunk_s(endpoint)
    spare_s = _spare_slack_s(candidate) - endpoint.prefills.backlog_s(candidate.now_s)
    return max(
        min(spare_s, tuning.PATIENT_CHUNKS * chunk_s(endpoint)), _least_chunk_s(endpoint), endpoint.step_s
    )


def _can_chunk(candidate: Candidate) -> bool:
    request, endpoint, allocation, _, now_s = candidate
    if not (request.cost.sliceable and allocation.uses_cache and endpoint.settings.slices):
        return False
    if endpoint.hybrid_cost and not endpoint.protected.has_levels:
        return False  # each chunk leaves its window or state in the prefix cache, and that evicts others
    return endpoint.cache.audit.allows("chunks", request.tenant.name, now_s)


def _wants_chunks(candidate: Candidate) -> bool:
    """Running streams gain from shorter steps; under a deadline, so does whoever comes next."""
    endpoint, now_s = candidate.endpoint, candidate.now_s
    if not _can_chunk(candidate):
        return False
    if _is_unmeasured(candidate):
        return True
    if not endpoint.latency.is_trusted or candidate.prefill_s <= _own_chunk_s(candidate):
        return False
    has_company = len(endpoint.kv_cache.allocations) > 1
    more_may_come = has_company or now_s - endpoint.prefills.last_sent_s < candidate.prefill_s
    others_gain = _streams_gain(candidate) or (more_may_come and endpoint.protected.ttft_s is not None)
    return others_gain or is_patient(candidate)


def _streams_gain(candidate: Candidate) -> bool:
    """With no level to keep, short prefills pay only where quick requests come that can go between them."""
    endpoint = candidate.endpoint
    has_quick_traffic = candidate.now_s - endpoint.last_quick_s < tuning.FOREGROUND_S
    return endpoint.clock.has_streams and (endpoint.protected.has_levels or has_quick_traffic)


def is_patient(candidate: Candidate) -> bool:
    return candidate.endpoint.protected.outranks(candidate.request.slo)


def _is_unmeasured(candidate: Candidate) -> bool:
    """Whether a patient prompt might take any time at all. Small chunks of it will tell."""
    if not is_patient(candidate):
        return False
    tokens = int(candidate.endpoint.prefill_left(candidate.request).tokens)
    return tokens > 2 * tuning.TELLING_TOKENS and not candidate.endpoint.latency.can_predict(tokens)


def _allowed_backlog_s(candidate: Candidate) -> float:
    """Little waits inside the engine, so that the order stays the gate's to decide."""
    endpoint = candidate.endpoint
    if endpoint.protected.ttft_s is None and not _streams_gain(candidate):
        return tuning.LOOSE_CHUNKS * chunk_s(candidate.endpoint)
    lookahead_s = min(tuning.LOOKAHEAD_LEADS * endpoint.latency.lead_s, chunk_s(candidate.endpoint) / 2)
    return max(lookahead_s, tuning.BATCHED_SHARE * chunk_s(candidate.endpoint) - candidate.prefill_s)


def _time_to_earn_s(candidate: Candidate, slack_s: float) -> float:
    """How long the engine must only decode for its outputs to gain so much."""
    endpoint, step_s = candidate.endpoint, candidate.endpoint.step_s
    if slack_s <= 0 or (tpot_s := endpoint.protected.tpot_s) is None:
        return 0.0
    return endpoint.prefills.backlog_s(candidate.now_s) + step_s * slack_s / max(tpot_s - step_s, step_s)


def _spare_slack_s(candidate: Candidate) -> float:
    """What the outputs have earned, less a chunk that is kept for the next urgent prompt.

    Among steady arrivals the newest output never earns a chunk, so less is kept as its own time runs out.
    """
    endpoint, slack_s = candidate.endpoint, _decode_slack_s(candidate, lends=False)
    backlog_s = endpoint.prefills.backlog_s(candidate.now_s)
    for request in endpoint.prefills:  # an output that is about to begin has earned nothing
        if request.status is PREFILLING and request.slo.tpot_s is not None:
            slack_s = min(slack_s, backlog_s + (request.slo.stall_s or 0))
    arrived_s, deadline_s = candidate.request.arrived_s, candidate.request.estimate.deadline_s
    spent = (candidate.now_s - arrived_s) / (deadline_s - arrived_s) if candidate.now_s < deadline_s else 1
    return slack_s - (1 - spent) * chunk_s(endpoint)


def _decode_slack_s(candidate: Candidate, *, lends: bool = True) -> float:
    """How much more delay the output closest to missing its `tpot_s` can bear."""
    endpoint, two_chunks_s = candidate.endpoint, 2 * chunk_s(candidate.endpoint)
    steps, step_s, least_s = endpoint.clock.steps, endpoint.step_s, math.inf
    for request, decode in endpoint.clock.decoding.items():
        slo = request.slo
        if slo.tpot_s is None:
            continue
        began_s = decode.began_s
        if not request.streamed and slo.ttft_s is not None:
            began_s = request.arrived_s + slo.first_token_s(decode.allocation.prompt_tokens)
        generated = steps - decode.first_step + 1
        due_s = began_s + (slo.stall_s or 0.0) + slo.tpot_s * generated
        if lends:  # where no stall is allowed, a new output has no slack until it has earned some
            due_s = max(due_s, began_s + two_chunks_s + step_s * generated)
            due_s += max(slo.tpot_s - step_s, 0.0) * max(request.estimate.sure_tokens - generated, 0.0)
        slack_s = due_s - candidate.now_s
        if -two_chunks_s < slack_s < least_s:  # one that is far behind is past saving
            least_s = slack_s
    return least_s

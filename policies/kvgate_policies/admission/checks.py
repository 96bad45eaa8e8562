"""Whether a request may start on an endpoint now. Every check is pure: it gives a reason to wait, or None.

A check also sees the requests ahead in this pass that were left waiting for the same endpoint, so
that a later one does not take what they wait for.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvgate_policies import tuning
from kvgate_policies.admission import pacing, rotation
from kvgate_policies.admission.candidate import Candidate
from kvgate_policies.admission.scratch import has_spike
from kvgate_policies.endpoint.forecast import Reservation
from kvgate_policies.request import Priority, Request, Wait
from kvgate_policies.settings import Policy


class Blocked(NamedTuple):
    """A request that this pass left waiting."""

    request: Request
    wait: Wait
    head_of_line: bool
    """What it lacks, everyone behind it lacks too."""
    reservation: Reservation | None = None


Ahead = Sequence[Blocked]


def check(candidate: Candidate, ahead: Ahead = ()) -> Blocked | None:
    """None admits it. Leases aside, an idle endpoint does, so that no wrong estimate can lock traffic out."""
    if _evicts_a_lease(candidate, ahead):
        return Blocked(candidate.request, Wait.SESSION, head_of_line=False)
    if candidate.endpoint.is_idle(candidate.now_s):
        return None
    for reason_to_wait, head_of_line in _CHECKS:
        if wait := reason_to_wait(candidate, ahead):
            is_first = wait is Wait.MEMORY and not head_of_line and not _reservation_in(ahead)
            return Blocked(candidate.request, wait, head_of_line, _reserve(candidate) if is_first else None)
    return None


def is_behind_held(request: Request, ahead: Ahead) -> bool:
    """Room goes to a tenant's turns in order, or its small histories would starve its big ones."""
    return any(
        each.wait is Wait.SESSION
        and (each.request.tenant.name == request.tenant.name or each.request.priority < request.priority)
        for each in ahead
    )


def _evicts_a_lease(candidate: Candidate, ahead: Ahead) -> bool:
    request, endpoint, _, _, now_s = candidate
    if request.session is None or endpoint.cache.leases.is_held_by(request.session):
        return False
    if not (endpoint.cache.leases and rotation.is_turn(request, endpoint, now_s)):
        return False
    if (need := rotation.need_of(request, endpoint)).is_slight:
        return False
    return rotation.shortfall(endpoint, need.blocks, tuning.LEASE_FILL) > 0 or is_behind_held(request, ahead)


def _batch_yields(candidate: Candidate, ahead: Ahead) -> Wait | None:
    if candidate.request.priority is not Priority.BATCH:
        return None
    others_wait = any(
        each.request.priority is not Priority.BATCH and each.wait not in (Wait.SHARE, Wait.SESSION)
        for each in ahead
    )
    return Wait.TURN if others_wait else None


def _tenant_share(candidate: Candidate, ahead: Ahead) -> Wait | None:
    tenant, endpoint = candidate.request.tenant, candidate.endpoint
    if tenant.pool_share >= 1:
        return None
    if any(each.wait is Wait.SHARE and each.request.tenant.name == tenant.name for each in ahead):
        return Wait.SHARE  # or its small requests would starve its big ones
    held = sum(
        allocation.blocks(endpoint.clock.generated(request))
        for request, allocation in endpoint.kv_cache.allocations.items()
        if request.tenant.name == tenant.name
    )
    is_over = held and held + candidate.allocation.blocks() > tenant.pool_share * endpoint.config.blocks
    return Wait.SHARE if is_over else None


def _scratch_memory(candidate: Candidate, ahead: Ahead) -> Wait | None:
    cost = candidate.request.cost
    # Spikes keep their order, or a stream of small ones would starve a big one.
    must_queue = has_spike(cost) and any(each.wait is Wait.SCRATCH for each in ahead)
    return Wait.SCRATCH if must_queue or not candidate.endpoint.scratch.fits(cost) else None


def _sequence_slots(candidate: Candidate, ahead: Ahead) -> Wait | None:
    endpoint, allocation = candidate.endpoint, candidate.allocation
    if (limit := endpoint.max_num_seqs) is None:
        return None
    over = endpoint.kv_cache.sequences + endpoint.scrapes.external_sequences(candidate.now_s) - limit
    # Enough go beyond the limit to fill the slots that come free while a request is on its way.
    steps = 1 + candidate.request.output_lengths.curve.mean(allocation.min_tokens, allocation.max_tokens)
    return Wait.SLOTS if over > limit * (1 + endpoint.latency.lead_s / endpoint.step_s) / steps else None


def _engine_queue(candidate: Candidate, ahead: Ahead) -> Wait | None:
    """What would only wait inside the engine waits here, where it can be reordered or refused."""
    scrapes, sequences = candidate.endpoint.scrapes, candidate.endpoint.kv_cache.sequences
    return Wait.MEMORY if scrapes.is_backed_up(sequences, candidate.now_s) else None


def _decode_time(candidate: Candidate, ahead: Ahead) -> Wait | None:
    """Each sequence slows every step, and no pacing could save a batch that decodes too slowly."""
    if (tpot_s := candidate.endpoint.protected.tpot_s) is None:
        return None
    endpoint, own_tokens = candidate.endpoint, candidate.allocation.context_tokens
    all_tokens = own_tokens + endpoint.clock.context_tokens + endpoint.prefills.context_tokens
    step_s, longest_s = endpoint.latency.step_s, tuning.DECODE_SHARE_OF_TPOT * tpot_s
    return Wait.DECODE if step_s(own_tokens) <= longest_s < step_s(all_tokens) else None


def _prefill_budget(candidate: Candidate, ahead: Ahead) -> Wait | None:
    return Wait.PREFILL if not pacing.is_patient(candidate) and pacing.delay_s(candidate) else None


def _spare_prefill(candidate: Candidate, ahead: Ahead) -> Wait | None:
    """A patient prompt waits for more than an urgent one would, so it must not hold that one up."""
    if not pacing.is_patient(candidate):
        return None
    is_behind = any(each.wait is Wait.PREFILL and each.request.slo == candidate.request.slo for each in ahead)
    return Wait.PREFILL if is_behind or pacing.delay_s(candidate) else None


def _chunked_prompts(candidate: Candidate, ahead: Ahead) -> Wait | None:
    return (
        Wait.PREFILL if candidate.endpoint.chunking and not pacing.may_overtake_chunked(candidate) else None
    )


def _kv_memory(candidate: Candidate, ahead: Ahead) -> Wait | None:
    request, endpoint, allocation, _, now_s = candidate
    kv_cache, capacity, reservation = endpoint.kv_cache, _capacity(candidate), _reservation_in(ahead)
    is_linear = endpoint.hybrid_cost is None
    if is_linear and not reservation and not endpoint.scrapes.external_sequences(now_s):
        worst = kv_cache.worst_blocks + allocation.blocks(allocation.max_tokens)
        if worst + endpoint.scrapes.external_blocks(now_s) <= capacity:
            return None  # there is no need to forecast
        if endpoint.settings.policy is not Policy.STRICT and endpoint.has_ample_room(request):
            return None
    forecast = endpoint.forecast(now_s)
    if is_linear and forecast.blocks_now + kv_cache.new_blocks(allocation) > capacity:
        return Wait.MEMORY
    claim = forecast.claim(request, allocation)
    if forecast.fits(claim, capacity, reservation):
        return None
    return Wait.DRAIN if reservation and forecast.fits(claim, capacity) else Wait.MEMORY


# In order, each with whether its failure stops everyone behind.
_CHECKS = (
    (_batch_yields, False),
    (_tenant_share, False),
    (_scratch_memory, False),
    (_sequence_slots, True),
    (_engine_queue, True),
    (_decode_time, True),
    (_prefill_budget, True),
    (_spare_prefill, False),
    (_chunked_prompts, False),
    (_kv_memory, False),
)


def _capacity(candidate: Candidate) -> float:
    endpoint, fill = candidate.endpoint, 1.0
    if endpoint.settings.policy is Policy.STRICT and endpoint.hybrid_cost:
        fill = tuning.STRICT_HYBRID_FILL
    elif endpoint.hybrid_cost:
        fill -= min(endpoint.cache.prefixes.shared_blocks / endpoint.config.blocks, tuning.HYBRID_SPARE)
    has_foreground = candidate.now_s - endpoint.last_foreground_s < tuning.FOREGROUND_S
    if (
        candidate.request.priority is Priority.BATCH
        and has_foreground
        # The first may take more, or one that needs more would never start.
        and any(request.priority is Priority.BATCH for request in endpoint.kv_cache.allocations)
    ):
        fill = min(fill, tuning.BATCH_FILL)
    return fill * endpoint.config.blocks


def _reservation_in(ahead: Ahead) -> Reservation | None:
    return next((each.reservation for each in ahead if each.reservation), None) if ahead else None


def _reserve(candidate: Candidate) -> Reservation | None:
    """The room to keep for the first request that lacks memory, unless it would be late anyway."""
    request, endpoint, allocation, _, now_s = candidate
    forecast, capacity = endpoint.forecast(now_s), _capacity(candidate)
    claim = forecast.claim(request, allocation)
    if (last_start_s := pacing.last_start_s(candidate)) < math.inf:
        expected = forecast.room_for(claim, capacity, deviations=0)
        if now_s + expected.steps * endpoint.step_s > last_start_s:
            return None
    steps, blocks = forecast.room_for(claim, capacity, tuning.FORECAST_DEVIATIONS)
    # It never moves later, or those who pass could put it off for ever.
    return Reservation(min(steps, allocation.reserved_from_step - endpoint.clock.steps), blocks)

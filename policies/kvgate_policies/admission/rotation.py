"""Room for a lease: who needs it, by when, and whose lease is ended to make it.

An agent sends its whole history every turn. Once the histories outgrow the largest cache, each is evicted
just before its next turn, and the engine does little but prefill. The cure is that for any thrashing: run
those whose working sets fit, and let the others wait whole. Each change of places costs a whole prefill, so
it happens as seldom as the clients' patience allows.
"""

import math
from collections import deque
from typing import NamedTuple

from kvgate_policies import tuning
from kvgate_policies.cache.leases import Leases, Lessee
from kvgate_policies.cache.sessions import Session
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.predictors.latency import Work
from kvgate_policies.request import Request


class Need(NamedTuple):
    """The part of a history that no other session's lease covers."""

    blocks: int
    rebuild_s: float
    is_slight: bool
    """It evicts little: it is short and may be a person's, or it is mostly a fork of a leased history."""


def is_turn(request: Request, endpoint: Endpoint, now_s: float) -> bool:
    """Whether a lease for it would pay: its like return, and then find their histories cached."""
    return bool(
        request.session
        and request.session.keep_s
        and endpoint.settings.sessions.enabled
        and endpoint.allocation_for(request).prompts
        and endpoint.cache.audit.allows("leases", request.tenant.name, now_s)
    )


def need_of(request: Request, endpoint: Endpoint) -> Need:
    assert request.session is not None
    allocation, hashes = endpoint.allocation_for(request), request.cost.prompts[0].block_hashes
    covered, forked = endpoint.cache.leases.cover(request.session, hashes)
    work = Work.between(covered * request.cost.hash_block_tokens, allocation.prompt_tokens)
    own, rebuild_s = len(hashes) - covered, endpoint.latency.prefill_s(work)
    return Need(own * allocation.blocks_per_hash, rebuild_s, endpoint.is_quick(rebuild_s) or forked >= own)


def shortfall(endpoint: Endpoint, new_blocks: float, fill: float) -> float:
    """The blocks that are wanting, if leases grow by so many and may fill only this share of the cache.

    Whatever was used since the oldest lease takes room too, as the engine will evict that lease first.
    """
    cache, prefixes = endpoint.cache, endpoint.cache.prefixes
    if not cache.leases:
        return 0.0
    leased = prefixes.leased_blocks + new_blocks
    lacking = max(leased - fill * endpoint.lease_capacity, 0.0)
    # Other traffic cannot push the sessions out altogether. A hybrid cache's evictions are not mirrored.
    most = leased - fill * (cache.blocks - endpoint.config.blocks / 2)
    if most <= lacking or endpoint.hybrid_cost:
        return lacking
    running = endpoint.kv_cache.prompt_blocks + max(endpoint.output_blocks, 0)
    used = running + sum(prefixes.idle_blocks.values())
    to_evict = used + prefixes.leased_absent_blocks + new_blocks - fill * cache.blocks
    return max(lacking, min(to_evict - prefixes.blocks_before_a_lease(to_evict), most))


def allowed_wait_s(request: Request, endpoint: Endpoint) -> float:
    """From a turn's first try. One whose client's patience is unknown waits only while that pays."""
    settings = endpoint.settings
    if (wait_s := settings.sessions.max_wait_s) is None:
        wait_s = tuning.CLIENT_TIMEOUT_SHARE * tuning.SDK_TIMEOUT_S
        if request.client_timeout_s is None:
            wait_s = min(wait_s, tuning.WAIT_REFILLS * endpoint.pool_refill_s)
    if request.is_background:
        return wait_s
    return min(wait_s, settings.queue.max_wait_s, request.slo.first_token_s(request.cost.prompt_tokens))


def timeout_s(request: Request) -> float:
    """Nothing keeps an unstreamed request alive, and most such clients leave halfway, whatever they state."""
    leaves_s = math.inf if request.streamed or request.is_background else tuning.SDK_TIMEOUT_S / 2
    return min(request.client_timeout_s or math.inf, leaves_s)


def make_room(
    request: Request, endpoint: Endpoint, lacking_blocks: float, now_s: float, *, is_due: bool
) -> list[Session] | None:
    """The leases to end for a held turn. None if it may not end enough of them, and so goes on waiting."""
    leases = endpoint.cache.leases
    if not is_due and leases.blocks_by_lessee.keys() <= {Lessee.of(request)}:
        return None
    live = list(leases.live(now_s))
    oldest = next((each for each in live if not leases.is_in_use(each)), None)
    if now_s >= request.estimate.overdue_s and oldest and not leases.is_entering(oldest):
        return [oldest]
    if sum(leases.is_entering(each) and each.tenant == request.tenant.name for each in live) > 1:
        return None  # it would only queue behind those rebuilds, in room that a resident could have used
    return _greatest(leases, _may_end(request, endpoint, live, is_due=is_due), lacking_blocks, now_s)


def renew(request: Request, session: Session, endpoint: Endpoint, now_s: float) -> list[Session]:
    """On admission. Return those whose leases must end, before the engine evicts what it should keep."""
    leases = endpoint.cache.leases
    if not is_turn(request, endpoint, now_s):
        return [session] if leases.is_held_by(session) else []
    if not leases.is_held_by(session):
        need = need_of(request, endpoint)
        if endpoint.is_quick(need.rebuild_s) and shortfall(endpoint, need.blocks, tuning.LEASE_FILL):
            return []
    endpoint.lease(request, session)
    limit = tuning.LEASE_FILL if endpoint.cache.takeover.is_overlapping(now_s) else tuning.LEASE_LIMIT
    if not (lacking_blocks := shortfall(endpoint, 0, limit)):
        return []
    return _greatest(leases, list(leases.live(now_s)), lacking_blocks, now_s) or []


def _may_end(request: Request, endpoint: Endpoint, live: list[Session], *, is_due: bool) -> list[Session]:
    """A lower class's leases, and a tenant's that would still have more or, once it is due, has as much."""
    leases, shares = endpoint.cache.leases, endpoint.cache.leases.shares()
    own_blocks = endpoint.allocation_for(request).blocks()

    def yields(session: Session) -> bool:
        priority, tenant, weight = (lease := leases.by_session[session]).lessee
        # Two that are due must not take turns to end each other's.
        if priority != request.priority or leases.is_entering(session):
            return priority > request.priority
        swing = 0 if is_due else own_blocks / request.tenant.weight + lease.blocks / weight
        return shares[tenant] >= shares[request.tenant.name] + swing

    return list(filter(yields, live))


def _greatest(leases: Leases, of: list[Session], lacking_blocks: float, now_s: float) -> list[Session] | None:
    """The lowest class's largest tenant's first, until so much will be free. None if they are too few."""
    live, shares = list(leases.live(now_s)), leases.shares()

    def greatness(session: Session) -> tuple[int, float, bool]:
        lessee = leases.by_session[session].lessee
        return lessee.priority, shares[lessee.tenant], not leases.is_in_use(session)

    ended: list[Session] = []
    oldest_first = deque(each for each in live if not leases.is_in_use(each))
    leaving_blocks = leases.leaving_blocks(now_s)
    # Of equals the least recently used comes first, whose room is free at once.
    for session in sorted(of, key=greatness, reverse=True):
        is_at_once = bool(oldest_first) and session is oldest_first[0]
        if lacking_blocks <= (0 if is_at_once else leaving_blocks):
            return ended
        if is_at_once:
            oldest_first.popleft()
        ended.append(session)
        lacking_blocks -= leases.own_blocks(session)
    return ended if lacking_blocks <= leaving_blocks or len(ended) == len(live) else None

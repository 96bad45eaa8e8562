"""The scheduler's state at one moment, for metrics and the status page."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from operator import attrgetter

from kvgate_policies import tuning
from kvgate_policies.demand import Demand, waiting_for_capacity
from kvgate_policies.endpoint.info import EndpointId
from kvgate_policies.endpoint.registry import Endpoints
from kvgate_policies.endpoint.state import Endpoint
from kvgate_policies.request import Names, Priority, Request, Wait
from kvgate_policies.settings import Policy

_LISTED_WAITERS = 20


@dataclass(frozen=True, slots=True)
class PoolReport:
    pool: EndpointId
    open: bool
    pool_tokens: int
    held_tokens: int
    """In the engine now, by the gate's own count."""
    reserved_tokens: int
    """Held, and promised to requests that were admitted."""
    forecast_peak_tokens: int
    observed_tokens: int | None
    """By the engine's last reading."""
    unexplained_tokens: int
    """Observed but not the gate's: other clients, or requests from before a restart."""
    admissible_prompt_tokens: int
    running_requests: int
    running_sequences: int
    sequence_limit: int | None
    prefill_backlog_tokens: int
    prefill_backlog_s: float
    prefill_tokens_per_s: float | None
    step_s: float | None
    resident_sessions: int
    working_set_tokens: int
    """The residents' contexts, with the blocks that they share counted once."""
    session_hit_rate: float | None
    """The share of the residents' latest prompt tokens that the prefix cache had."""
    committed_tokens: int = 0
    """Reserved, or kept for residents between their turns."""
    free_tokens: int = 0
    """Neither that nor in the forecast. There are none while sessions wait for room."""
    host_tier_tokens: int | None = None
    """As the engine states it, or as it was learned."""
    host_working_set_tokens: int = 0
    """The part of the working set that is in host memory alone."""
    sessions_off_for: Sequence[str] = ()
    """The tenants whose residents missed the cache, so that none of their turns is held for a while."""


@dataclass(frozen=True, slots=True)
class ClassReport:
    requests: int
    body_bytes: int
    oldest_wait_s: float


@dataclass(frozen=True, slots=True)
class WaiterReport:
    model: str
    tenant: str
    priority: Priority
    prompt_tokens: int
    waited_s: float
    waits_for: Wait
    waits_s: Mapping[Wait, float]
    names: Names
    is_counted: bool = True
    """If not, `prompt_tokens` is an upper bound."""


@dataclass(frozen=True, slots=True)
class ModelReport:
    """Background work is left out of all but `queued_requests`."""

    model: str
    open_pools: int
    engines: int
    """The backends that those belong to."""
    engines_needed: float | None
    """How many its traffic would take if nothing had to wait. With none to price it by, it is unknown."""
    queued_requests: int
    oldest_wait_s: float
    """Among those that lack capacity, and not just a larger share for their tenant."""
    waiting_sessions: int

    @property
    def demand_ratio(self) -> float:
        return (self.engines_needed or 0.0) / (self.engines or 1)


@dataclass(frozen=True, slots=True)
class Report:
    pools: list[PoolReport]
    queue: dict[Priority, ClassReport]
    longest_waiters: list[WaiterReport]
    waiting_sessions: int = 0
    waiting_session_tokens: int = 0
    """What their contexts would add to the working sets."""
    models: Sequence[ModelReport] = ()

    @property
    def demand_ratio(self) -> float:
        return max((model.demand_ratio for model in self.models), default=0.0)


def report(
    endpoints: Endpoints, queued: list[Request], demand: Demand, now_s: float, sought: Collection[str] = ()
) -> Report:
    """If any names are `sought`, only the waiters that have one of them are listed."""
    unsent = queued + [request for each in endpoints for request in each.chunking]
    listed = [each for each in unsent if any(name in each.names for name in sought)] if sought else unsent
    oldest = nsmallest(_LISTED_WAITERS, listed, key=attrgetter("arrived_s"))
    by_model: dict[str, list[Request]] = {model: [] for each in endpoints for model in each.config.models}
    for request in queued:
        by_model.setdefault(request.model, []).append(request)
    needed = demand.engines_needed(by_model, now_s)
    held = [request for request in queued if request.estimate.line.lacks_room]
    full = {each for model in {request.model for request in held} for each in endpoints.serving(model)}
    return Report(
        pools=[_pool_report(each, now_s, sessions_wait=each in full) for each in endpoints],
        queue={each: _class_report([r for r in queued if r.priority is each], now_s) for each in Priority},
        longest_waiters=[_waiter_report(request, now_s) for request in oldest],
        waiting_sessions=len(held),
        waiting_session_tokens=sum(request.estimate.lease_tokens for request in held),
        models=[
            _model_report(model, endpoints.serving(model), needed.get(model), waiting, now_s)
            for model, waiting in sorted(by_model.items())
        ],
    )


def _model_report(
    model: str, serving: list[Endpoint], needed: float | None, queued: list[Request], now_s: float
) -> ModelReport:
    first_s = min((each.arrived_s for each in waiting_for_capacity(queued)), default=now_s)
    return ModelReport(
        model=model,
        open_pools=len(serving),
        engines=len({each.id.backend for each in serving}),
        engines_needed=needed,
        queued_requests=len(queued),
        oldest_wait_s=now_s - first_s,
        waiting_sessions=sum(each.estimate.line.lacks_room and not each.is_background for each in queued),
    )


def _pool_report(endpoint: Endpoint, now_s: float, *, sessions_wait: bool) -> PoolReport:
    config, kv_cache, latency = endpoint.config, endpoint.kv_cache, endpoint.latency
    tokens = config.block_tokens
    reserved = endpoint.allocated_blocks() * tokens
    backlog = endpoint.prefills.backlog_tokens(now_s)
    # The engine allocates a prompt as it gets to it, and between chunks holds none of it.
    unallocated = endpoint.prefills.unstarted_tokens(now_s)
    for request in endpoint.chunking:
        allocation = kv_cache.allocations[request]
        unallocated += (allocation.blocks() - allocation.shared_hashes * allocation.blocks_per_hash) * tokens
        unallocated -= allocation.chunked_tokens * (request in endpoint.prefills)
        backlog += endpoint.prefill_left(request).tokens
    held = max(reserved - max(unallocated, 0), 0)
    peak = max(float(endpoint.forecast(now_s).level(tuning.FORECAST_DEVIATIONS).max()), 0.0) * tokens
    if endpoint.settings.policy is Policy.STRICT:
        reserved = max(reserved, kv_cache.worst_blocks * tokens)
    room = config.tokens if endpoint.is_idle(now_s) else config.tokens - peak
    scrape, leased = endpoint.scrapes.last, kv_cache.prefixes.leased_blocks
    kept = config.tokens * (1 - (endpoint.lease_capacity - leased) / endpoint.cache.blocks) if leased else 0
    return PoolReport(
        pool=endpoint.id,
        open=endpoint.is_open,
        pool_tokens=config.tokens,
        held_tokens=round(held),
        reserved_tokens=round(reserved),
        forecast_peak_tokens=round(peak),
        observed_tokens=round(scrape.usage * config.tokens) if scrape else None,
        unexplained_tokens=round(endpoint.scrapes.external_blocks(now_s) * tokens),
        admissible_prompt_tokens=int(min(max(room, 0), config.max_model_len - 1)) * endpoint.is_open,
        running_requests=len(kv_cache.allocations),
        running_sequences=kv_cache.sequences,
        sequence_limit=endpoint.max_num_seqs,
        prefill_backlog_tokens=round(backlog),
        prefill_backlog_s=backlog * latency.token_s,
        prefill_tokens_per_s=1 / latency.token_s if latency.is_trusted else None,
        step_s=endpoint.step_s if latency.is_trusted else None,
        resident_sessions=len(endpoint.cache.leases),
        working_set_tokens=leased * tokens,
        session_hit_rate=endpoint.cache.audit.lease_hit_rate,
        host_tier_tokens=round(endpoint.cache.host.blocks * tokens) or None,
        host_working_set_tokens=kv_cache.prefixes.leased_host_blocks * tokens,
        sessions_off_for=endpoint.cache.audit.stopped("leases", now_s),
        committed_tokens=round(max(reserved, kept)),
        free_tokens=round(max(min(room, config.tokens - kept), 0)) * (endpoint.is_open and not sessions_wait),
    )


def _class_report(requests: list[Request], now_s: float) -> ClassReport:
    first_s = min((request.arrived_s for request in requests), default=now_s)
    return ClassReport(len(requests), sum(request.body_bytes for request in requests), now_s - first_s)


def _waiter_report(request: Request, now_s: float) -> WaiterReport:
    tenant, tokens, waited_s = request.tenant.name, request.cost.prompt_tokens, now_s - request.arrived_s
    waits = request.waits_for, request.waits.until(now_s)
    return WaiterReport(
        request.model, tenant, request.priority, tokens, waited_s, *waits, request.names, request.cost.exact
    )

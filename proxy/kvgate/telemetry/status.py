"""The gate at one moment, and its form as the JSON of `/status`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cache
from typing import Any

from kvgate.backends.status import BackendStatus
from kvgate.telemetry.history import Endings, History, Sample
from kvgate.telemetry.log import printable
from kvgate_policies.settings import Settings
from kvgate_policies.stats import ModelReport, PoolReport, Report, WaiterReport

FORMAT_VERSION = 1
_RECENT_S = 10.0
_CONDITION_S = 60.0
"""A condition goes by this much of the past, or it would change with every burst."""
_TOLERATED_SHARE = 0.05
_NOTICED_WAIT_S = 1.0


@dataclass(frozen=True, slots=True)
class Snapshot:
    at: float
    uptime_s: float
    settings: Settings
    report: Report
    backends: Sequence[BackendStatus]
    draining: bool
    dropped_log_lines: int
    has_reloaded: bool = True
    limit_store_is_up: bool | None = None


class Condition(StrEnum):
    """One word for the whole gate. The first that applies is the one shown."""

    STOPPING = "stopping"
    DOWN = "down"
    FAILING = "failing"
    OVERLOADED = "overloaded"
    DEGRADED = "degraded"
    BUSY = "busy"
    HEALTHY = "healthy"


@cache
def package_version() -> str:
    from importlib.metadata import version

    return version("kvgate")


def describe(snapshot: Snapshot, history: History) -> dict[str, Any]:
    report, samples = snapshot.report, history.latest(_CONDITION_S)
    last_minute = Endings.total(samples)
    return {
        "version": FORMAT_VERSION,
        "kvgate": package_version(),
        "at": snapshot.at,
        "uptime_s": snapshot.uptime_s,
        "condition": _condition(snapshot, samples, last_minute),
        "policy": snapshot.settings.policy,
        "slo": snapshot.settings.slo,
        "has_levels": snapshot.settings.has_levels,
        "demand_ratio": report.demand_ratio,
        "waiting_sessions": report.waiting_sessions,
        "waiting_session_tokens": report.waiting_session_tokens,
        "models": [_model(model) for model in report.models],
        "last_reload_successful": snapshot.has_reloaded,
        "recent": _recent(history),
        "last_minute": last_minute,
        "backends": [_backend(backend, report.pools) for backend in snapshot.backends],
        "queue": {priority.name.lower(): waiting for priority, waiting in report.queue.items()},
        "waiters": [_waiter(waiter) for waiter in report.longest_waiters],
        "refusals": list(history.refusals),
        "dropped_log_lines": snapshot.dropped_log_lines,
    }


def _condition(snapshot: Snapshot, samples: Sequence[Sample], ended: Endings) -> Condition:
    tolerated = _TOLERATED_SHARE * (ended.on_time + ended.late + ended.refused + ended.failed)
    if snapshot.draining:
        return Condition.STOPPING
    if not any(backend.up for backend in snapshot.backends):
        return Condition.DOWN
    if ended.failed > tolerated:
        return Condition.FAILING
    if ended.refused + ended.late > tolerated or any(each.is_backed_up for each in samples):
        return Condition.OVERLOADED
    if not all(backend.up for backend in snapshot.backends):
        return Condition.DEGRADED
    if snapshot.report.demand_ratio > 1 or any(
        each.demand_ratio > 1 or each.oldest_wait_s > _NOTICED_WAIT_S for each in samples
    ):
        return Condition.BUSY
    return Condition.HEALTHY


def _recent(history: History) -> dict[str, int]:
    """Readers add these up, so no later count may join them."""
    ended = Endings.total(history.latest(_RECENT_S))
    return {name: getattr(ended, name) for name in ("on_time", "late", "refused", "failed")}


def _model(model: ModelReport) -> dict[str, Any]:
    return asdict(model) | {"model": printable(model.model), "demand_ratio": model.demand_ratio}


def _backend(backend: BackendStatus, pools: Sequence[PoolReport]) -> dict[str, Any]:
    scratch = backend.scratch
    return {
        "name": backend.name,
        "state": backend.state,
        "reason": backend.reason,
        "kind": backend.kind,
        "version": backend.version,
        "models": [printable(model) for model in backend.models],
        "restarts": backend.restarts,
        "scrape_age_s": backend.scrape_age_s,
        "scrape_problem": backend.scrape_problem,
        "pools": [_pool(pool, backend) for pool in pools if pool.pool.backend == backend.name],
        "scratch": asdict(scratch) | {"gpus": [gpu._asdict() for gpu in scratch.gpus]},
    }


def _pool(pool: PoolReport, backend: BackendStatus) -> dict[str, Any]:
    figures = asdict(pool)
    engine = figures.pop("pool").engine
    figures["sessions_off_for"] = [printable(tenant) for tenant in pool.sessions_off_for]
    counters = ("preemptions", "cache_hit_tokens", "host_hit_tokens")
    reading = backend.readings.get(engine)
    return {"engine": engine, **figures, **{name: getattr(reading, name, None) for name in counters}}


def _waiter(waiter: WaiterReport) -> dict[str, Any]:
    figures = asdict(waiter)
    return {
        **figures.pop("names")._asdict(),
        **figures,
        "model": printable(waiter.model),
        "tenant": printable(waiter.tenant),
        "priority": waiter.priority.name.lower(),
    }
